// A group's communicator for the GPU.
//
// After a failure its kernels hold their stream, until the library has returned the error from a call. So that happens
// here only on the way to an exception. A program that is blocked on the stream can get none, and a watchdog ends it,
// as ProcessGroupNCCL's does.
#ifndef TUTTI_PYTHON_TORCH_GPU_HPP
#define TUTTI_PYTHON_TORCH_GPU_HPP

#include "torch_errors.hpp"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <thread>
#include <unistd.h>

namespace tutti {

[[noreturn]] inline void end_process(const std::exception_ptr &failure) {
    try {
        std::rethrow_exception(failure);
    } catch (const c10::Error &error) {
        std::fprintf(stderr,
                     "%s\ntutti: ending the process, since no exception can tell it of this failure on the GPU\n",
                     error.what_without_backtrace());
    }
    std::_Exit(EXIT_FAILURE);
}

class Gpu {
  public:
    Gpu(ncclComm_t comm, at::Device device) : device(device), comm(comm) {
    }

    static std::shared_ptr<Gpu> adopt(ncclComm_t comm, at::Device device) {
        auto gpu = std::make_shared<Gpu>(comm, device);
        // With PyTorch's values for leaving the process alive, it is for the program to abort the group.
        const char *handling = std::getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING");
        if (!handling || (*handling != '0' && *handling != '2'))
            std::thread(watch, gpu).detach();
        return gpu;
    }

    // One thread at a time, and never beside `end`.
    void call(const std::function<ncclResult_t(ncclComm_t)> &make_calls) {
        TORCH_CHECK_WITH(DistBackendError, comm, "tutti: the process group has been shut down");
        releases++;
        std::exception_ptr error = describe(make_calls(comm));
        if (!error || !take_error())
            releases--;
        check(error);
    }

    // Null unless the work before the event has failed. An event that is complete shows success only as long as a
    // failure would have held the stream.
    std::exception_ptr failure_before(const c10::Event &event) {
        std::exception_ptr failure = peek();
        return failure && !(event.query() && !releases) ? failure : nullptr;
    }

    void raise_failure_before(const c10::Event &event) {
        if (std::exception_ptr failure = failure_before(event)) {
            releases++;
            take_error();
            std::rethrow_exception(failure);
        }
    }

    // False if the time ran out. None is no limit.
    bool await(const c10::Event &event, std::chrono::milliseconds patience) {
        auto start = std::chrono::steady_clock::now();
        for (;;) {
            bool is_done = event.query();
            raise_failure_before(event);
            auto waited = std::chrono::steady_clock::now() - start;
            if (is_done || (patience.count() && waited >= patience))
                return is_done;
            std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 16, std::chrono::milliseconds(1)));
        }
    }

    c10::Stream current_stream() const {
        return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
    }

    c10::Event record_event() const {
        c10::Event event(device.type());
        event.record(current_stream());
        return event;
    }

    void set_timeout(int seconds) {
        std::lock_guard lock(mutex);
        if (comm)
            check(api->tuttiCommSetTimeout(comm, seconds));
    }

    void revoke() {
        std::lock_guard lock(mutex);
        if (!comm)
            return;
        give_up_unfinished_work();
        api->ncclCommRevoke(comm, 0);
    }

    // Gives the failure that the program has not had, if any. A forked child leaves the communicator to its parent.
    std::exception_ptr end(bool aborts) {
        if (getpid() != owner)
            return nullptr;
        std::unique_lock lock(mutex);
        while (!aborts && !test()) { // outside the lock, so that `revoke` can end the wait
            lock.unlock();
            std::this_thread::sleep_for(std::chrono::milliseconds(1));
            lock.lock();
        }
        if (!comm)
            return nullptr;
        if (aborts) {
            give_up_unfinished_work();
            api->ncclCommAbort(std::exchange(comm, nullptr));
            return nullptr;
        }
        std::exception_ptr unseen = describe(api->ncclCommDestroy(std::exchange(comm, nullptr)));
        failure = failure ? failure : unseen;
        releases += failure != nullptr;
        return std::exchange(seen, true) ? nullptr : failure;
    }

    const at::Device device;

  private:
    // Under the lock. False while work is under way.
    bool test() {
        ncclResult_t result = comm && !failure ? api->tuttiCommTestGpu(comm) : ncclSuccess;
        if (result != ncclSuccess && result != ncclInProgress)
            failure = describe(result);
        return result != ncclInProgress;
    }

    std::exception_ptr peek() {
        std::lock_guard lock(mutex);
        test();
        return failure;
    }

    // Lets the stream go on. False if the communicator is healthy.
    bool take_error() {
        std::lock_guard lock(mutex);
        ncclResult_t state = ncclSuccess;
        if (comm)
            api->ncclCommGetAsyncError(comm, &state);
        seen |= state != ncclSuccess;
        return state != ncclSuccess;
    }

    // Under the lock.
    void give_up_unfinished_work() {
        if (!test())
            failure = make_error("the process group was aborted before its work on the GPU was done");
        releases++;
        seen = true;
    }

    // A program that is still running has some time to meet the failure in a call, and handle it.
    static void watch(const std::shared_ptr<Gpu> &gpu) {
        constexpr std::chrono::milliseconds interval(100);
        constexpr std::chrono::seconds grace(5);
        pthread_setname_np(pthread_self(), "tutti-watchdog");
        for (std::chrono::milliseconds failed_for(0);; std::this_thread::sleep_for(interval)) {
            std::lock_guard lock(gpu->mutex);
            if (!gpu->comm || gpu->seen)
                return;
            gpu->test();
            if (gpu->failure && (failed_for += interval) > grace)
                end_process(gpu->failure);
        }
    }

    const pid_t owner = getpid();
    std::atomic<int> releases = 0; // calls that have let a held stream go on, or may be doing so now
    std::mutex mutex;
    ncclComm_t comm;
    std::exception_ptr failure; // of work that was put on a stream
    bool seen = false;          // the program has had an error, or has aborted
};

} // namespace tutti

#endif
