#include "core/gpu/translate.h"

#include <stdlib.h>

enum { FRAME_GRAIN = 256, FIRST_CAPACITY = 8192 };

uint32_t tutti_translation_add(struct tutti_translation *translation, struct tutti_bytes_list *list, size_t size) {
    size_t offset = list->size, wanted = tutti_max(2 * (offset + size), FIRST_CAPACITY);
    if (!translation->result && offset + size > list->capacity) {
        char *larger = wanted <= UINT32_MAX ? realloc(list->data, wanted) : NULL;
        if (larger)
            *list = (struct tutti_bytes_list){larger, offset, wanted};
        else
            translation->result = TUTTI_OUT_OF_MEMORY("a GPU's program");
    }
    if (translation->result)
        return 0;
    if (size)
        memset(list->data + offset, 0, size);
    list->size += size;
    return (uint32_t)offset;
}

static size_t divide_up(size_t amount, size_t unit) {
    return (amount + unit - 1) / unit;
}

/* Frames stay small, and so need no fence, for as long as there are channels to spread them over. */
struct tutti_cut tutti_cut_into_frames(size_t bytes, uint32_t channels, uint32_t slot_bytes) {
    size_t used = tutti_max(1, tutti_min(channels, divide_up(bytes, TUTTI_GPU_SMALL_BYTES)));
    size_t frame = tutti_max(1, divide_up(divide_up(bytes, used), FRAME_GRAIN)) * FRAME_GRAIN;
    return (struct tutti_cut){(uint32_t)used, (uint32_t)tutti_min(frame, slot_bytes)};
}

tutti_gpu_address tutti_translate_pointer(struct tutti_translation *translation, const struct tutti_gpu *gpu,
                                          const void *pointer, struct tutti_pointer found) {
    void *address = (void *)pointer;
    if (!translation->result && found.kind == TUTTI_PINNED_MEMORY)
        translation->result = TUTTI_GPU_CALL(locate_pinned, &address, (void *)pointer, 0);
    return (uintptr_t)address;
}

const struct tutti_plan *tutti_gpu_plan(struct tutti_gpu *gpu, const struct tutti_operation *operation) {
    const struct tutti_plan *plan = tutti_plan_cache_get(&gpu->plans, &operation->call);
    if (!plan)
        tutti_report("out of memory for the plan of a collective");
    return plan;
}

uint32_t tutti_translation_add_work(struct tutti_translation *translation, const struct tutti_gpu *gpu) {
    uint32_t offset = tutti_translation_add(translation, translation->program, sizeof(struct tutti_gpu_work));
    if (!translation->result)
        *TUTTI_RECORD_AT(struct tutti_gpu_work, translation->program, offset) =
            (struct tutti_gpu_work){.state = gpu->state,
                                    .status = gpu->status_address,
                                    .networked = gpu->networked,
                                    .ticket = translation->captured ? 0 : gpu->tickets + 1};
    return offset;
}

static void assign(struct tutti_translation *translation, const struct tutti_gpu_layout *layout, uint32_t work,
                   uint32_t channel, struct tutti_gpu_assignment **next) {
    *--*next = (struct tutti_gpu_assignment){work, channel};
    TUTTI_RECORD_AT(struct tutti_gpu_work, translation->program, work)->blocks =
        layout->message_blocks + layout->channels;
}

/* Blocks start in order. With those first that must run at once, and then channel by channel, a block that has to wait
 * for room on the GPU holds up none that is running, here or on a peer. */
static void assign_blocks(struct tutti_translation *translation, const struct tutti_gpu *joint, uint32_t blocks) {
    size_t size = (size_t)(blocks + blocks % 2) * sizeof(struct tutti_gpu_assignment);
    uint32_t offset = tutti_translation_add(translation, translation->program, size);
    if (translation->result)
        return;
    struct tutti_gpu_assignment *next =
        TUTTI_RECORD_AT(struct tutti_gpu_assignment, translation->program, offset + size);
    for (const struct tutti_gpu *gpu = joint; gpu; gpu = gpu->next_in_joint) {
        const struct tutti_gpu_layout *layout = &gpu->layout;
        for (uint32_t block = 0; block < layout->message_blocks; block++)
            assign(translation, layout, layout->messages + block * layout->message_stride, 0, &next);
        for (uint32_t channel = 0; layout->must_meet && channel < layout->channels; channel++)
            assign(translation, layout, layout->collectives, channel, &next);
    }
    for (uint32_t channel = 0; channel < TUTTI_GPU_MAX_CHANNELS; channel++)
        for (const struct tutti_gpu *gpu = joint; gpu; gpu = gpu->next_in_joint)
            if (!gpu->layout.must_meet && channel < gpu->layout.channels)
                assign(translation, &gpu->layout, gpu->layout.collectives, channel, &next);
}

uint32_t tutti_translate(struct tutti_translation *translation, struct tutti_gpu *joint) {
    uint32_t members = 0, blocks = 0, needed_at_once = 0, cus = (uint32_t)joint->device.cus;
    translation->program->size = 0;
    for (const struct tutti_gpu *gpu = joint; gpu; gpu = gpu->next_in_joint)
        members++;
    for (struct tutti_gpu *gpu = joint; gpu && !translation->result; gpu = gpu->next_in_joint) {
        struct tutti_gpu_layout *layout = &gpu->layout;
        *layout = (struct tutti_gpu_layout){0};
        tutti_translate_collectives(translation, gpu, layout);
        tutti_translate_messages(translation, gpu, (uint32_t)tutti_min(gpu->channels, cus / 2 / members), layout);
        blocks += layout->message_blocks + layout->channels;
        needed_at_once += layout->message_blocks + (layout->must_meet ? layout->channels : layout->channels > 0);
    }
    if (!translation->result && needed_at_once > cus)
        translation->result = TUTTI_FAIL(ncclInvalidUsage,
                                         "the group needs %u blocks to run at once, but GPU %d has %u compute units. "
                                         "Split the group, or lower NCCL_MAX_CTAS",
                                         needed_at_once, joint->device.index, cus);
    assign_blocks(translation, joint, blocks);
    return blocks;
}
