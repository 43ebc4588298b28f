#include "core/launcher/exchange.h"

#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <poll.h>

enum { POLL_MILLISECONDS = 100 };

int tutti_exchange_bytes(int fd, void *bytes, size_t size, bool sends, int64_t deadline) {
    for (char *at = bytes, *end = at + size; at < end;) {
        ssize_t moved = sends ? send(fd, at, (size_t)(end - at), MSG_DONTWAIT | MSG_NOSIGNAL)
                              : recv(fd, at, (size_t)(end - at), MSG_DONTWAIT);
        if (moved > 0)
            at += moved;
        else if (moved == 0 || !tutti_should_retry(errno))
            return moved ? errno : ECONNRESET;
        else if (tutti_now() >= deadline)
            return ETIME;
        else
            poll(&(struct pollfd){.fd = fd, .events = sends ? POLLOUT : POLLIN}, 1, POLL_MILLISECONDS);
    }
    return 0;
}

ncclResult_t tutti_exchange_fail(const struct tutti_exchange *exchange, const char *medium, int error) {
    if (error == ETIME)
        return TUTTI_FAIL(ncclTimeout,
                          "rank %d waited %d s (TUTTI_TIMEOUT) for the id to come through %s: some rank has not called "
                          "tuttiCommInitFromEnv",
                          exchange->rank, exchange->timeout, medium);
    return TUTTI_FAIL(ncclSystemError, "rank %d cannot pass the id through %s: %s", exchange->rank, medium,
                      tutti_errno_text(error));
}
