#ifndef TUTTI_PYTHON_TORCH_NOTIFIERS_HPP
#define TUTTI_PYTHON_TORCH_NOTIFIERS_HPP

#include <Python.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <pthread.h>
#include <thread>

namespace tutti {

// Threads for what the host queue's own must not do: a future's callbacks, and freeing a tensor, may need the GIL. A
// callback may wait for another future, so there is a new thread whenever all are busy.
class Notifiers {
  public:
    // Never destroyed, since its threads outlive main. A forked child has none of them, and starts afresh.
    static Notifiers &get() {
        static Notifiers *notifiers = [] {
            pthread_atfork(nullptr, nullptr, [] { notifiers = new Notifiers; });
            return new Notifiers;
        }();
        return *notifiers;
    }

    void post(std::function<void()> job) {
        std::lock_guard lock(mutex);
        jobs.push_back(std::move(job));
        if (threads - busy < jobs.size() && threads < MOST_THREADS) {
            std::thread([this] { serve(); }).detach();
            threads++;
        }
        changed.notify_one();
    }

    // For a job that peers wait for, and that a group's timeout ends. The process does not exit before it has run.
    void post_for_peers(std::function<void()> job) {
        awaited_by_peers++;
        post([this, job = std::move(job)] {
            job();
            awaited_by_peers--;
        });
    }

    // A thread that asks for the GIL while Python shuts down would end the process. So this comes first, and no job
    // starts from then on.
    void finish_jobs() {
        std::unique_lock lock(mutex);
        idle.wait(lock, [this] { return !awaited_by_peers; });
        idle.wait_for(lock, std::chrono::seconds(5), [this] { return jobs.empty() && !busy; });
    }

  private:
    static constexpr size_t MOST_THREADS = 64;

    void serve() {
        pthread_setname_np(pthread_self(), "tutti-notify");
        std::unique_lock lock(mutex);
        for (;;) {
            changed.wait(lock, [this] { return !jobs.empty() && Py_IsInitialized(); });
            std::function<void()> job = std::move(jobs.front());
            jobs.pop_front();
            busy++;
            lock.unlock();
            job();
            job = nullptr;
            lock.lock();
            busy--;
            idle.notify_all();
        }
    }

    std::mutex mutex;
    std::condition_variable changed, idle;
    std::deque<std::function<void()>> jobs;
    size_t threads = 0, busy = 0;
    std::atomic<size_t> awaited_by_peers = 0;
};

} // namespace tutti

#endif
