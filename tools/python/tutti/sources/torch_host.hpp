// A group's communicator for host memory, and the order in which works reach it.
//
// All ranks must make their collectives in one order. A work with steps makes some of its calls later, so until it has
// ended, the collectives that follow it wait in a backlog. One of the notifiers works through that.
#ifndef TUTTI_PYTHON_TORCH_HOST_HPP
#define TUTTI_PYTHON_TORCH_HOST_HPP

#include "torch_work.hpp"

#include <shared_mutex>

namespace tutti {

class Host : public std::enable_shared_from_this<Host> {
  public:
    explicit Host(ncclComm_t comm) : comm(comm) {
    }

    void start(const WorkPtr &work, bool is_async) {
        const bool is_idle = unfinished.collect();
        std::unique_lock lock(submitting);
        check_open();
        work->started = true;
        if (must_wait(*work) || (is_async && work->has_steps))
            hold_back(work);
        else if (is_async)
            check_start(suits_a_request(*work, is_idle) ? Work::queue_as_request(work, comm) : Work::queue(work, comm));
        else
            return run_here(*work);
        unfinished.add(work);
        lock.unlock();
        if (!is_async)
            work->wait(kNoTimeout);
    }

    // For calls that no work may come between. Pending receives are not waited for.
    template <typename Use> void use_alone(Use use) {
        unfinished.await([](const Work &work) { return work.has_collectives; });
        std::lock_guard lock(submitting);
        check_open();
        check_start(use(comm));
    }

    // For calls that any thread may make at any time.
    template <typename Use> void use_beside(Use use) {
        std::shared_lock lock(ending);
        check_open();
        check(use(comm));
    }

    // A barrier may have a timeout of its own, in place of the group's.
    void apply_timeout(int seconds) {
        std::shared_lock lock(ending);
        if (comm)
            api->tuttiCommSetTimeout(comm, seconds);
    }

    void check_open() const {
        TORCH_CHECK_WITH(DistBackendError, is_open, "tutti: the process group has been shut down");
    }

    void revoke() {
        std::shared_lock lock(ending);
        if (comm)
            api->ncclCommRevoke(comm, 0);
    }

    // A revoke would also end the peers' calls that need nothing more of this rank, so it is only for calls to end
    // here.
    void interrupt() {
        is_open = false;
        bool is_in_call = !std::unique_lock(submitting, std::try_to_lock);
        if (is_in_call || !unfinished.await([](const Work &) { return true; }, {}))
            revoke();
    }

    // Waits for what is pending, with no lock, so that an abort can end that. But a receive may never be matched.
    // Gives a failure that the program has not had.
    std::exception_ptr close() {
        bool has_notifiers = Py_IsInitialized();
        unfinished.await(
            [&](const Work &work) { return !work.may_be_abandoned && (has_notifiers || !work.needs_notifier()); });
        if (!unfinished.await([](const Work &work) { return work.may_be_abandoned; }, std::chrono::seconds(1))) {
            revoke();
            unfinished.await([](const Work &work) { return !work.needs_notifier(); });
        }
        std::lock_guard lock(submitting);
        std::lock_guard other(ending);
        is_open = false;
        unfinished.unseen->note(describe(api->ncclCommDestroy(std::exchange(comm, nullptr))));
        return unfinished.unseen->take();
    }

    Unfinished unfinished;
    std::atomic<int> timeout = 0; // the group's, in seconds

  private:
    // A request's future costs a thread. So collectives that are large or come in a row, as gradients do, get none.
    static bool suits_a_request(const Work &work, bool is_idle) {
        constexpr size_t most_bytes = 256 << 10;
        return !work.has_copies() && (!work.has_collectives || (is_idle && work.count_bytes() <= most_bytes));
    }

    void check_start(ncclResult_t result) const {
        if (result != ncclSuccess && result != ncclInvalidArgument)
            unfinished.unseen->mark_seen();
        check(result);
    }

    // If a step fails on this rank alone, the peers' next call must not be paired with a later one.
    template <typename MakeCalls> void run(Work &work, MakeCalls make_calls) {
        bool is_in_step = false;
        try {
            work.run([&] {
                is_in_step = false;
                make_calls();
                is_in_step = work.has_steps;
            });
        } catch (...) {
            std::shared_lock lock(ending);
            if (is_in_step && comm)
                api->tuttiCommRejectCollective(comm);
            throw;
        }
    }

    void run_here(Work &work) {
        run(work, [&] {
            work.open_group(comm);
            check_start(api->ncclGroupEnd());
        });
        work.settle_future();
    }

    // ---- The backlog ----

    bool must_wait(const Work &work) const {
        return std::any_of(backlog.begin(), backlog.end(),
                           [&](const WorkPtr &earlier) { return work.has_collectives || earlier->has_messages; });
    }

    void hold_back(const WorkPtr &work) {
        work->is_held_back = true;
        backlog.push_back(work);
        if (backlog.size() == 1)
            Notifiers::get().post_for_peers([host = shared_from_this(), work] { host->serve_backlog(work); });
    }

    void serve_backlog(WorkPtr work) {
        c10::NoGradGuard no_gradients;
        while (work) {
            // A callback may wait for a later work of the backlog, so it runs on another thread.
            if (release(work))
                Notifiers::get().post([work] { work->settle_future(); });
            work = take_next(); // frees the tensors outside the lock, since that may need the GIL
        }
    }

    WorkPtr take_next() {
        std::lock_guard lock(submitting);
        backlog.pop_front();
        return backlog.empty() ? nullptr : backlog.front();
    }

    // True if the work has ended, and false if it is in the host queue.
    bool release(const WorkPtr &work) {
        try {
            if (work->has_steps) {
                run(*work, [&] { check(api->tuttiRequestWait(queue_calls(*work))); });
                return true;
            }
            std::lock_guard lock(submitting);
            check_open();
            check(Work::queue(work, comm));
            return false;
        } catch (...) {
            work->finish_queued(std::current_exception());
            return true;
        }
    }

    // The calls are waited for outside the lock, so that messages can pass them.
    tuttiRequest_t queue_calls(Work &work) {
        tuttiRequest_t request = nullptr;
        std::lock_guard lock(submitting);
        check_open();
        work.open_group(comm);
        check(api->tuttiGroupEndQueued(&request, nullptr, nullptr));
        return request;
    }

    // A communicator takes calls from one thread at a time. An abort must not wait for that thread.
    std::mutex submitting;
    std::shared_mutex ending;
    std::atomic<bool> is_open = true;
    ncclComm_t comm;             // cleared under both locks
    std::deque<WorkPtr> backlog; // under `submitting`
};

} // namespace tutti

#endif
