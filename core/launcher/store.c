/* A client for PyTorch's TCPStore, from version 2.2. A request is a byte and its fields; text follows its length. */
#include "core/launcher/exchange.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <string.h>

enum request { VALIDATE = 0, SET = 1, GET = 3, WAIT = 6 };
#define VALIDATION_NUMBER UINT32_C(0x3c85f7ce)

struct dialog {
    int fd, error;
    int64_t deadline;
    size_t unsent;
    char requests[512];
};

/* Requests go in one piece, since the server may hang up on one that arrives in parts. */
static void put(struct dialog *dialog, const void *bytes, size_t size) {
    memcpy(dialog->requests + dialog->unsent, bytes, size);
    dialog->unsent += size;
}

/* Sends the buffered requests, and reads a reply. It does nothing after an error. */
static void take(struct dialog *dialog, void *bytes, size_t size) {
    if (!dialog->error)
        dialog->error = tutti_exchange_bytes(dialog->fd, dialog->requests, dialog->unsent, true, dialog->deadline);
    dialog->unsent = 0;
    if (!dialog->error)
        dialog->error = tutti_exchange_bytes(dialog->fd, bytes, size, false, dialog->deadline);
}

static void put_text(struct dialog *dialog, const char *text) {
    put(dialog, &(uint64_t){strlen(text)}, sizeof(uint64_t));
    put(dialog, text, strlen(text));
}

static void put_request(struct dialog *dialog, enum request request, const char *key) {
    put(dialog, &(uint8_t){request}, 1);
    if (request == WAIT)
        put(dialog, &(uint64_t){1}, sizeof(uint64_t));
    put_text(dialog, key);
}

static struct dialog connect_to_store(const struct tutti_address *store, int64_t deadline) {
    struct dialog dialog = {.fd = tutti_tcp_connect(store), .deadline = deadline};
    dialog.error = dialog.fd < 0 ? errno : 0;
    put(&dialog, &(uint8_t){VALIDATE}, 1);
    put(&dialog, &(uint32_t){VALIDATION_NUMBER}, sizeof(uint32_t));
    return dialog;
}

/* Rank 0 reads the value back too, and so knows that it has arrived. */
ncclResult_t tutti_store_exchange(const struct tutti_address *store, struct tutti_exchange *exchange) {
    struct dialog dialog = connect_to_store(store, exchange->deadline);
    uint64_t length = 0;
    if (exchange->rank == 0) {
        put_request(&dialog, SET, exchange->key);
        put_text(&dialog, exchange->value);
    }
    put_request(&dialog, WAIT, exchange->key);
    take(&dialog, &(uint8_t){0}, 1);
    put_request(&dialog, GET, exchange->key);
    take(&dialog, &length, sizeof length);
    if (!dialog.error && length >= sizeof exchange->value)
        dialog.error = EPROTO;
    take(&dialog, exchange->value, length);
    tutti_fd_close(dialog.fd);
    if (!dialog.error) {
        exchange->value[length] = '\0';
        return ncclSuccess;
    }
    char medium[128];
    snprintf(medium, sizeof medium, "torchrun's store at %s (MASTER_ADDR, MASTER_PORT)",
             tutti_address_format(store).text);
    return tutti_exchange_fail(exchange, medium, dialog.error);
}
