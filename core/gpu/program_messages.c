/* Encodes a rank's sends and receives as strands. The messages of one queue (one peer and direction) are contiguous. */
#include "core/gpu/gpu.h"

/* Returns null for an operation that is not a message to or from a peer. */
static struct tutti_gpu_connection *connection_of(const struct tutti_gpu *gpu,
                                                  const struct tutti_operation *operation) {
    bool applies = operation->call.collective == TUTTI_SEND_RECV && operation->peer != gpu->backend.plans.rank;
    return applies ? gpu->connections.peers[operation->peer].conns[TUTTI_SEND_RECV_CONN] : NULL;
}

/* Over the network, a queue has up to this many blocks, and fewer if the launch has more strands than this in all. */
enum { NETWORK_CHANNELS = 8, NETWORK_STRANDS = 128 };

/* Also lists the connections that have messages, and returns how many those are. */
static size_t count_messages(const struct tutti_gpu *gpu, struct tutti_gpu_connection_list *conns) {
    size_t count = 0;
    TUTTI_FOR_EACH (operation, &gpu->submission.operations, in_backend) {
        struct tutti_gpu_connection *conn = connection_of(gpu, operation);
        if (conn && !conn->queues[0].count && !conn->queues[1].count) {
            TAILQ_INSERT_HEAD(conns, conn, node);
            count++;
        }
        if (conn)
            conn->queues[operation->sends].count++;
    }
    return count;
}

/* Makes the message a flow of the launch's job. Each frame is a piece on the network. */
static struct tutti_framing add_flow(struct tutti_encoder *encoder, struct tutti_gpu *gpu,
                                     struct tutti_gpu_connection *conn, const struct tutti_operation *operation,
                                     uint32_t channels, struct tutti_gpu_message *message) {
    struct tutti_queue *queue = &conn->queues[operation->sends];
    const size_t piece = gpu->backend.plans.topology.sizes.message_piece;
    const struct tutti_run *run = queue->filled || encoder->result ? NULL : tutti_job_add_run(gpu, queue->count);
    if (run)
        queue->first_flow = run->first_flow;
    else if (!queue->filled && !encoder->result)
        encoder->result = TUTTI_OUT_OF_MEMORY("a GPU's program");
    const bool is_bulk = message->bytes > tutti_small_message_bytes(gpu);
    const struct tutti_flow flow = {conn,
                                    tutti_operation_signature(operation),
                                    message->bytes,
                                    (uint32_t)piece,
                                    .address = message->address,
                                    .sends = operation->sends,
                                    .is_bulk = is_bulk,
                                    .is_first = operation->sends && !is_bulk && !queue->filled};
    if (!encoder->result)
        gpu->program.job->flows[queue->first_flow + queue->filled] = flow;
    message->signature[0] = queue->frames;
    message->remote_address = flow.is_first ? conn->network->small_address[true] : 0;
    message->slice = flow.frame_bytes;
    message->channels = channels;
    queue->frames += (message->bytes - 1) / piece + 1;
    return (struct tutti_framing){(uint32_t)tutti_min(channels, queue->frames),
                                  (uint32_t)tutti_min(piece, message->bytes)};
}

/* Returns the size of the message's largest frame. */
static uint32_t write_message(struct tutti_encoder *encoder, struct tutti_gpu *gpu, struct tutti_gpu_connection *conn,
                              const struct tutti_operation *operation, uint32_t network_channels) {
    struct tutti_queue *queue = &conn->queues[operation->sends];
    struct tutti_signature signature = tutti_operation_signature(operation);
    size_t bytes = tutti_count_bytes(operation);
    struct tutti_framing cut = tutti_cut_into_frames(bytes, conn->channels, gpu->kernel.slot_bytes);
    struct tutti_gpu_message message = {.bytes = bytes, .slice = cut.frame_bytes, .channels = cut.channels};
    signature.sequence -= encoder->arguments->message_sequence;
    memcpy(message.signature, &signature, sizeof signature);
    message.address = operation->sends ? (uintptr_t)operation->input : (uintptr_t)operation->output;
    if (operation->sends && conn->zero_copy && cut.frame_bytes > TUTTI_GPU_SMALL_BYTES)
        message.remote_address = tutti_exports_find(conn, message.address, bytes, encoder->graph);
    if (conn->network)
        cut = add_flow(encoder, gpu, conn, operation, network_channels, &message);
    if (!queue->filled)
        queue->first = tutti_encoder_add(encoder, encoder->program, queue->count * sizeof message);
    if (!encoder->result)
        TUTTI_RECORD_AT(struct tutti_gpu_message, encoder->program, queue->first)[queue->filled++] = message;
    queue->channels = (uint32_t)tutti_max(queue->channels, cut.channels);
    return cut.frame_bytes;
}

/* Writes the strands into the encoder's scratch, and leaves the queues empty. */
static void list_strands(struct tutti_encoder *encoder, const struct tutti_gpu_connection_list *conns) {
    encoder->scratch->size = 0;
    TUTTI_FOR_EACH (conn, conns, node) {
        for (uint32_t sends = 0; sends < 2; sends++) {
            struct tutti_queue *queue = &conn->queues[sends];
            uint32_t offset =
                tutti_encoder_add(encoder, encoder->scratch, queue->channels * sizeof(struct tutti_gpu_strand));
            struct tutti_gpu_strand *strands = TUTTI_RECORD_AT(struct tutti_gpu_strand, encoder->scratch, offset);
            for (uint32_t channel = 0; channel < queue->channels && !encoder->result; channel++)
                strands[channel] =
                    (struct tutti_gpu_strand){conn->network ? conn->network->handoffs_address[sends] : conn->info,
                                              queue->first,
                                              queue->count,
                                              channel,
                                              sends,
                                              conn->network != NULL};
            *queue = (struct tutti_queue){0};
        }
    }
}

void tutti_encode_messages(struct tutti_encoder *encoder, struct tutti_gpu *gpu, uint32_t wanted,
                           struct tutti_gpu_layout *layout) {
    struct tutti_gpu_connection_list conns = TAILQ_HEAD_INITIALIZER(conns);
    const size_t strands_each = tutti_max(NETWORK_STRANDS / 2 / tutti_max(count_messages(gpu, &conns), 1), 1);
    const uint32_t network_channels = (uint32_t)tutti_power_of_two_up_to(
        (int)tutti_min(tutti_min(strands_each, NETWORK_CHANNELS), tutti_max(wanted, 1)));
    uint32_t largest_frame = 0;
    TUTTI_FOR_EACH (operation, &gpu->submission.operations, in_backend)
        if (connection_of(gpu, operation))
            largest_frame = (uint32_t)tutti_max(
                largest_frame, write_message(encoder, gpu, connection_of(gpu, operation), operation, network_channels));
    list_strands(encoder, &conns);
    size_t count = encoder->scratch->size / sizeof(struct tutti_gpu_strand);
    if (!count || encoder->result)
        return;
    /* The strands are dealt out round-robin, so that the channels of one queue go to different blocks. */
    size_t blocks = tutti_max(tutti_min(count, wanted), (count - 1) / encoder->width + 1);
    size_t room = ((count - 1) / blocks + 1) * sizeof(struct tutti_gpu_strand);
    layout->messages = (uint32_t)encoder->program->size;
    layout->message_blocks = (uint32_t)blocks;
    layout->message_stride = (uint32_t)(sizeof(struct tutti_gpu_work) + room);
    for (size_t block = 0; block < blocks; block++) {
        uint32_t offset = tutti_encoder_add_work(encoder, gpu);
        tutti_encoder_add(encoder, encoder->program, room);
        if (encoder->result)
            return;
        struct tutti_gpu_work *work = TUTTI_RECORD_AT(struct tutti_gpu_work, encoder->program, offset);
        struct tutti_gpu_strand *strands = (struct tutti_gpu_strand *)(work + 1);
        work->largest_frame = largest_frame;
        for (size_t index = block; index < count; index += blocks)
            strands[work->strand_count++] = TUTTI_RECORD_AT(struct tutti_gpu_strand, encoder->scratch, 0)[index];
    }
}
