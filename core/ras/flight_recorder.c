#include "core/ras/ras.h"

#include "core/bootstrap/names.h"
#include "core/util/json.h"

enum { CALLS_SHOWN = 64 };

static bool show_call_log(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size) {
    ncclComm_t comm = owner;
    struct tutti_call_log_copy log;
    tutti_call_log_read(&comm->context.call_log, &log);
    tutti_loop_send(from, TUTTI_ANSWER, &log, sizeof log);
    return true;
}

const struct tutti_service tutti_flight_recorder_service = {
    .handlers = (const struct tutti_handler[]){{TUTTI_SHOW_CALL_LOG, true, 0, show_call_log}, {0}}};

struct dump {
    ncclComm_t comm;
    char **texts; /* by rank; null if memory ran out */
};

static void write_entry(FILE *file, const struct tutti_call_entry *entry, bool is_first, bool has_peer) {
    fputs(is_first ? "{" : ", {", file);
    tutti_signature_write_json(file, &entry->signature);
    if (has_peer || tutti_has_peer(entry->signature.collective))
        fprintf(file, ", \"%s\": %d", entry->sends ? "to" : "from", entry->peer);
    fputc('}', file);
}

static void write_call_log(FILE *file, const struct tutti_call_log_copy *call_log) {
    uint64_t shown = tutti_min(call_log->end - call_log->first, CALLS_SHOWN), written = 0;
    fputs(", \"calls\": [", file);
    for (uint64_t i = 0; i < shown; i++)
        write_entry(file, tutti_call_log_at(call_log, call_log->end - shown + i), !i, false);
    fputs("], \"waits\": [", file);
    TUTTI_FOR_EACH_WAIT (wait, call_log)
        write_entry(file, wait, !written++, true);
    fputc(']', file);
}

static char *finish_text(FILE *file, char *const *text) {
    bool failed = ferror(file);
    if (fclose(file) == 0 && !failed)
        return *text;
    free(*text);
    return NULL;
}

static void take_call_log(void *context, int rank, enum tutti_reply reply, const void *payload, size_t size) {
    struct dump *dump = context;
    char *text = NULL;
    FILE *file = open_memstream(&text, &(size_t){0});
    bool answered = reply == TUTTI_ANSWERED && size == sizeof(struct tutti_call_log_copy);
    if (!file)
        return;
    const struct tutti_peer_info *info = &dump->comm->control.oob.peer_infos[rank];
    fprintf(file, "{\"rank\": %d, \"job_rank\": %d, \"pid\": %d, \"host\": ", rank, tutti_job_rank(info), info->pid);
    tutti_json_write_text(file, info->host);
    fprintf(file, ", \"state\": \"%s\"", answered ? "present" : reply == TUTTI_GONE ? "gone" : "silent");
    if (answered)
        write_call_log(file, payload);
    fputc('}', file);
    dump->texts[rank] = finish_text(file, &text);
}

static char *join_texts(const struct dump *dump) {
    ncclComm_t comm = dump->comm;
    char *text = NULL;
    size_t size;
    for (int rank = 0; rank < comm->nranks; rank++)
        if (!dump->texts[rank])
            return NULL;
    FILE *file = open_memstream(&text, &size);
    if (!file)
        return NULL;
    fprintf(file, "{\"rank\": %d, \"name\": ", comm->rank);
    tutti_json_write_text(file, tutti_health_name(&comm->health).given);
    fputs(", \"error\": ", file);
    if (tutti_health_result(&comm->health))
        tutti_json_write_text(file, comm->health.message);
    else
        fputs("null", file);
    for (int rank = 0; rank < comm->nranks; rank++)
        fprintf(file, "%s\n  %s", rank ? "," : ", \"ranks\": [", dump->texts[rank]);
    fputs("\n]}\n", file);
    return finish_text(file, &text);
}

ncclResult_t tutti_flight_recorder_dump(ncclComm_t comm, char **json) {
    struct dump dump = {comm, calloc((size_t)comm->nranks, sizeof *dump.texts)};
    struct tutti_rpc rpc = tutti_kvs_request(comm, NULL, 0, comm->nranks);
    rpc.type = TUTTI_SHOW_CALL_LOG;
    rpc.patience = TUTTI_SECOND;
    rpc.take = take_call_log;
    rpc.context = &dump;
    ncclResult_t result = dump.texts ? tutti_rpc_run(&rpc) : ncclSuccess;
    char *text = dump.texts && !result ? join_texts(&dump) : NULL;
    for (int rank = 0; dump.texts && rank < comm->nranks; rank++)
        free(dump.texts[rank]);
    free(dump.texts);
    if (text)
        *json = text;
    return text || result ? result : TUTTI_OUT_OF_MEMORY("a dump");
}
