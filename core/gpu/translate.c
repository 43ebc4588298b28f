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

/* Frames stay small, and so need no fence, for as long as there are stripes to spread them over. */
struct tutti_cut tutti_cut_into_frames(size_t bytes, uint32_t stripes, uint32_t slot_bytes) {
    size_t used = tutti_max(1, tutti_min(stripes, divide_up(bytes, TUTTI_GPU_SMALL_BYTES)));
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

uint32_t tutti_translation_add_team(struct tutti_translation *translation, const struct tutti_gpu *gpu) {
    uint32_t offset = tutti_translation_add(translation, translation->program, sizeof(struct tutti_gpu_team));
    if (!translation->result)
        *TUTTI_RECORD_AT(struct tutti_gpu_team, translation->program, offset) =
            (struct tutti_gpu_team){.state = gpu->state,
                                    .status = gpu->status_address,
                                    .networked = gpu->networked,
                                    .ticket = translation->captured ? 0 : gpu->tickets + 1};
    return offset;
}

static void assign(struct tutti_translation *translation, const struct tutti_teams *teams, uint32_t team,
                   uint32_t stripe, struct tutti_gpu_assignment **next) {
    *--*next = (struct tutti_gpu_assignment){team, stripe};
    TUTTI_RECORD_AT(struct tutti_gpu_team, translation->program, team)->blocks = teams->message_blocks + teams->stripes;
}

/* Blocks start in order. With those first that must run at once, and then stripe by stripe, a block that has to wait
 * for room on the GPU holds up none that is running, here or on a peer. */
static void assign_blocks(struct tutti_translation *translation, const struct tutti_gpu *crew, uint32_t blocks) {
    size_t size = (size_t)(blocks + blocks % 2) * sizeof(struct tutti_gpu_assignment);
    uint32_t offset = tutti_translation_add(translation, translation->program, size);
    if (translation->result)
        return;
    struct tutti_gpu_assignment *next =
        TUTTI_RECORD_AT(struct tutti_gpu_assignment, translation->program, offset + size);
    for (const struct tutti_gpu *gpu = crew; gpu; gpu = gpu->next_in_crew) {
        const struct tutti_teams *teams = &gpu->teams;
        for (uint32_t block = 0; block < teams->message_blocks; block++)
            assign(translation, teams, teams->messages + block * teams->message_stride, 0, &next);
        for (uint32_t stripe = 0; teams->must_meet && stripe < teams->stripes; stripe++)
            assign(translation, teams, teams->collectives, stripe, &next);
    }
    for (uint32_t stripe = 0; stripe < TUTTI_GPU_MAX_STRIPES; stripe++)
        for (const struct tutti_gpu *gpu = crew; gpu; gpu = gpu->next_in_crew)
            if (!gpu->teams.must_meet && stripe < gpu->teams.stripes)
                assign(translation, &gpu->teams, gpu->teams.collectives, stripe, &next);
}

uint32_t tutti_translate(struct tutti_translation *translation, struct tutti_gpu *crew) {
    uint32_t members = 0, blocks = 0, needed_at_once = 0, units = (uint32_t)crew->device.units;
    translation->program->size = 0;
    for (const struct tutti_gpu *gpu = crew; gpu; gpu = gpu->next_in_crew)
        members++;
    for (struct tutti_gpu *gpu = crew; gpu && !translation->result; gpu = gpu->next_in_crew) {
        struct tutti_teams *teams = &gpu->teams;
        *teams = (struct tutti_teams){0};
        tutti_translate_collectives(translation, gpu, teams);
        tutti_translate_messages(translation, gpu, (uint32_t)tutti_min(gpu->stripes, units / 2 / members), teams);
        blocks += teams->message_blocks + teams->stripes;
        needed_at_once += teams->message_blocks + (teams->must_meet ? teams->stripes : teams->stripes > 0);
    }
    if (!translation->result && needed_at_once > units)
        translation->result = TUTTI_FAIL(ncclInvalidUsage,
                                         "the group needs %u blocks to run at once, but GPU %d has %u compute units. "
                                         "Split the group, or lower NCCL_MAX_CTAS",
                                         needed_at_once, crew->device.index, units);
    assign_blocks(translation, crew, blocks);
    return blocks;
}
