// Makes a group's communicators. Their ids pass through PyTorch's store.
#ifndef TUTTI_PYTHON_TORCH_RENDEZVOUS_HPP
#define TUTTI_PYTHON_TORCH_RENDEZVOUS_HPP

#include "torch_names.hpp"

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace tutti {

inline ncclResult_t init_rank(ncclComm_t *comm, const ncclUniqueId &id, int rank, int size, int timeout,
                              bool host_only) {
    tuttiOptions_t options = {sizeof options, timeout, host_only, /*blocking=*/1};
    return api->tuttiCommInitRank(comm, size, id, rank, &options);
}

class Rendezvous {
  public:
    Rendezvous(c10d::Store &store, const Names &names, int rank, bool host_only)
        : store(store), names(names), rank(rank), host_only(host_only), key(host_only ? "tutti/host" : "tutti/gpu") {
    }

    ncclComm_t join(int timeout) const {
        // Until the communicator exists, the library knows a missing rank only by its number in the group.
        const bool signs_in = !names.has_job_order();
        if (signs_in)
            store.set(presence_key(rank), std::string("here"));
        ncclComm_t comm = nullptr;
        ncclResult_t result = init_rank(&comm, share_id(), rank, int(names.job_ranks.size()), timeout, host_only);
        std::string reason = result ? api->ncclGetLastError(nullptr) : "";
        if (rank == 0)
            store.deleteKey(key);
        if (std::vector<int> absent = result == ncclTimeout && signs_in ? list_absent() : std::vector<int>();
            !absent.empty())
            fail(c10::str(names.describe_ranks(absent), " of the job did not come within ", timeout, " s"));
        if (result)
            fail(signs_in ? "with ranks numbered within the group: " + reason : reason);
        if (signs_in)
            store.deleteKey(presence_key(rank));
        check(names.give_to(comm));
        return comm;
    }

  private:
    [[noreturn]] void fail(const std::string &reason) const {
        std::rethrow_exception(make_error("cannot create " + names.describe_group() + ": " + reason));
    }

    ncclUniqueId share_id() const {
        ncclUniqueId id;
        if (rank == 0) {
            ncclResult_t made = api->ncclGetUniqueId(&id);
            store.set(key, std::vector<uint8_t>(id.internal, id.internal + (made ? 1 : sizeof id)));
            if (made)
                fail(api->ncclGetLastError(nullptr));
            return id;
        }
        std::vector<uint8_t> bytes;
        try {
            bytes = store.get(key);
        } catch (const c10::Error &error) {
            fail(c10::str("no id came from ", names.describe_ranks({0}), ": ", error.what_without_backtrace()));
        }
        if (bytes.size() != sizeof id)
            fail(names.describe_ranks({0}) + " could not make an id");
        std::memcpy(&id, bytes.data(), sizeof id);
        return id;
    }

    std::string presence_key(int peer) const {
        return c10::str(key, "/", peer);
    }

    std::vector<int> list_absent() const {
        std::vector<int> absent;
        for (int peer = 0; peer < int(names.job_ranks.size()); peer++)
            if (!store.check({presence_key(peer)}))
                absent.push_back(peer);
        return absent;
    }

    c10d::Store &store;
    const Names &names;
    const int rank;
    const bool host_only;
    const std::string key;
};

} // namespace tutti

#endif
