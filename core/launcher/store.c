/* A client for PyTorch's TCPStore, from version 2.2. A request is a byte and its fields; text follows its length. */
#include "core/launcher/exchange.h"
#include "core/util/log.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

enum request { VALIDATE = 0, SET = 1, GET = 3, WAIT = 6 };
#define VALIDATION_NUMBER UINT32_C(0x3c85f7ce)

struct talk {
    int fd, error;
    int64_t deadline;
    size_t unsent;
    char requests[512];
};

/* Requests go in one piece, since the server may hang up on one that arrives in parts. */
static void put(struct talk *talk, const void *bytes, size_t size) {
    memcpy(talk->requests + talk->unsent, bytes, size);
    talk->unsent += size;
}

/* Does nothing after an error. */
static void take(struct talk *talk, void *bytes, size_t size) {
    if (!talk->error)
        talk->error = tutti_exchange_bytes(talk->fd, talk->requests, talk->unsent, true, talk->deadline);
    talk->unsent = 0;
    if (!talk->error)
        talk->error = tutti_exchange_bytes(talk->fd, bytes, size, false, talk->deadline);
}

static void put_text(struct talk *talk, const char *text) {
    put(talk, &(uint64_t){strlen(text)}, sizeof(uint64_t));
    put(talk, text, strlen(text));
}

static void put_request(struct talk *talk, enum request request, const char *key) {
    put(talk, &(uint8_t){request}, 1);
    if (request == WAIT)
        put(talk, &(uint64_t){1}, sizeof(uint64_t));
    put_text(talk, key);
}

static struct talk call(const struct tutti_address *store, int64_t deadline) {
    struct talk talk = {.fd = tutti_tcp_connect(store), .deadline = deadline};
    talk.error = talk.fd < 0 ? errno : 0;
    put(&talk, &(uint8_t){VALIDATE}, 1);
    put(&talk, &(uint32_t){VALIDATION_NUMBER}, sizeof(uint32_t));
    return talk;
}

/* Rank 0 reads the value back too, and so knows that it has arrived. */
ncclResult_t tutti_store_exchange(const struct tutti_address *store, struct tutti_exchange *exchange) {
    struct talk talk = call(store, exchange->deadline);
    uint64_t length = 0;
    if (exchange->rank == 0) {
        put_request(&talk, SET, exchange->key);
        put_text(&talk, exchange->value);
    }
    put_request(&talk, WAIT, exchange->key);
    take(&talk, &(uint8_t){0}, 1);
    put_request(&talk, GET, exchange->key);
    take(&talk, &length, sizeof length);
    if (!talk.error && length >= sizeof exchange->value)
        talk.error = EPROTO;
    take(&talk, exchange->value, length);
    tutti_fd_close(talk.fd);
    if (!talk.error) {
        exchange->value[length] = '\0';
        return ncclSuccess;
    }
    char medium[128];
    snprintf(medium, sizeof medium, "torchrun's store at %s (MASTER_ADDR, MASTER_PORT)",
             tutti_address_format(store).text);
    return tutti_exchange_fail(exchange, medium, talk.error);
}
