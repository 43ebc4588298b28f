/* Unique ids, as bytes and as text, and the handles of the plugins that connect over TCP. */
#include "core/bootstrap/unique_id.h"
#include "plugins/common/handshake.h"
#include "plugins/common/host.h"
#include "tests/fuzz/fuzz.h"

#include <string.h>

static void discard(ncclDebugLogLevel level, unsigned long flags, const char *file, int line, const char *format, ...) {
}

static void read_id(const ncclUniqueId *id) {
    struct tutti_rendezvous meeting, again;
    char text[TUTTI_ID_TEXT_BYTES];
    ncclUniqueId copy;
    tutti_id_to_text(id, text);
    require(tutti_id_from_text(text, &copy) && memcmp(&copy, id, sizeof copy) == 0);
    if (tutti_id_unpack(id, &(struct tutti_settings){0}, &meeting))
        return;
    copy = tutti_id_pack(&meeting);
    require(!tutti_id_unpack(&copy, &(struct tutti_settings){0}, &again));
    require(strcmp(tutti_address_format(&again.root.address).text, tutti_address_format(&meeting.root.address).text) ==
            0);
    require(tutti_tcp_connect(&meeting.root.address) < 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ncclUniqueId id = {{0}}, parsed;
    struct tutti_line line;
    char *text = strndup((const char *)data, size);
    tutti_log_configure(NCCL_LOG_NONE, NULL);
    tutti_plugin_set_logger(discard);
    memcpy(&id, data, tutti_min(size, sizeof id));
    read_id(&id);
    if (tutti_id_from_text(text, &parsed))
        read_id(&parsed);
    free(text);

    struct tutti_dialer *dialer = tutti_dialer_create("fuzz");
    require(tutti_dialer_connect(dialer, &(struct tutti_interface){.name = "lo"}, &id, &line) && line.fd < 0);
    tutti_dialer_destroy(dialer);
    return 0;
}
