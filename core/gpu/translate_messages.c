/* A rank's sends and receives as strands. The messages of one queue, that is one peer and direction, lie together. */
#include "core/gpu/exports.h"
#include "core/gpu/translate.h"

/* Null for an operation that is not a message with a peer. */
static struct tutti_gpu_connection *connection_of(const struct tutti_gpu *gpu,
                                                  const struct tutti_operation *operation) {
    bool applies = operation->call.collective == TUTTI_SEND_RECV && operation->peer != gpu->plans.rank;
    return applies ? gpu->peers->by_rank[operation->peer]->gpu_conns[TUTTI_P2P_CONN] : NULL;
}

/* Gives the connections that have messages. */
static struct tutti_gpu_connection *count_messages(const struct tutti_gpu *gpu) {
    struct tutti_gpu_connection *gpu_conns = NULL;
    for (const struct tutti_operation *operation = gpu->operations; operation; operation = operation->next_for_agent) {
        struct tutti_gpu_connection *conn = connection_of(gpu, operation);
        if (conn && !conn->queues[0].count && !conn->queues[1].count) {
            conn->next_queued = gpu_conns;
            gpu_conns = conn;
        }
        if (conn)
            conn->queues[operation->sends].count++;
    }
    return gpu_conns;
}

/* Gives its largest frame. */
static uint32_t write_message(struct tutti_translation *translation, struct tutti_gpu *gpu,
                              struct tutti_gpu_connection *conn, const struct tutti_operation *operation) {
    struct tutti_queue *queue = &conn->queues[operation->sends];
    struct tutti_signature signature = tutti_operation_signature(operation);
    size_t bytes = operation->call.count << tutti_type_log2(operation->call.type);
    struct tutti_cut cut = tutti_cut_into_frames(bytes, conn->channels, gpu->slot_bytes);
    struct tutti_gpu_message message = {.bytes = bytes, .slice = cut.frame_bytes, .channels = cut.channels};
    memcpy(message.signature, &signature, sizeof signature);
    message.address = operation->sends
                          ? tutti_translate_pointer(translation, gpu, operation->input, operation->memories.input)
                          : tutti_translate_pointer(translation, gpu, operation->output, operation->memories.output);
    if (operation->sends && cut.frame_bytes > TUTTI_GPU_SMALL_BYTES)
        message.remote_address = tutti_exports_find(gpu, conn, message.address, bytes, translation->captured);
    if (!queue->filled)
        queue->first = tutti_translation_add(translation, translation->program, queue->count * sizeof message);
    if (!translation->result)
        TUTTI_RECORD_AT(struct tutti_gpu_message, translation->program, queue->first)[queue->filled++] = message;
    queue->channels = (uint32_t)tutti_max(queue->channels, cut.channels);
    return cut.frame_bytes;
}

/* Into the notes, and leaves the queues empty. */
static void list_strands(struct tutti_translation *translation, struct tutti_gpu_connection *gpu_conns) {
    translation->notes->size = 0;
    for (struct tutti_gpu_connection *conn = gpu_conns; conn; conn = conn->next_queued) {
        for (uint32_t sends = 0; sends < 2; sends++) {
            struct tutti_queue *queue = &conn->queues[sends];
            uint32_t offset = tutti_translation_add(translation, translation->notes,
                                                    queue->channels * sizeof(struct tutti_gpu_strand));
            for (uint32_t channel = 0; channel < queue->channels && !translation->result; channel++)
                TUTTI_RECORD_AT(struct tutti_gpu_strand, translation->notes, offset)
            [channel] = (struct tutti_gpu_strand){conn->info, queue->first, queue->count, channel, sends};
            *queue = (struct tutti_queue){0};
        }
    }
}

void tutti_translate_messages(struct tutti_translation *translation, struct tutti_gpu *gpu, uint32_t wanted,
                              struct tutti_gpu_layout *layout) {
    struct tutti_gpu_connection *gpu_conns = count_messages(gpu);
    uint32_t largest_frame = 0;
    for (const struct tutti_operation *operation = gpu->operations; operation; operation = operation->next_for_agent)
        if (connection_of(gpu, operation))
            largest_frame = (uint32_t)tutti_max(
                largest_frame, write_message(translation, gpu, connection_of(gpu, operation), operation));
    list_strands(translation, gpu_conns);
    size_t count = translation->notes->size / sizeof(struct tutti_gpu_strand);
    if (!count || translation->result)
        return;
    /* They are dealt out, so that the channels of one queue go to different blocks. */
    size_t blocks = tutti_max(tutti_min(count, wanted), (count - 1) / translation->width + 1);
    size_t room = ((count - 1) / blocks + 1) * sizeof(struct tutti_gpu_strand);
    layout->messages = (uint32_t)translation->program->size;
    layout->message_blocks = (uint32_t)blocks;
    layout->message_stride = (uint32_t)(sizeof(struct tutti_gpu_work) + room);
    for (size_t block = 0; block < blocks; block++) {
        uint32_t offset = tutti_translation_add_work(translation, gpu);
        tutti_translation_add(translation, translation->program, room);
        if (translation->result)
            return;
        struct tutti_gpu_work *work = TUTTI_RECORD_AT(struct tutti_gpu_work, translation->program, offset);
        struct tutti_gpu_strand *strands = (struct tutti_gpu_strand *)(work + 1);
        work->largest_frame = largest_frame;
        for (size_t index = block; index < count; index += blocks)
            strands[work->strand_count++] = TUTTI_RECORD_AT(struct tutti_gpu_strand, translation->notes, 0)[index];
    }
}
