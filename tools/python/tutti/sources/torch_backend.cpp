// The c10d backend. It has a communicator for host memory, and makes one for the GPU when it first meets a tensor
// there.
#include "torch_calls.hpp"

#include <c10/core/DeviceGuard.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/utils/pybind.h>

#include <dlfcn.h>

namespace tutti {
namespace {

using c10d::OpType;
using Pending = c10::intrusive_ptr<c10d::Work>;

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

template <typename Item> const Item &only(const std::vector<Item> &items) {
    TORCH_CHECK_NOT_IMPLEMENTED(items.size() == 1, "tutti supports one tensor for each process, and not ",
                                items.size());
    return items.front();
}

void check_tag(int tag) {
    TORCH_CHECK_NOT_IMPLEMENTED(tag == 0, "tutti does not support tags: messages between two ranks match in order");
}

class Backend : public c10d::Backend {
  public:
    Backend(c10::intrusive_ptr<c10d::Store> store, int rank, int size, int timeout)
        : c10d::Backend(rank, size), store(std::move(store)), timeout(timeout), host(join("tutti/host", true)) {
        // No rank may go on to another group of this name while the id can still be read.
        ncclResult_t result = api->ncclAllReduce(&rank, &rank, 1, ncclInt32, ncclMax, host, nullptr);
        std::exception_ptr failure = describe(result);
        if (failure) {
            api->ncclCommDestroy(host);
            std::rethrow_exception(failure);
        }
    }

    // A failure on the host has been printed, and has left no stream to run on.
    ~Backend() override {
        if (std::exception_ptr failure = close_gpu(false))
            end_process(failure);
        close_host();
    }

    const std::string getBackendName() const override {
        return "tutti";
    }

    void shutdown() override {
        std::exception_ptr on_gpu = close_gpu(false), on_host = close_host();
        check(on_gpu ? on_gpu : on_host);
    }

    // A revoke would also end the peers' calls that need nothing more of this rank, so it is only for calls to end
    // here.
    void abort() override {
        is_aborted = true;
        bool is_in_call = !std::unique_lock(submitting, std::try_to_lock);
        if (is_in_call || !unfinished.await([](const Work &) { return true; }, std::chrono::seconds(0)))
            revoke_host();
        if (std::shared_ptr<Gpu> known = is_in_call ? find_gpu() : nullptr)
            known->revoke();
        close_gpu(true);
        close_host();
    }

    Pending allreduce(Tensors &tensors, const c10d::AllreduceOptions &options) override {
        return submit(OpType::ALLREDUCE, "tutti:all_reduce", options.asyncOp,
                      [&](Calls calls) { calls.all_reduce(only(tensors), options.reduceOp); });
    }

    Pending allreduce_coalesced(Tensors &tensors, const c10d::AllreduceCoalescedOptions &options) override {
        return submit(OpType::ALLREDUCE_COALESCED, "tutti:all_reduce", options.asyncOp, [&](Calls calls) {
            for (const at::Tensor &tensor : tensors)
                calls.all_reduce(tensor, options.reduceOp);
        });
    }

    Pending broadcast(Tensors &tensors, const c10d::BroadcastOptions &options) override {
        return submit(OpType::BROADCAST, "tutti:broadcast", options.asyncOp, [&](Calls calls) {
            calls.broadcast(only(tensors), only(tensors), int(options.rootRank), false);
        });
    }

    Pending reduce(Tensors &tensors, const c10d::ReduceOptions &options) override {
        return submit(OpType::REDUCE, "tutti:reduce", options.asyncOp, [&](Calls calls) {
            calls.reduce(only(tensors), only(tensors), options.reduceOp, int(options.rootRank));
        });
    }

    Pending allgather(std::vector<Tensors> &outputs, Tensors &inputs, const c10d::AllgatherOptions &options) override {
        return submit(OpType::ALLGATHER, "tutti:all_gather", options.asyncOp,
                      [&](Calls calls) { calls.all_gather(only(outputs), only(inputs)); });
    }

    Pending _allgather_base(at::Tensor &output, at::Tensor &input, const c10d::AllgatherOptions &options) override {
        return submit(OpType::_ALLGATHER_BASE, "tutti:all_gather", options.asyncOp,
                      [&](Calls calls) { calls.all_gather(output, input); });
    }

    Pending allgather_coalesced(std::vector<Tensors> &outputs, Tensors &inputs,
                                const c10d::AllgatherOptions &options) override {
        return submit(OpType::ALLGATHER_COALESCED, "tutti:all_gather", options.asyncOp,
                      [&](Calls calls) { calls.all_gather(outputs, inputs); });
    }

    Pending allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                            const c10d::AllgatherOptions &options) override {
        return submit(OpType::COALESCED, "tutti:all_gather", options.asyncOp,
                      [&](Calls calls) { calls.all_gather_each(outputs, inputs); });
    }

    Pending reduce_scatter(Tensors &outputs, std::vector<Tensors> &inputs,
                           const c10d::ReduceScatterOptions &options) override {
        return submit(OpType::REDUCE_SCATTER, "tutti:reduce_scatter", options.asyncOp,
                      [&](Calls calls) { calls.reduce_scatter(only(outputs), only(inputs), options.reduceOp); });
    }

    Pending _reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                                 const c10d::ReduceScatterOptions &options) override {
        return submit(OpType::_REDUCE_SCATTER_BASE, "tutti:reduce_scatter", options.asyncOp,
                      [&](Calls calls) { calls.reduce_scatter(output, input, options.reduceOp); });
    }

    Pending reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                            const c10d::ReduceScatterOptions &options) override {
        return submit(OpType::COALESCED, "tutti:reduce_scatter", options.asyncOp, [&](Calls calls) {
            check_pairs(outputs.size(), inputs.size());
            for (size_t i = 0; i < inputs.size(); i++)
                calls.reduce_scatter(outputs[i], inputs[i], options.reduceOp);
        });
    }

    Pending gather(std::vector<Tensors> &outputs, Tensors &inputs, const c10d::GatherOptions &options) override {
        return submit(OpType::GATHER, "tutti:gather", options.asyncOp,
                      [&](Calls calls) { calls.gather(outputs, only(inputs), int(options.rootRank)); });
    }

    Pending scatter(Tensors &outputs, std::vector<Tensors> &inputs, const c10d::ScatterOptions &options) override {
        return submit(OpType::SCATTER, "tutti:scatter", options.asyncOp,
                      [&](Calls calls) { calls.scatter(only(outputs), inputs, int(options.rootRank)); });
    }

    Pending alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &output_splits,
                          std::vector<int64_t> &input_splits, const c10d::AllToAllOptions &options) override {
        return submit(OpType::ALLTOALL_BASE, "tutti:all_to_all", options.asyncOp,
                      [&](Calls calls) { calls.all_to_all(output, output_splits, input, input_splits); });
    }

    Pending alltoall(Tensors &outputs, Tensors &inputs, const c10d::AllToAllOptions &options) override {
        return submit(OpType::ALLTOALL, "tutti:all_to_all", options.asyncOp,
                      [&](Calls calls) { calls.all_to_all(outputs, inputs); });
    }

    Pending send(Tensors &tensors, int peer, int tag) override {
        return submit(OpType::SEND, "tutti:send", true, [&](Calls calls) {
            check_tag(tag);
            calls.send(only(tensors), peer);
        });
    }

    Pending recv(Tensors &tensors, int peer, int tag) override {
        return submit(OpType::RECV, "tutti:recv", true, [&](Calls calls) {
            check_tag(tag);
            calls.receive(only(tensors), peer);
        });
    }

    Pending recvAnysource(Tensors &, int) override {
        C10_THROW_ERROR(NotImplementedError, "tutti does not support receiving from any source: give src");
    }

    Pending barrier(const c10d::BarrierOptions &options) override {
        if (std::shared_ptr<Gpu> known = find_gpu())
            known->await(known->record_event(), kNoTimeout);
        unfinished.await([](const Work &work) { return work.has_copies() && !work.has_messages; });
        return submit(OpType::BARRIER, "tutti:barrier", options.asyncOp,
                      [](Calls calls) { calls.all_reduce(at::zeros({1}, at::kByte), c10d::ReduceOp::MAX); });
    }

    bool supportsCoalescing() const override {
        return true;
    }

    void startCoalescing() override {
        coalescing = {serial, c10::make_intrusive<Work>(rank_, OpType::COALESCED, nullptr, unfinished), false};
    }

    Pending endCoalescing() override {
        TORCH_CHECK(coalescing.backend == serial, "tutti: no coalescing block is open, or a call in it has failed");
        return start(std::exchange(coalescing, {}).work, true);
    }

  private:
    struct Coalescing {
        uint64_t backend; // by its serial number, since an abandoned block outlives it
        c10::intrusive_ptr<Work> work;
        bool has_collectives;
    };
    static inline thread_local Coalescing coalescing;
    static inline std::atomic<uint64_t> last_serial;

    ncclComm_t join(const std::string &key, bool host_only) const {
        ncclUniqueId id;
        tuttiOptions_t options = {sizeof options, timeout, host_only, /*blocking=*/1};
        if (rank_ == 0) {
            ncclResult_t made = api->ncclGetUniqueId(&id);
            store->set(key, std::vector<uint8_t>(id.internal, id.internal + (made ? 1 : sizeof id)));
            check(made);
        } else {
            std::vector<uint8_t> bytes = store->get(key);
            TORCH_CHECK_WITH(DistBackendError, bytes.size() == sizeof id, "tutti: rank 0 could not make an id");
            std::memcpy(&id, bytes.data(), sizeof id);
        }
        ncclComm_t comm = nullptr;
        ncclResult_t result = api->tuttiCommInitRank(&comm, size_, id, rank_, &options);
        if (rank_ == 0)
            store->deleteKey(key);
        check(result);
        return comm;
    }

    template <typename Gather> Pending submit(OpType type, const char *title, bool is_async, Gather gather) {
        c10::NoGradGuard no_gradients;
        if (coalescing.backend == serial) {
            Coalescing open = std::exchange(coalescing, {});
            open.has_collectives |= !c10d::isP2POp(type);
            if (open.has_collectives && open.work->device)
                keep_order(open.work, gather);
            gather(Calls{*open.work, rank_, size_});
            return (coalescing = std::move(open)).work;
        }
        auto work = c10::make_intrusive<Work>(rank_, type, title, unfinished);
        gather(Calls{*work, rank_, size_});
        return start(work, is_async);
    }

    // The inputs of a work may be copied before any of its calls has run. So if a block's next call uses a result of
    // the calls before it, those run now.
    template <typename Gather> void keep_order(c10::intrusive_ptr<Work> &block, Gather gather) {
        auto make_work = [&] { return c10::make_intrusive<Work>(rank_, OpType::COALESCED, nullptr, unfinished); };
        auto next = make_work();
        gather(Calls{*next, rank_, size_});
        if (!next->uses_results_of(*block))
            return;
        TORCH_CHECK_NOT_IMPLEMENTED(!block->has_messages, "tutti does not support a call that uses an earlier one's "
                                                          "result in a coalescing block with messages");
        start(std::exchange(block, make_work()), false);
    }

    Pending start(const c10::intrusive_ptr<Work> &work, bool is_async) {
        std::lock_guard lock(submitting);
        TORCH_CHECK_WITH(DistBackendError, host && !is_aborted, "tutti: the process group has been shut down");
        if (work->device && !work->device->is_cpu())
            start_on_gpu(*work, *work->device);
        else if (!is_async)
            work->run(host);
        else
            queue(work);
        return work;
    }

    void queue(const c10::intrusive_ptr<Work> &work) {
        Work::queue(work, host);
        unfinished.add(work);
    }

    std::shared_ptr<Gpu> find_gpu() {
        std::lock_guard lock(ending);
        return gpu;
    }

    void revoke_host() {
        std::lock_guard lock(ending);
        if (host)
            api->ncclCommRevoke(host, 0);
    }

    void start_on_gpu(Work &work, at::Device device) {
        hipStream_t stream = current_stream(device);
        c10::DeviceGuard guard(device);
        if (!gpu) {
            TORCH_CHECK_NOT_IMPLEMENTED(size_ <= 2 || !c10d::isP2POp(work.retrieveOpType()),
                                        "tutti needs a group's first call on a GPU to be one that all its ranks make");
            std::shared_ptr<Gpu> joined = Gpu::adopt(join("tutti/gpu", false), device);
            std::lock_guard lock(ending);
            gpu = joined;
        }
        TORCH_CHECK_NOT_IMPLEMENTED(device == gpu->device,
                                    "tutti supports one GPU for each process in a group: ", gpu->device,
                                    ", and not also ", device);
        work.launch(gpu, stream);
    }

    // These two give a failure that the program has not had.
    std::exception_ptr close_gpu(bool aborts) {
        std::shared_ptr<Gpu> known = find_gpu();
        if (!known)
            return nullptr;
        std::lock_guard lock(submitting);
        return known->end(aborts);
    }

    // Waits for what is pending, with no lock, so that an abort can end that. But a receive may never be matched.
    std::exception_ptr close_host() {
        bool can_copy = Py_IsInitialized();
        unfinished.await([&](const Work &work) { return work.source < 0 && (can_copy || !work.has_copies()); });
        if (!unfinished.await([](const Work &work) { return work.source >= 0; }, std::chrono::seconds(1)))
            revoke_host();
        std::lock_guard lock(submitting);
        std::lock_guard other(ending);
        unfinished.unseen->note(describe(api->ncclCommDestroy(std::exchange(host, nullptr))));
        return unfinished.unseen->take();
    }

    const c10::intrusive_ptr<c10d::Store> store;
    const int timeout;
    const uint64_t serial = ++last_serial;
    Unfinished unfinished;
    // A communicator takes calls from one thread at a time. An abort must not wait for that thread.
    std::mutex submitting, ending;
    std::atomic<bool> is_aborted = false;
    ncclComm_t host;
    std::shared_ptr<Gpu> gpu; // set under both locks
};

c10::intrusive_ptr<c10d::Backend> create_backend(uintptr_t table, c10::intrusive_ptr<c10d::Store> store, int rank,
                                                 int size, int timeout) {
    api = reinterpret_cast<const tutti_api *>(table); // NOLINT(performance-no-int-to-ptr)
    return c10::make_intrusive<Backend>(std::move(store), rank, size, timeout);
}

} // namespace
} // namespace tutti

PYBIND11_MODULE(tutti_torch, module) {
    using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;
    module.def("create_backend", &tutti::create_backend, WithoutGil());
    module.def(
        "finish_notifying", [] { tutti::Notifiers::get().finish_jobs(); }, WithoutGil());
}
