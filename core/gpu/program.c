#include "core/gpu/gpu.h"

uint32_t tutti_encoder_add(struct tutti_encoder *encoder, struct tutti_gpu_bytes *list, size_t size) {
    size_t offset = list->size;
    if (!encoder->result &&
        (offset + size > UINT32_MAX / 2 || !TUTTI_RESERVE(list->data, list->capacity, offset + size)))
        encoder->result = TUTTI_OUT_OF_MEMORY("a GPU's program");
    if (encoder->result)
        return 0;
    if (size)
        memset(list->data + offset, 0, size);
    list->size += size;
    return (uint32_t)offset;
}

struct tutti_framing tutti_cut_into_frames(size_t bytes, uint32_t channels, uint32_t slot_bytes) {
    if (bytes >= (size_t)channels * slot_bytes)
        return (struct tutti_framing){channels, slot_bytes};
    const uint32_t frame = tutti_gpu_spread((uint32_t)bytes, channels);
    const size_t used = tutti_max(1, tutti_min(channels, (bytes + TUTTI_GPU_SMALL_BYTES - 1) / TUTTI_GPU_SMALL_BYTES));
    return (struct tutti_framing){(uint32_t)used, (uint32_t)tutti_min(frame, slot_bytes)};
}

uint32_t tutti_encoder_add_work(struct tutti_encoder *encoder, const struct tutti_gpu *gpu) {
    uint32_t offset = tutti_encoder_add(encoder, encoder->program, sizeof(struct tutti_gpu_work));
    if (!encoder->result)
        *TUTTI_RECORD_AT(struct tutti_gpu_work, encoder->program, offset) =
            (struct tutti_gpu_work){.state = gpu->kernel.state,
                                    .status = gpu->kernel.status_address,
                                    .ticket = encoder->graph ? 0 : gpu->order.tickets + 1 - encoder->arguments->ticket};
    return offset;
}

static void assign(struct tutti_encoder *encoder, const struct tutti_gpu *gpu, uint32_t offset, uint32_t channel,
                   struct tutti_gpu_assignment **next) {
    const struct tutti_gpu_layout *layout = &gpu->program.layout;
    struct tutti_gpu_work *work = TUTTI_RECORD_AT(struct tutti_gpu_work, encoder->program, offset);
    *--*next = (struct tutti_gpu_assignment){offset, channel};
    work->blocks = layout->message_blocks + layout->channels;
    work->job = layout->job - encoder->arguments->job;
    work->lease = layout->lease;
    if (layout->job && gpu->staging.handoffs) {
        work->handoffs = gpu->staging.handoffs->address;
        work->first_sends = gpu->staging.rings[false][true]->address;
    }
}

/* Blocks start in order. Those that must run at once come first, and the rest follow channel by channel. So a block
 * that waits for room on the GPU holds up none that is running, here or on a peer. */
static void assign_blocks(struct tutti_encoder *encoder, const struct tutti_gpu_list *joint, uint32_t blocks) {
    size_t size = (size_t)(blocks + blocks % 2) * sizeof(struct tutti_gpu_assignment);
    uint32_t offset = tutti_encoder_add(encoder, encoder->program, size);
    if (encoder->result)
        return;
    struct tutti_gpu_assignment *next = TUTTI_RECORD_AT(struct tutti_gpu_assignment, encoder->program, offset + size);
    TUTTI_FOR_EACH (gpu, joint, submission.in_launch) {
        const struct tutti_gpu_layout *layout = &gpu->program.layout;
        for (uint32_t block = 0; block < layout->message_blocks; block++)
            assign(encoder, gpu, layout->messages + block * layout->message_stride, 0, &next);
        for (uint32_t channel = 0; layout->runs_at_once && channel < layout->channels; channel++)
            assign(encoder, gpu, layout->collectives, channel, &next);
    }
    for (uint32_t channel = 0; channel < TUTTI_GPU_MAX_CHANNELS; channel++)
        TUTTI_FOR_EACH (gpu, joint, submission.in_launch)
            if (!gpu->program.layout.runs_at_once && channel < gpu->program.layout.channels)
                assign(encoder, gpu, gpu->program.layout.collectives, channel, &next);
}

static void choose_bases(struct tutti_encoder *encoder, const struct tutti_gpu *first) {
    struct tutti_gpu_arguments *arguments = encoder->arguments;
    arguments->ticket = encoder->graph ? 0 : first->order.tickets + 1;
    TUTTI_FOR_EACH (operation, &first->submission.operations, in_backend)
        *(tutti_is_collective(operation) ? &arguments->collective_sequence : &arguments->message_sequence) =
            operation->sequence;
}

uint32_t tutti_encode_program(struct tutti_encoder *encoder, struct tutti_gpu_list *joint) {
    const struct tutti_device *device = &TAILQ_FIRST(joint)->device;
    uint32_t members = 0, blocks = 0, needed_at_once = 0, cus = (uint32_t)device->cus;
    encoder->program->size = 0;
    choose_bases(encoder, TAILQ_FIRST(joint));
    TUTTI_FOR_EACH (gpu, joint, submission.in_launch)
        members++;
    TUTTI_FOR_EACH (gpu, joint, submission.in_launch) {
        struct tutti_gpu_layout *layout = &gpu->program.layout;
        *layout = (struct tutti_gpu_layout){0};
        if (tutti_encode_collectives(encoder, gpu, layout))
            tutti_encode_messages(encoder, gpu, (uint32_t)tutti_min(gpu->kernel.channels, cus / 2 / members), layout);
        layout->job = (uintptr_t)gpu->program.job;
        if (layout->job && !encoder->result)
            encoder->result = tutti_job_submit(gpu, encoder->graph, !layout->has_grid_barrier);
        blocks += layout->message_blocks + layout->channels;
        needed_at_once += layout->message_blocks + (layout->runs_at_once ? layout->channels : layout->channels > 0);
    }
    if (!encoder->result && needed_at_once > cus)
        encoder->result = TUTTI_FAIL(ncclInvalidUsage,
                                     "the group needs %u blocks to run at once, but GPU %d has %u compute units. "
                                     "Split the group, or lower NCCL_MAX_CTAS",
                                     needed_at_once, device->index, cus);
    TUTTI_FOR_EACH (gpu, joint, submission.in_launch)
        if (encoder->graph && !encoder->result)
            encoder->result = tutti_exports_end_capture(gpu, blocks, &gpu->program.layout.lease);
    encoder->arguments->job = TAILQ_FIRST(joint)->program.layout.job;
    assign_blocks(encoder, joint, blocks);
    return blocks;
}
