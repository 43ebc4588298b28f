// A barrier that names the ranks that miss it. Each rank reports to rank 0, which answers all ranks with a verdict: a
// byte for each rank, set if that rank was not in time. A late rank finds the same verdict, so all ranks agree on the
// outcome, and the group stays usable.
#ifndef TUTTI_PYTHON_TORCH_MONITORED_BARRIER_HPP
#define TUTTI_PYTHON_TORCH_MONITORED_BARRIER_HPP

#include "torch_calls.hpp"
#include "torch_host.hpp"

namespace tutti {

class MonitoredBarrier {
  public:
    static constexpr int TAG = std::numeric_limits<int>::max(); // the program may not use it

    MonitoredBarrier(Host &host, const Names &names, int rank)
        : host(host), names(names), rank(rank), size(int(names.job_ranks.size())) {
    }

    void pass(Milliseconds patience) const {
        if (rank == 0)
            judge(patience);
        else
            report();
        std::vector<int> missing;
        for (int peer = 0; peer < size; peer++)
            if (is_missing(peer))
                missing.push_back(peer);
        TORCH_CHECK_WITH(DistBackendError, missing.empty(), "tutti: ", names.describe_ranks(missing),
                         " did not reach the monitored barrier of ", names.describe_group(), " within ",
                         patience.count(), " ms of ", names.describe_ranks({0}));
    }

  private:
    uint8_t &is_missing(int peer) const {
        return verdict.data_ptr<uint8_t>()[peer];
    }

    WorkPtr start(c10d::OpType type, const at::Tensor &tensor, int peer) const {
        auto work = c10::make_intrusive<Work>(rank, type, host.unfinished);
        Calls calls{*work, rank, size};
        if (type == c10d::OpType::SEND)
            calls.send(tensor, peer, TAG);
        else
            calls.receive(tensor, peer, TAG);
        work->may_be_abandoned = true;
        host.start(work, true);
        return work;
    }

    void report() const {
        WorkPtr arrival = start(c10d::OpType::SEND, at::zeros({1}, at::kByte), 0);
        start(c10d::OpType::RECV, verdict, 0)->wait(kNoTimeout);
        arrival->wait(kNoTimeout);
    }

    void judge(Milliseconds patience) const {
        const auto deadline = std::chrono::steady_clock::now() + patience;
        std::vector<WorkPtr> works(size);
        for (int peer = 1; peer < size; peer++)
            works[peer] = start(c10d::OpType::RECV, at::empty({1}, at::kByte), peer);
        for (int peer = 1; peer < size; peer++) {
            auto left = std::chrono::ceil<Milliseconds>(deadline - std::chrono::steady_clock::now());
            is_missing(peer) = !works[peer]->ends_within(std::max(left, Milliseconds(0)));
            check(works[peer]->exception());
        }
        for (int peer = 1; peer < size; peer++)
            works[peer] = start(c10d::OpType::SEND, verdict, peer);
        for (int peer = 1; peer < size; peer++)
            if (!is_missing(peer))
                works[peer]->wait(kNoTimeout);
    }

    Host &host;
    const Names &names;
    const int rank, size;
    const at::Tensor verdict = at::zeros({size}, at::kByte);
};

} // namespace tutti

#endif
