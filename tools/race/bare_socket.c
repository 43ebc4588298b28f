/* The floor for TCP: one busy-polled connection on loopback. Pieces are summed as they arrive. */
#include "tools/race/bare.h"

#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum { PIECE_BYTES = 256 << 10 };

/* Both ranks keep both ends open. pair.c ends a rank that is left alone. */
static int ends[PAIR_RANKS];

static int check(int result, const char *call) {
    if (result < 0)
        err(EXIT_FAILURE, "%s on loopback", call);
    return result;
}

void bare_prepare(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int listener = check(socket(AF_INET, SOCK_STREAM, 0), "socket"), on = 1;
    check(bind(listener, (struct sockaddr *)&address, length), "bind");
    check(listen(listener, 1), "listen");
    check(getsockname(listener, (struct sockaddr *)&address, &length), "getsockname");
    ends[0] = check(socket(AF_INET, SOCK_STREAM, 0), "socket");
    check(connect(ends[0], (struct sockaddr *)&address, length), "connect");
    ends[1] = check(accept(listener, NULL, NULL), "accept");
    close(listener);
    for (int rank = 0; rank < PAIR_RANKS; rank++)
        check(setsockopt(ends[rank], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "setsockopt");
}

void *library_allocate(size_t bytes) {
    return malloc(bytes);
}

static size_t moved(ssize_t result) {
    if (result < 0 && errno != EAGAIN)
        err(EXIT_FAILURE, "rank %d lost its connection", bare_rank);
    return result < 0 ? 0 : (size_t)result;
}

/* A piece at a time in both directions, so that the kernel's copies of it stay in the caches. */
void library_call(const struct call *call) {
    static float arrived[PIECE_BYTES / sizeof(float)];
    const struct bare_exchange exchange = bare_describe(call, bare_rank);
    int end = ends[bare_rank];
    for (size_t first = 0; first < call->count; first += PIECE_BYTES / sizeof(float)) {
        const size_t bytes = bare_min(PIECE_BYTES, (call->count - first) * sizeof(float));
        size_t sent = exchange.sent ? 0 : bytes, received = exchange.target ? 0 : bytes;
        float *landing = exchange.addend || !exchange.target ? arrived : exchange.target + first;
        for (bool has_kept = false; sent < bytes || received < bytes; has_kept = true) {
            if (sent < bytes)
                sent += moved(send(end, (const char *)(exchange.sent + first) + sent, bytes - sent, MSG_DONTWAIT));
            if (!has_kept)
                bare_keep(&exchange, first, bytes / sizeof(float));
            if (received < bytes)
                received += moved(recv(end, (char *)landing + received, bytes - received, MSG_DONTWAIT));
        }
        if (exchange.addend)
            bare_take(&exchange, arrived, first, bytes / sizeof(float));
    }
}
