// Calls that are under way, and how the program learns of their end.
#ifndef TUTTI_PYTHON_TORCH_WORK_HPP
#define TUTTI_PYTHON_TORCH_WORK_HPP

#include "torch_gpu.hpp"
#include "torch_names.hpp"
#include "torch_notifiers.hpp"
#include "torch_operands.hpp"

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <functional>

namespace tutti {

class Work;
using WorkPtr = c10::intrusive_ptr<Work>;
using Milliseconds = std::chrono::milliseconds;
inline constexpr Milliseconds FOREVER = std::chrono::hours(24 * 365 * 50);

// A group's asynchronous works. The library orders their calls, but not the copies that stand in for some tensors.
class Unfinished {
  public:
    void add(const WorkPtr &work);
    // Lets go of the works that have ended although nobody has asked. Freeing their tensors may need the GIL. True if
    // all collectives have ended.
    bool collect();
    // False if some have not ended in that time each. Errors are left to those who own the works.
    bool await(const std::function<bool(const Work &)> &matters, Milliseconds patience = FOREVER);
    std::vector<WorkPtr> list_alive();

    const std::shared_ptr<UnseenFailure> unseen = std::make_shared<UnseenFailure>();

  private:
    std::mutex mutex;
    std::vector<c10::weak_intrusive_ptr<Work>> works;
};

class Work : public c10d::Work, public Operands {
  public:
    using Call = std::function<ncclResult_t(ncclComm_t, hipStream_t)>;

    // The title and the inputs are for PyTorch's profiler.
    Work(int rank, c10d::OpType type, Unfinished &earlier, const char *title = nullptr,
         const std::optional<Tensors> &inputs = std::nullopt)
        : c10d::Work(rank, type, title, inputs), earlier(earlier), unseen(earlier.unseen) {
    }

    ~Work() override {
        if (request)
            api->tuttiRequestWait(request); // it has ended, so this only frees it
    }

    // The weak reference in `Unfinished` would otherwise keep the tensors until the group's next call.
    void release_resources() override {
        calls.clear();
        steps.clear();
        future.reset();
        release_tensors();
    }

    // ---- Gathering the calls ----

    void add(Call call) {
        calls.push_back(std::move(call));
    }

    // A step runs once the calls so far have ended, and may add calls and steps. It must not take further operands.
    void then(std::function<void()> step) {
        if (!started)
            has_steps = true;
        steps.push_back(std::move(step));
    }

    // For a tensor with no range of addresses, which any earlier collective may write.
    void then_await_earlier_copies() {
        for (const WorkPtr &other : earlier.list_alive())
            if (other->has_copies() && !other->has_messages)
                then([other] { other->ends_within(FOREVER); });
    }

    // One of the backend's threads has a part in ending it.
    bool needs_notifier() const {
        return has_copies() || has_steps || is_held_back;
    }

    bool has_collectives = false, has_steps = false;
    bool has_messages = false;     // which may rightly stay pending for long
    bool may_be_abandoned = false; // as a receive may, which nobody has to answer
    bool is_held_back = false;     // behind a work with steps
    int source = -1;
    uint64_t sequence = 0;
    std::shared_ptr<const Names> names; // for the errors of steps
    std::atomic<bool> started = false;

    // ---- Running them ----

    // A call that is rejected makes the group's end fail.
    void open_group(ncclComm_t comm, hipStream_t stream = nullptr) {
        api->ncclGroupStart();
        for (const Call &call : calls)
            call(comm, stream);
    }

    // `make_calls` opens the group, and waits for its end.
    template <typename MakeCalls> void run(MakeCalls make_calls) {
        make_calls();
        while (!steps.empty()) {
            calls.clear();
            for (const auto &step : std::exchange(steps, {}))
                step();
            make_calls();
        }
        copy_results();
        finish();
    }

    // This only puts the calls on the stream.
    void launch(const std::shared_ptr<Gpu> &on, hipStream_t stream) {
        started = true;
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

    // The host queue's thread ends the work.
    static ncclResult_t queue(const WorkPtr &work, ncclComm_t comm) {
        work->open_group(comm);
        Work *held = WorkPtr(work).release();
        ncclResult_t result = api->tuttiGroupEndQueued(nullptr, on_end, held);
        if (result != ncclSuccess)
            WorkPtr::reclaim(held);
        return result;
    }

    // Whoever waits for the work, or asks about it, ends it. That thread also moves the data, which saves two wake-ups.
    static ncclResult_t queue_as_request(const WorkPtr &work, ncclComm_t comm) {
        work->open_group(comm);
        ncclResult_t result = api->tuttiGroupEndQueued(&work->request, nullptr, nullptr);
        if (result == ncclSuccess)
            work->until_ended = work;
        return result;
    }

    // Whoever has a future gets the error there. A receive that nobody waits for has been given up.
    void finish_queued(const std::exception_ptr &failure) {
        if (failure) {
            std::lock_guard lock(mutex_);
            if (future)
                unseen->mark_seen();
            else if (!may_be_abandoned)
                unseen->note(failure);
        }
        finish(failure);
    }

    // This runs the program's callbacks, which may make calls and wait for them.
    void settle_future() {
        std::unique_lock lock(mutex_);
        settled = true;
        c10::intrusive_ptr<c10::ivalue::Future> waiting = future;
        lock.unlock();
        if (waiting)
            complete(*waiting);
    }

    bool ends_within(Milliseconds patience) {
        if (request)
            return request_ends_within(patience);
        std::unique_lock lock(mutex_);
        return completed_ || (patience.count() && cv_.wait_for(lock, patience, [this] { return completed_; }));
    }

    // ---- What the program calls ----

    // On a GPU, it blocks the calling thread only if it is given a timeout, as under ProcessGroupNCCL.
    bool wait(Milliseconds timeout) override {
        check_started();
        TORCH_CHECK_WITH(DistBackendError,
                         timeout == kNoTimeout ? ends_within(FOREVER)
                         : gpu                 ? gpu->await(*event, timeout)
                                               : ends_within(std::clamp(timeout, Milliseconds(0), FOREVER)),
                         "tutti: the wait timed out after ", timeout.count(), " ms, and the call is still pending");
        try {
            return c10d::Work::wait();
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
        return ends_within({}) && (!gpu || event->query() || gpu->failure_before(*event));
    }

    bool isSuccess() const override {
        return !exception();
    }

    std::exception_ptr exception() const override {
        const_cast<Work *>(this)->ends_within({});
        std::exception_ptr failure = c10d::Work::exception();
        if (failure)
            unseen->mark_seen();
        return gpu ? gpu->failure_before(*event) : failure;
    }

    int sourceRank() const override {
        TORCH_CHECK(opType_ != c10d::OpType::RECVANYSOURCE || const_cast<Work *>(this)->ends_within({}),
                    "tutti: a receive from any source has no source until it has ended");
        return source;
    }

    uint64_t getSequencenumber() const override {
        return sequence;
    }

    Tensors result() override {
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
            if (settled || (request && completed_))
                complete(*future);
            else if (request)
                std::thread(settle_at_the_end, WorkPtr::reclaim_copy(this)).detach();
        }
        return future;
    }

  private:
    void await_writers(const at::Tensor &tensor, bool is_copied_now) override {
        earlier.await([&](const Work &other) {
            return !other.has_messages && (is_copied_now || other.has_copies()) && other.writes_to(tensor);
        });
    }

    void check_started() const {
        TORCH_CHECK(started, "tutti: this call has not been made, since its coalescing block has not ended");
    }

    static c10::intrusive_ptr<c10::ivalue::Future> make_future(std::vector<at::Device> devices) {
        return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
    }

    void complete(c10::ivalue::Future &waiting) {
        if (exception_)
            waiting.setError(exception_);
        else
            waiting.markCompleted(results);
    }

    bool request_ends_within(Milliseconds patience) {
        constexpr Milliseconds longest = std::chrono::hours(24);
        if (c10d::Work::isCompleted())
            return true;
        ncclResult_t result = api->tuttiRequestTestWithin(request, std::min(patience, longest).count());
        for (; result == ncclInProgress && patience > longest; patience -= longest)
            result = api->tuttiRequestTestWithin(request, std::min(patience - longest, longest).count());
        if (result != ncclInProgress)
            std::call_once(ending, [&] {
                finish_queued(describe(result));
                until_ended.reset();
            });
        return result != ncclInProgress;
    }

    // A receive may never end, so it must not take one of the notifiers.
    static void settle_at_the_end(WorkPtr work) {
        work->ends_within(FOREVER);
        Notifiers::get().post([work = std::move(work)] { work->settle_future(); });
    }

    static void on_end(void *context, ncclResult_t result) {
        auto work = WorkPtr::reclaim(static_cast<Work *>(context));
        bool needs_copies = result == ncclSuccess && work->has_copies();
        if (!needs_copies)
            work->finish_queued(describe(result));
        Notifiers::get().post([work = std::move(work), needs_copies] {
            if (needs_copies)
                work->finish_with_copies();
            work->settle_future();
        });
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
    std::vector<std::function<void()>> steps;
    tuttiRequest_t request = nullptr;
    WorkPtr until_ended; // with a request, it keeps itself and so its tensors, whatever the program does
    std::once_flag ending;
    std::shared_ptr<Gpu> gpu; // once the calls are on a stream
    std::optional<c10::Event> event;
    c10::intrusive_ptr<c10::ivalue::Future> future;
    bool settled = false;
};

inline std::vector<WorkPtr> Unfinished::list_alive() {
    std::vector<WorkPtr> alive;
    std::lock_guard lock(mutex);
    works.erase(std::remove_if(works.begin(), works.end(), [](const auto &each) { return each.expired(); }),
                works.end());
    for (const auto &each : works)
        if (WorkPtr work = each.lock())
            alive.push_back(std::move(work));
    return alive;
}

inline void Unfinished::add(const WorkPtr &work) {
    std::lock_guard lock(mutex);
    works.emplace_back(work);
}

inline bool Unfinished::collect() {
    bool is_idle = true;
    for (const WorkPtr &work : list_alive())
        is_idle &= work->ends_within({}) || !work->has_collectives;
    return is_idle;
}

inline bool Unfinished::await(const std::function<bool(const Work &)> &matters, Milliseconds patience) {
    std::vector<WorkPtr> alive = list_alive();
    return std::all_of(alive.begin(), alive.end(),
                       [&](const WorkPtr &work) { return !matters(*work) || work->ends_within(patience); });
}

} // namespace tutti

#endif
