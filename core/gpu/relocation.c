#include "core/gpu/gpu.h"

/* Only a rank's collectives use memory that moves. The offsets are in the program's buffer. */
struct tutti_captured_launch {
    struct tutti_gpu_memory *pinned, *copies;
    size_t keys, key_bytes, collectives;
};

/* A joint launch's program is in the first rank's buffer, and that rank may end before the others. */
static bool add(struct tutti_gpu *gpu, struct tutti_captured_launch launch, bool is_own) {
    struct tutti_relocations *all = &gpu->relocations;
    const bool is_held = is_own || (all->count && all->launches[all->count - 1].pinned == launch.pinned);
    if (!TUTTI_RESERVE(all->launches, all->capacity, all->count + 1) ||
        !(is_held ||
          (tutti_resources_hold(gpu->resources, launch.pinned) && tutti_resources_hold(gpu->resources, launch.copies))))
        return false;
    all->launches[all->count++] = launch;
    return true;
}

ncclResult_t tutti_relocations_add(const struct tutti_gpu_list *joint, const struct tutti_gpu_arguments *arguments,
                                   uint32_t blocks) {
    const struct tutti_program_buffer *buffer = &TAILQ_FIRST(joint)->programs.captured;
    const size_t program = arguments->program - buffer->pinned->address, key_bytes = blocks * sizeof arguments->key;
    TUTTI_FOR_EACH (gpu, joint, submission.in_launch) {
        const struct tutti_captured_launch launch = {buffer->pinned, buffer->copies, program - key_bytes, key_bytes,
                                                     program + gpu->program.layout.collectives};
        if (gpu->program.layout.channels && !add(gpu, launch, gpu == TAILQ_FIRST(joint)))
            return TUTTI_OUT_OF_MEMORY("the list of captured launches");
    }
    return ncclSuccess;
}

/* Returns whether the address has changed. */
static bool relocate(const struct tutti_gpu *gpu, tutti_gpu_address *address) {
    const tutti_gpu_address before = *address;
    *address = tutti_resources_relocate(gpu->resources, before);
    return *address != before;
}

/* An operand's buffer is the library's own if the call copies its input. */
static bool relocate_work(const struct tutti_gpu *gpu, struct tutti_gpu_work *work) {
    bool has_changed = relocate(gpu, &work->workspace);
    has_changed |= relocate(gpu, &work->first_sends);
    struct tutti_gpu_collective *collective = (struct tutti_gpu_collective *)(work + 1);
    for (uint32_t i = 0; i < work->collective_count; i++) {
        struct tutti_gpu_round *round = (struct tutti_gpu_round *)(collective + 1);
        for (uint32_t j = 0; j < collective->round_count; j++) {
            struct tutti_gpu_operand *operands = (struct tutti_gpu_operand *)(round + 1);
            for (uint32_t k = 0; k < round->operand_count; k++)
                has_changed |= operands[k].place == TUTTI_GPU_IN_BUFFER && relocate(gpu, &operands[k].address);
            round = (struct tutti_gpu_round *)(operands + round->operand_count);
        }
        collective = (struct tutti_gpu_collective *)round;
    }
    return has_changed;
}

/* A block that does not find its key copies the program anew. In pinned memory, the keys' place holds zeros. */
ncclResult_t tutti_relocations_apply(const struct tutti_gpu *gpu) {
    ncclResult_t result = ncclSuccess;
    for (size_t i = 0; i < gpu->relocations.count && !result; i++) {
        const struct tutti_captured_launch *launch = &gpu->relocations.launches[i];
        char *pinned = launch->pinned->pointer;
        if (relocate_work(gpu, (struct tutti_gpu_work *)(pinned + launch->collectives)))
            result = TUTTI_GPU_CALL(upload, (char *)launch->copies->pointer + launch->keys, pinned + launch->keys,
                                    launch->key_bytes, NULL);
    }
    return result;
}
