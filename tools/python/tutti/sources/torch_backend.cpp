// The c10d backend, and a group's life: how it is made, changed and ended. It has a communicator for host memory, and
// makes one for the GPU when it first meets a tensor there.
#include "torch_operations.hpp"
#include "torch_rendezvous.hpp"

#include <c10/core/DeviceGuard.h>
#include <c10/util/bit_cast.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/utils/pybind.h>

#include <dlfcn.h>

namespace tutti {
namespace {

using StorePtr = c10::intrusive_ptr<c10d::Store>;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

// Through PyTorch's stable C interface, which has this name in ROCm builds too. So no GPU header is needed.
hipStream_t current_stream(at::Device device) {
    static const auto get = [] {
        void *library = dlopen("libtorch_hip.so", RTLD_LAZY | RTLD_NOLOAD);
        library = library ? library : dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
        void *found = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
        return reinterpret_cast<int32_t (*)(int32_t, void **)>(found);
    }();
    void *stream = nullptr;
    TORCH_CHECK_NOT_IMPLEMENTED(device.is_cuda() && get, "tutti does not support tensors on ", device);
    TORCH_CHECK(get(device.index(), &stream) == 0, "tutti: PyTorch has no current stream on ", device);
    return static_cast<hipStream_t>(stream);
}

class Backend : public Operations {
  public:
    Backend(ncclComm_t comm, int rank, StorePtr store, Names given, int timeout)
        : Operations(rank, int(given.job_ranks.size()), comm) {
        settle(std::move(store), std::move(given));
        setTimeout(std::chrono::seconds(timeout));
    }

    static BackendPtr join(const StorePtr &store, int rank, const Names &names, int timeout) {
        ncclComm_t comm = Rendezvous(*store, names, rank, true).join(timeout);
        // No rank may go on to another group of this name while the id can still be read.
        int any = 0;
        if (std::exception_ptr failure = describe(api->ncclAllReduce(&any, &any, 1, ncclInt32, ncclMax, comm, {}))) {
            api->ncclCommDestroy(comm);
            std::rethrow_exception(failure);
        }
        return c10::make_intrusive<Backend>(comm, rank, store, names, timeout);
    }

    // A failure on the host has been printed, and has left no stream to run on.
    ~Backend() override {
        if (std::exception_ptr failure = close_gpu(false))
            end_process(failure);
        host->close();
    }

    // A shrink or a grow makes the backend before PyTorch makes its group.
    void settle(StorePtr in, Names given) {
        host->use_beside([&](ncclComm_t comm) { return given.give_to(comm); });
        std::lock_guard lock(mutex);
        store = std::move(in);
        pg_desc_ = given.description;
        pg_uid_ = given.uid;
        current_names = std::make_shared<const Names>(std::move(given));
    }

    // ProcessGroup::splitGroup gives the description and then the name, after the split.
    void setGroupUid(const std::string &uid) override {
        settle(store, {pg_desc_, uid, names()->job_ranks});
    }

    const std::string getBackendName() const override {
        return "tutti";
    }

    c10::intrusive_ptr<Options> getBackendOptions() override {
        auto options = c10::make_intrusive<Options>("tutti", std::chrono::seconds(host->timeout));
        std::shared_ptr<const Names> known = names();
        options->group_name = known->uid;
        options->global_ranks_in_group.assign(known->job_ranks.begin(), known->job_ranks.end());
        return options;
    }

    int timeout() const {
        return host->timeout;
    }

    void setTimeout(Milliseconds time) override {
        TORCH_CHECK_VALUE(time.count() >= 0, "tutti: the timeout is ", time.count(), " ms, but must be 0 or more");
        host->apply_timeout(host->timeout = round_up(time));
        if (std::shared_ptr<Gpu> known = find_gpu())
            known->set_timeout(host->timeout);
    }

    void shutdown() override {
        std::exception_ptr on_gpu = close_gpu(false), on_host = host->close();
        check(on_gpu ? on_gpu : on_host);
    }

    void abort() override {
        host->interrupt();
        if (std::shared_ptr<Gpu> known = std::unique_lock(launching, std::try_to_lock) ? nullptr : find_gpu())
            known->revoke();
        close_gpu(true);
        host->close();
    }

    // ---- Groups that are made from this one ----

    bool supportsSplitting() const override {
        return true;
    }

    // Only the new group's ranks take part. The store that PyTorch offers is of no use, since its prefix depends on how
    // many groups each rank has.
    BackendPtr split(const StorePtr &, const std::vector<int> &ranks,
                     const c10::intrusive_ptr<Options> &options) override {
        for (int rank : ranks)
            check_peer(rank);
        auto own = std::find(ranks.begin(), ranks.end(), rank_);
        if (own == ranks.end())
            return nullptr;
        std::string prefix = c10::str("split/", std::hash<std::string>()(c10::Join(",", ranks)), "/", splits[ranks]++);
        return join(c10::make_intrusive<c10d::PrefixStore>(prefix, store), int(own - ranks.begin()),
                    names()->select(ranks, ":split"), round_up(options->timeout));
    }

    bool supportsShrinking() const override {
        return true;
    }

    BackendPtr shrink(const std::vector<int64_t> &ranks, int flags,
                      const c10::intrusive_ptr<Options> &options) override {
        std::vector<int> excluded, staying;
        excluded.reserve(ranks.size());
        for (int64_t rank : ranks)
            excluded.push_back(check_peer(rank));
        std::sort(excluded.begin(), excluded.end());
        for (int rank = 0; rank < size_; rank++)
            if (!std::binary_search(excluded.begin(), excluded.end(), rank))
                staying.push_back(rank);
        if (flags & NCCL_SHRINK_ABORT)
            host->revoke();
        else
            await_gpu();
        ncclComm_t smaller = nullptr;
        host->use_alone([&](ncclComm_t comm) {
            return api->ncclCommShrink(comm, excluded.data(), int(excluded.size()), &smaller, nullptr, flags);
        });
        int rank = int(std::find(staying.begin(), staying.end(), rank_) - staying.begin());
        return c10::make_intrusive<Backend>(smaller, rank, c10::make_intrusive<c10d::PrefixStore>("shrunk", store),
                                            names()->select(staying, ":shrunk"),
                                            options ? round_up(options->timeout) : timeout());
    }

    std::vector<int> list_failed_ranks() {
        std::vector<int> ranks(size_);
        int count = 0;
        host->use_beside([&](ncclComm_t comm) { return api->tuttiCommGetFailedRanks(comm, ranks.data(), &count); });
        ranks.resize(count);
        return ranks;
    }

    ncclUniqueId invite() {
        ncclUniqueId id;
        host->use_alone([&](ncclComm_t comm) { return api->ncclCommGetUniqueId(comm, &id); });
        return id;
    }

    BackendPtr grow(int size) {
        ncclComm_t larger = nullptr;
        host->use_alone([&](ncclComm_t comm) { return api->ncclCommGrow(comm, size, nullptr, -1, &larger, nullptr); });
        return make_grown(larger, rank_, size, host->timeout);
    }

    static BackendPtr make_grown(ncclComm_t comm, int rank, int size, int timeout) {
        Names names{"default_pg", "", std::vector<int>(size)};
        std::iota(names.job_ranks.begin(), names.job_ranks.end(), 0);
        return c10::make_intrusive<Backend>(comm, rank, nullptr, names, timeout);
    }

  private:
    std::shared_ptr<const Names> names() const override {
        std::lock_guard lock(mutex);
        return current_names;
    }

    std::shared_ptr<Gpu> find_gpu() {
        std::lock_guard lock(mutex);
        return gpu;
    }

    void await_gpu() override {
        if (std::shared_ptr<Gpu> known = find_gpu())
            known->await(known->record_event(), kNoTimeout);
    }

    void start_on_gpu(Work &work, at::Device device) override {
        std::lock_guard lock(launching);
        host->check_open();
        hipStream_t stream = current_stream(device);
        c10::DeviceGuard guard(device);
        if (!gpu) {
            TORCH_CHECK_NOT_IMPLEMENTED(size_ <= 2 || !c10d::isP2POp(work.retrieveOpType()),
                                        "tutti needs a group's first call on a GPU to be one that all its ranks make");
            ncclComm_t comm = Rendezvous(*store, *names(), rank_, false).join(host->timeout);
            std::shared_ptr<Gpu> joined = Gpu::adopt(comm, device);
            std::lock_guard other(mutex);
            gpu = joined;
        }
        TORCH_CHECK_NOT_IMPLEMENTED(device == gpu->device,
                                    "tutti supports one GPU for each process in a group: ", gpu->device,
                                    ", and not also ", device);
        work.launch(gpu, stream);
    }

    // Gives a failure that the program has not had.
    std::exception_ptr close_gpu(bool aborts) {
        std::shared_ptr<Gpu> known = find_gpu();
        if (!known)
            return nullptr;
        std::lock_guard lock(launching);
        return known->end(aborts);
    }

    std::mutex launching;     // the GPU's communicator takes calls from one thread at a time
    mutable std::mutex mutex; // never held for long
    StorePtr store;
    std::shared_ptr<const Names> current_names;
    std::shared_ptr<Gpu> gpu;               // set under both locks
    std::map<std::vector<int>, int> splits; // how many there have been, by their ranks
};

Backend &as_tutti(const BackendPtr &backend) {
    auto *own = dynamic_cast<Backend *>(backend.get());
    TORCH_CHECK_TYPE(own, "tutti: the backend is not one of Tutti's");
    return *own;
}

// The id travels as a list of numbers, since making a Python `bytes` would need the GIL.
using IdBytes = std::array<uint8_t, sizeof(ncclUniqueId)>;

IdBytes invite(const BackendPtr &backend) {
    return c10::bit_cast<IdBytes>(as_tutti(backend).invite());
}

BackendPtr accept_invitation(const IdBytes &id, int rank, int size, int timeout) {
    ncclComm_t comm = nullptr;
    check(init_rank(&comm, c10::bit_cast<ncclUniqueId>(id), rank, size, timeout, true));
    return Backend::make_grown(comm, rank, size, timeout);
}

BackendPtr create(const std::optional<BackendPtr> &made, const StorePtr &store, int rank, int timeout,
                  const std::string &description, const std::string &uid, const std::vector<int> &job_ranks) {
    const Names names{description, uid, job_ranks};
    if (!made)
        return Backend::join(store, rank, names, timeout);
    as_tutti(*made).settle(store, names);
    return *made;
}

} // namespace
} // namespace tutti

PYBIND11_MODULE(tutti_torch, module) {
    using namespace tutti;
    using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;
    auto define = [&](const char *name, auto function) { module.def(name, function, WithoutGil()); };
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    define("use_library", [](uintptr_t table) { api = reinterpret_cast<const tutti_api *>(table); });
    define("create", create);
    define("list_failed_ranks", [](const BackendPtr &backend) { return as_tutti(backend).list_failed_ranks(); });
    define("timeout_of", [](const BackendPtr &backend) { return as_tutti(backend).timeout(); });
    define("invite", invite);
    define("grow", [](const BackendPtr &backend, int size) { return as_tutti(backend).grow(size); });
    define("accept_invitation", accept_invitation);
    define("finish_notifying", [] { Notifiers::get().finish_jobs(); });
}
