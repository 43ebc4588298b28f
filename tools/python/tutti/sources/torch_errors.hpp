#ifndef TUTTI_PYTHON_TORCH_ERRORS_HPP
#define TUTTI_PYTHON_TORCH_ERRORS_HPP

#include "api.h"

#include <c10/util/Exception.h>

#include <mutex>

namespace tutti {

inline const tutti_api *api;

inline std::exception_ptr make_error(const std::string &text) {
    return std::make_exception_ptr(c10::DistBackendError({__func__, __FILE__, __LINE__}, "tutti: " + text));
}

inline std::exception_ptr describe(ncclResult_t result) {
    return result == ncclSuccess ? nullptr : make_error(api->ncclGetLastError(nullptr));
}

inline void check(const std::exception_ptr &failure) {
    if (failure)
        std::rethrow_exception(failure);
}

inline void check(ncclResult_t result) {
    check(describe(result));
}

// The failure of an asynchronous call, kept until the program has had an error from the call's group.
class UnseenFailure {
  public:
    void note(const std::exception_ptr &error) {
        std::lock_guard lock(mutex);
        failure = failure ? failure : error;
    }

    void mark_seen() {
        std::lock_guard lock(mutex);
        seen = true;
    }

    std::exception_ptr take() {
        std::lock_guard lock(mutex);
        return std::exchange(seen, true) ? nullptr : failure;
    }

  private:
    std::mutex mutex;
    std::exception_ptr failure;
    bool seen = false;
};

} // namespace tutti

#endif
