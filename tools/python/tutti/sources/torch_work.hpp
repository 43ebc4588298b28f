// Calls that are under way, with the tensors that they use.
#ifndef TUTTI_PYTHON_TORCH_WORK_HPP
#define TUTTI_PYTHON_TORCH_WORK_HPP

#include "torch_gpu.hpp"
#include "torch_notifiers.hpp"
#include "torch_ranges.hpp"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <functional>

namespace tutti {

class Work;

// A group's asynchronous works. The library orders their calls, but not the copies that stand in for some tensors.
class Unfinished {
  public:
    void add(const c10::intrusive_ptr<Work> &work);
    // False if some have not ended in that time each. Errors are left to those who own the works.
    bool await(const std::function<bool(const Work &)> &matters,
               std::chrono::seconds patience = std::chrono::hours(24 * 365));

    const std::shared_ptr<UnseenFailure> unseen = std::make_shared<UnseenFailure>();

  private:
    std::mutex mutex;
    std::vector<c10::weak_intrusive_ptr<Work>> works;
};

class Work : public c10d::Work {
  public:
    using Call = std::function<ncclResult_t(ncclComm_t, hipStream_t)>;

    Work(int rank, c10d::OpType type, const char *title, Unfinished &earlier)
        : c10d::Work(rank, type, title), earlier(earlier), unseen(earlier.unseen) {
    }

    // ---- Gathering the calls ----

    // These give contiguous memory that stays alive: the tensor's own if it can serve, and otherwise a copy. Where
    // tensors overlap, the outcome is Gloo's: as if all inputs were read first, and the outputs then written in order.
    at::Tensor read(const at::Tensor &tensor) {
        at::Tensor input = take_input(tensor);
        claimed.add(input);
        return input;
    }

    at::Tensor write(const at::Tensor &tensor, at::ScalarType type) {
        admit(tensor, false);
        bool serves = is_plain(tensor) && type == tensor.scalar_type() && !claimed.overlaps(tensor);
        add_result(tensor);
        if (serves)
            return tensor;
        return copies.emplace_back(tensor, at::empty(tensor.sizes(), tensor.options().dtype(type))).second;
    }

    // For a call that the library can make in place, if the input starts so many elements into the output.
    std::pair<at::Tensor, at::Tensor> read_and_write(const at::Tensor &input, const at::Tensor &output,
                                                     int64_t offset) {
        at::Tensor from = take_input(input);
        admit(output, false);
        auto address = [](const at::Tensor &tensor) { return reinterpret_cast<intptr_t>(tensor.const_data_ptr()); };
        if (address(from) - address(output) != offset * from.element_size())
            claimed.add(from);
        at::Tensor to = write(output, from.scalar_type());
        claimed.add(from);
        return {from, to};
    }

    // A buffer for each output. They are copied back part by part: the first of all, and then the second.
    std::vector<at::Tensor> write_in_parts(const std::vector<at::Tensor> &outputs, int64_t parts) {
        std::vector<at::Tensor> buffers;
        for (const at::Tensor &output : outputs) {
            admit(output, false);
            add_result(output);
            buffers.push_back(kept.emplace_back(at::empty(output.sizes(), output.options())));
        }
        for (int64_t part = 0; part < parts; part++)
            for (size_t i = 0; i < outputs.size(); i++) {
                int64_t rows = outputs[i].size(0), first = rows * part / parts, end = rows * (part + 1) / parts;
                copies.emplace_back(outputs[i].slice(0, first, end), buffers[i].slice(0, first, end));
            }
        return buffers;
    }

    // For an output that is rightly left as it is.
    void keep_result(const at::Tensor &tensor) {
        results.push_back(tensor);
    }

    // One buffer for a list of tensors, in their order.
    at::Tensor write_joined(const std::vector<at::Tensor> &tensors) {
        int64_t count = 0;
        for (const at::Tensor &tensor : tensors)
            count += tensor.numel();
        at::Tensor joined = kept.emplace_back(at::empty({count}, tensors.front().options()));
        count = 0;
        for (const at::Tensor &tensor : tensors) {
            admit(tensor, false);
            add_result(tensor);
            copies.emplace_back(tensor, joined.narrow(0, count, tensor.numel()).view(tensor.sizes()));
            count += tensor.numel();
        }
        return joined;
    }

    void admit(const at::Tensor &tensor, bool is_copied_now) {
        TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
                                    "tutti does not support sparse, nested or quantized tensors");
        TORCH_CHECK_VALUE(!device || tensor.device() == *device, "tutti: one call has tensors on ", *device, " and on ",
                          tensor.device());
        device = tensor.device();
        used.add(tensor);
        earlier.await([&](const Work &other) {
            return !other.has_messages && (is_copied_now || other.has_copies()) && other.written.overlaps(tensor);
        });
    }

    bool uses_results_of(const Work &other) const {
        return other.written.overlaps(used);
    }

    void add(Call call) {
        calls.push_back(std::move(call));
    }

    std::optional<at::Device> device;
    int source = -1;
    bool has_messages = false; // which may rightly stay pending for long

    bool has_copies() const {
        return !copies.empty();
    }

    bool ends_within(std::chrono::seconds patience) {
        std::unique_lock lock(mutex_);
        return cv_.wait_for(lock, patience, [this] { return completed_; });
    }

    // ---- Running them ----

    void run(ncclComm_t comm) {
        open_group(comm, nullptr);
        check_group(api->ncclGroupEnd());
        copy_results();
        finish();
        settle_future();
    }

    // This only puts the calls on the stream.
    void launch(const std::shared_ptr<Gpu> &on, hipStream_t stream) {
        on->call([&](ncclComm_t comm) {
            open_group(comm, stream);
            return api->ncclGroupEnd();
        });
        copy_results();
        event = on->record_event();
        gpu = on;
        future = make_future({*device});
        finish();
        settle_future();
    }

    static void queue(const c10::intrusive_ptr<Work> &work, ncclComm_t comm) {
        work->open_group(comm, nullptr);
        Work *held = c10::intrusive_ptr<Work>(work).release();
        ncclResult_t result = api->tuttiGroupEndQueued(nullptr, on_end, held);
        if (result != ncclSuccess)
            c10::intrusive_ptr<Work>::reclaim(held);
        work->check_group(result);
    }

    // On a GPU, it blocks the calling thread only if it is given a timeout, as under ProcessGroupNCCL.
    bool wait(std::chrono::milliseconds timeout) override {
        check_started();
        TORCH_CHECK_WITH(DistBackendError, !gpu || timeout == kNoTimeout || gpu->await(*event, timeout),
                         "tutti: the wait timed out");
        try {
            return c10d::Work::wait(timeout);
        } catch (...) {
            exception();
            throw;
        }
    }

    void synchronize() override {
        if (gpu) {
            gpu->raise_failure_before(*event);
            event->block(gpu->current_stream());
        }
        c10d::Work::synchronize();
    }

    bool isCompleted() override {
        return c10d::Work::isCompleted() && (!gpu || event->query() || gpu->failure_before(*event));
    }

    bool isSuccess() const override {
        return !exception();
    }

    std::exception_ptr exception() const override {
        std::exception_ptr failure = c10d::Work::exception();
        if (failure)
            unseen->mark_seen();
        return gpu ? gpu->failure_before(*event) : failure;
    }

    int sourceRank() const override {
        return source;
    }

    std::vector<at::Tensor> result() override {
        return results;
    }

    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
        check_started();
        if (std::exception_ptr failure = exception(); failure && gpu) {
            auto failed = make_future({});
            failed->setError(failure);
            return failed;
        }
        std::unique_lock lock(mutex_);
        if (!future) {
            future = make_future({});
            if (settled)
                complete(*future);
        }
        return future;
    }

  private:
    void check_started() const {
        TORCH_CHECK(started, "tutti: this call has not been made, since its coalescing block has not ended");
    }

    static bool is_plain(const at::Tensor &tensor) {
        return tensor.layout() == at::kStrided && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
    }

    at::Tensor take_input(const at::Tensor &tensor) {
        admit(tensor, !is_plain(tensor));
        if (!is_plain(tensor))
            return kept.emplace_back(tensor.resolve_conj().resolve_neg().contiguous());
        if (!written.overlaps(tensor))
            return kept.emplace_back(tensor);
        admit(tensor, true);
        return kept.emplace_back(tensor.clone());
    }

    void add_result(const at::Tensor &tensor) {
        results.push_back(tensor);
        written.add(tensor);
        claimed.add(tensor);
    }

    void check_group(ncclResult_t result) const {
        if (result != ncclSuccess && result != ncclInvalidArgument)
            unseen->mark_seen();
        check(result);
    }

    static c10::intrusive_ptr<c10::ivalue::Future> make_future(std::vector<at::Device> devices) {
        return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
    }

    // A call that is rejected makes the group's end fail.
    void open_group(ncclComm_t comm, hipStream_t stream) {
        started = true;
        api->ncclGroupStart();
        for (const Call &call : calls)
            call(comm, stream);
    }

    void copy_results() {
        for (auto &[tensor, copy] : copies) {
            c10::InferenceMode inference(tensor.is_inference());
            c10::NoGradGuard no_gradients;
            tensor.copy_(copy);
        }
    }

    void complete(c10::ivalue::Future &waiting) {
        if (exception_)
            waiting.setError(exception_);
        else
            waiting.markCompleted(results);
    }

    void settle_future() {
        std::unique_lock lock(mutex_);
        settled = true;
        c10::intrusive_ptr<c10::ivalue::Future> waiting = future;
        lock.unlock();
        if (waiting)
            complete(*waiting);
    }

    static void on_end(void *context, ncclResult_t result) {
        auto work = c10::intrusive_ptr<Work>::reclaim(static_cast<Work *>(context));
        bool needs_copies = result == ncclSuccess && !work->copies.empty();
        if (!needs_copies)
            work->finish_queued(describe(result));
        Notifiers::get().post([work = std::move(work), needs_copies] {
            if (needs_copies)
                work->finish_with_copies();
            work->settle_future();
        });
    }

    // Whoever has a future gets the error there. A receive that nobody waits for has been given up.
    void finish_queued(const std::exception_ptr &failure) {
        if (failure) {
            std::lock_guard lock(mutex_);
            if (future)
                unseen->mark_seen();
            else if (source < 0)
                unseen->note(failure);
        }
        finish(failure);
    }

    void finish_with_copies() {
        try {
            copy_results();
            finish();
        } catch (...) {
            finish_queued(std::current_exception());
        }
    }

    Unfinished &earlier; // only while the calls are gathered
    const std::shared_ptr<UnseenFailure> unseen;
    std::vector<Call> calls;
    Ranges used, written;
    Ranges claimed; // what is written, and what the library reads
    std::vector<at::Tensor> kept, results;
    std::vector<std::pair<at::Tensor, at::Tensor>> copies; // a result, and where the library puts it
    std::shared_ptr<Gpu> gpu;                              // once the calls are on a stream
    std::optional<c10::Event> event;
    c10::intrusive_ptr<c10::ivalue::Future> future;
    std::atomic<bool> started = false;
    bool settled = false;
};

inline void Unfinished::add(const c10::intrusive_ptr<Work> &work) {
    std::lock_guard lock(mutex);
    works.erase(std::remove_if(works.begin(), works.end(), [](const auto &each) { return each.expired(); }),
                works.end());
    works.emplace_back(work);
}

inline bool Unfinished::await(const std::function<bool(const Work &)> &matters, std::chrono::seconds patience) {
    std::vector<c10::intrusive_ptr<Work>> alive;
    {
        std::lock_guard lock(mutex);
        for (const auto &work : works)
            alive.push_back(work.lock());
    }
    return std::all_of(alive.begin(), alive.end(),
                       [&](const auto &work) { return !work || !matters(*work) || work->ends_within(patience); });
}

} // namespace tutti

#endif
