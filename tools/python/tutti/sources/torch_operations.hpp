// The half of the backend that takes PyTorch's operations. It gathers each into a work, or a coalescing block's into
// one.
#ifndef TUTTI_PYTHON_TORCH_OPERATIONS_HPP
#define TUTTI_PYTHON_TORCH_OPERATIONS_HPP

#include "torch_monitored_barrier.hpp"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/headeronly/version.h>

namespace tutti {

using c10d::OpType;
using Pending = c10::intrusive_ptr<c10d::Work>;

template <typename Item> const Item &only(const std::vector<Item> &items) {
    TORCH_CHECK_NOT_IMPLEMENTED(items.size() == 1, "tutti supports one tensor for each process, and not ",
                                items.size());
    return items.front();
}

inline int check_tag(int tag) {
    TORCH_CHECK_VALUE(tag >= 0 && tag < MonitoredBarrier::TAG, "tutti: the tag is ", tag, ", but must be from 0 to ",
                      MonitoredBarrier::TAG - 1);
    return tag;
}

// The library counts in whole seconds.
inline int round_up(Milliseconds time) {
    return int(std::clamp<int64_t>(std::chrono::ceil<std::chrono::seconds>(time).count(), 0, INT_MAX));
}

class Operations : public c10d::Backend {
  public:
    Pending allreduce(Tensors &tensors, const c10d::AllreduceOptions &options) override {
        const char *title = only(tensors).is_sparse() ? "tutti:sparse_all_reduce" : "tutti:all_reduce";
        return submit(OpType::ALLREDUCE, title, tensors, options.asyncOp,
                      [&](Calls calls) { calls.all_reduce(only(tensors), options.reduceOp); });
    }

    Pending allreduce_coalesced(Tensors &tensors, const c10d::AllreduceCoalescedOptions &options) override {
        return submit(OpType::ALLREDUCE_COALESCED, "tutti:all_reduce", tensors, options.asyncOp, [&](Calls calls) {
            for (const at::Tensor &tensor : tensors)
                calls.all_reduce(tensor, options.reduceOp);
        });
    }

    Pending broadcast(Tensors &tensors, const c10d::BroadcastOptions &options) override {
        return submit(OpType::BROADCAST, "tutti:broadcast", tensors, options.asyncOp, [&](Calls calls) {
            calls.broadcast(only(tensors), only(tensors), int(options.rootRank), false);
        });
    }

    Pending reduce(Tensors &tensors, const c10d::ReduceOptions &options) override {
        return submit(OpType::REDUCE, "tutti:reduce", tensors, options.asyncOp, [&](Calls calls) {
            calls.reduce(only(tensors), only(tensors), options.reduceOp, int(options.rootRank));
        });
    }

    Pending allgather(std::vector<Tensors> &outputs, Tensors &inputs, const c10d::AllgatherOptions &options) override {
        return submit(OpType::ALLGATHER, "tutti:all_gather", inputs, options.asyncOp,
                      [&](Calls calls) { calls.all_gather(only(outputs), only(inputs)); });
    }

    Pending _allgather_base(at::Tensor &output, at::Tensor &input, const c10d::AllgatherOptions &options) override {
        return submit(OpType::_ALLGATHER_BASE, "tutti:all_gather", {input}, options.asyncOp,
                      [&](Calls calls) { calls.all_gather(output, input); });
    }

    Pending allgather_coalesced(std::vector<Tensors> &outputs, Tensors &inputs,
                                const c10d::AllgatherOptions &options) override {
        return submit(OpType::ALLGATHER_COALESCED, "tutti:all_gather", inputs, options.asyncOp,
                      [&](Calls calls) { calls.all_gather(outputs, inputs); });
    }

    Pending allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                            const c10d::AllgatherOptions &options) override {
        return submit(OpType::COALESCED, "tutti:all_gather", inputs, options.asyncOp,
                      [&](Calls calls) { calls.all_gather_each(outputs, inputs); });
    }

    Pending reduce_scatter(Tensors &outputs, std::vector<Tensors> &inputs,
                           const c10d::ReduceScatterOptions &options) override {
        return submit(OpType::REDUCE_SCATTER, "tutti:reduce_scatter", only(inputs), options.asyncOp,
                      [&](Calls calls) { calls.reduce_scatter(only(outputs), only(inputs), options.reduceOp); });
    }

    Pending _reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                                 const c10d::ReduceScatterOptions &options) override {
        return submit(OpType::_REDUCE_SCATTER_BASE, "tutti:reduce_scatter", {input}, options.asyncOp,
                      [&](Calls calls) { calls.reduce_scatter(output, input, options.reduceOp); });
    }

    Pending reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                            const c10d::ReduceScatterOptions &options) override {
        return submit(OpType::COALESCED, "tutti:reduce_scatter", inputs, options.asyncOp, [&](Calls calls) {
            check_pairs(outputs.size(), inputs.size());
            for (size_t i = 0; i < inputs.size(); i++)
                calls.reduce_scatter(outputs[i], inputs[i], options.reduceOp);
        });
    }

    Pending gather(std::vector<Tensors> &outputs, Tensors &inputs, const c10d::GatherOptions &options) override {
        return submit(OpType::GATHER, "tutti:gather", inputs, options.asyncOp,
                      [&](Calls calls) { calls.gather(outputs, only(inputs), int(options.rootRank)); });
    }

#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 214
    Pending gather_single(at::Tensor &output, at::Tensor &input, const c10d::GatherOptions &options) override {
        return submit(OpType::GATHER, "tutti:gather", {input}, options.asyncOp,
                      [&](Calls calls) { calls.gather(output, input, int(options.rootRank)); });
    }
#endif

    Pending scatter(Tensors &outputs, std::vector<Tensors> &inputs, const c10d::ScatterOptions &options) override {
        return submit(OpType::SCATTER, "tutti:scatter", inputs.empty() ? outputs : inputs[0], options.asyncOp,
                      [&](Calls calls) { calls.scatter(only(outputs), inputs, int(options.rootRank)); });
    }

    Pending alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &output_splits,
                          std::vector<int64_t> &input_splits, const c10d::AllToAllOptions &options) override {
        return submit(OpType::ALLTOALL_BASE, "tutti:all_to_all", {input}, options.asyncOp,
                      [&](Calls calls) { calls.all_to_all(output, output_splits, input, input_splits); });
    }

    Pending alltoall(Tensors &outputs, Tensors &inputs, const c10d::AllToAllOptions &options) override {
        return submit(OpType::ALLTOALL, "tutti:all_to_all", inputs, options.asyncOp,
                      [&](Calls calls) { calls.all_to_all(outputs, inputs); });
    }

    Pending send(Tensors &tensors, int peer, int tag) override {
        return submit(OpType::SEND, "tutti:send", tensors, true,
                      [&](Calls calls) { calls.send(only(tensors), check_peer(peer), check_tag(tag)); });
    }

    Pending recv(Tensors &tensors, int peer, int tag) override {
        return submit(OpType::RECV, "tutti:recv", tensors, true,
                      [&](Calls calls) { calls.receive(only(tensors), check_peer(peer), check_tag(tag)); });
    }

    Pending recvAnysource(Tensors &tensors, int tag) override {
        return submit(OpType::RECVANYSOURCE, "tutti:recvAnySource", tensors, true,
                      [&](Calls calls) { calls.receive(only(tensors), TUTTI_ANY_SOURCE, check_tag(tag)); });
    }

    Pending barrier(const c10d::BarrierOptions &options) override {
        await_gpu();
        host->unfinished.await([](const Work &work) { return work.has_copies() && !work.has_messages; });
        return submit(OpType::BARRIER, "tutti:barrier", {}, options.asyncOp, [&](Calls calls) {
            if (options.timeout != c10d::kUnsetTimeout)
                use_timeout(calls.work, std::max(round_up(options.timeout), 1));
            calls.all_reduce(at::zeros({1}, at::kByte), c10d::ReduceOp::MAX);
        });
    }

    // As under Gloo, only rank 0 is bound by the barrier's timeout. The others wait for it as they would in any call.
    void monitoredBarrier(const c10d::BarrierOptions &options, bool /* all ranks are waited for */) override {
        TORCH_CHECK(coalescing.backend != serial, "tutti: a monitored barrier cannot be part of a coalescing block");
        RECORD_USER_SCOPE("tutti:monitored_barrier");
        const int usual = host->timeout;
        const Milliseconds own = std::clamp(options.timeout, Milliseconds(0), FOREVER);
        const bool has_own = options.timeout != c10d::kUnsetTimeout;
        host->apply_timeout(usual ? round_up(std::chrono::seconds(usual) + own) : 0);
        auto restore = c10::make_scope_exit([&] { host->apply_timeout(host->timeout); });
        MonitoredBarrier(*host, *names(), rank_).pass(has_own ? own : usual ? std::chrono::seconds(usual) : FOREVER);
    }

    // It counts the collectives, and so starts at 0 on every rank with no need to agree.
    void setSequenceNumberForGroup() override {
    }

    uint64_t getSequenceNumberForGroup() override {
        return sequence;
    }

    bool supportsCoalescing() const override {
        return true;
    }

    void startCoalescing() override {
        coalescing = {serial, make_work(OpType::COALESCED, "tutti:coalesced")};
    }

    Pending endCoalescing() override {
        TORCH_CHECK(coalescing.backend == serial, "tutti: no coalescing block is open, or a call in it has failed");
        WorkPtr block = std::exchange(coalescing, {}).work;
        if (block->device)
            return start(block, true);
        // An empty block needs no communicator. PyTorch 2.14 aborts a group inside one.
        block->started = true;
        block->run([] {});
        block->settle_future();
        return block;
    }

  protected:
    Operations(int rank, int size, ncclComm_t comm) : c10d::Backend(rank, size), host(std::make_shared<Host>(comm)) {
    }

    virtual std::shared_ptr<const Names> names() const = 0;
    virtual void start_on_gpu(Work &work, at::Device device) = 0;
    virtual void await_gpu() = 0;

    int check_peer(int64_t peer) const {
        TORCH_CHECK_VALUE(peer >= 0 && peer < size_, "tutti: ", names()->describe_group(), " has no rank ", peer,
                          ", but only 0 to ", size_ - 1);
        return int(peer);
    }

    const std::shared_ptr<Host> host;

  private:
    struct Coalescing {
        uint64_t backend; // by its serial number, since an abandoned block outlives it
        WorkPtr work;
    };
    static inline thread_local Coalescing coalescing;
    static inline std::atomic<uint64_t> last_serial;

    // For the calls that are added to the work next.
    void use_timeout(Work &work, int seconds) const {
        work.add([seconds](ncclComm_t comm, hipStream_t) { return api->tuttiCommSetTimeout(comm, seconds); });
        work.then([host = host] { host->apply_timeout(host->timeout); });
    }

    WorkPtr make_work(OpType type, const char *title = nullptr, const Tensors &inputs = {}) const {
        auto shown = at::hasCallbacks() ? std::optional(inputs) : std::nullopt;
        return c10::make_intrusive<Work>(rank_, type, host->unfinished, title, shown);
    }

    template <typename Gather>
    Pending submit(OpType type, const char *title, const Tensors &inputs, bool is_async, Gather gather) {
        c10::NoGradGuard no_gradients;
        if (coalescing.backend != serial) {
            WorkPtr work = make_work(type, title, inputs);
            work->has_collectives = !c10d::isP2POp(type);
            gather(Calls{*work, rank_, size_});
            return start(work, is_async);
        }
        Coalescing open = std::exchange(coalescing, {});
        const bool has_collectives = open.work->has_collectives || !c10d::isP2POp(type);
        if (has_collectives && open.work->device)
            keep_order(open.work, gather);
        open.work->has_collectives = has_collectives;
        gather(Calls{*open.work, rank_, size_});
        return (coalescing = std::move(open)).work;
    }

    // The inputs of a work may be copied before any of its calls has run. So if a block's next call uses a result of
    // the calls before it, those run now. A sparse tensor has no range to show that, but its calls have steps.
    template <typename Gather> void keep_order(WorkPtr &block, Gather gather) {
        WorkPtr next = make_work(OpType::COALESCED);
        gather(Calls{*next, rank_, size_});
        if (!next->uses_results_of(*block) && !(block->has_steps && next->has_steps))
            return;
        TORCH_CHECK_NOT_IMPLEMENTED(!block->has_messages, "tutti does not support a call that uses an earlier one's "
                                                          "result in a coalescing block with messages");
        start(std::exchange(block, make_work(OpType::COALESCED, "tutti:coalesced")), false);
    }

    Pending start(const WorkPtr &work, bool is_async) {
        work->sequence = work->has_collectives ? ++sequence : sequence.load();
        if (work->has_steps)
            work->names = names();
        if (work->device && !work->device->is_cpu())
            start_on_gpu(*work, *work->device);
        else
            host->start(work, is_async);
        return work;
    }

    const uint64_t serial = ++last_serial;
    std::atomic<uint64_t> sequence = 0;
};

} // namespace tutti

#endif
