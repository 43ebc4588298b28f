/* Turning ranks' operations into the program of one launch. Their connections are open. All of this is for a visit. */
#ifndef TUTTI_GPU_TRANSLATE_H
#define TUTTI_GPU_TRANSLATE_H

#include "core/gpu/connection.h"
#include "kernels/hip/program.h"

/* After a failure, which has been reported, the rest does nothing. */
struct tutti_translation {
    struct tutti_bytes_list *program, *notes; /* the second is for whatever a step needs */
    bool captured;
    uint32_t width;
    ncclResult_t result;
};

/* Adds zeros, and gives their offset. The pointer from the macro is good until the next addition. */
uint32_t tutti_translation_add(struct tutti_translation *translation, struct tutti_bytes_list *list, size_t size);
#define TUTTI_RECORD_AT(type, list, offset) ((type *)((list)->data + (offset)))

/* How `bytes` are cut into frames, which depends on nothing that ranks may differ in. */
struct tutti_cut {
    uint32_t channels, frame_bytes;
};
struct tutti_cut tutti_cut_into_frames(size_t bytes, uint32_t channels, uint32_t slot_bytes);

/* The address by which kernels know a buffer. */
tutti_gpu_address tutti_translate_pointer(struct tutti_translation *translation, const struct tutti_gpu *gpu,
                                          const void *pointer, struct tutti_pointer found);
/* Gives its offset. The caller completes it. */
uint32_t tutti_translation_add_work(struct tutti_translation *translation, const struct tutti_gpu *gpu);

void tutti_translate_collectives(struct tutti_translation *translation, struct tutti_gpu *gpu,
                                 struct tutti_gpu_layout *layout);
/* It takes more blocks than `wanted` only if the strands need them. */
void tutti_translate_messages(struct tutti_translation *translation, struct tutti_gpu *gpu, uint32_t wanted,
                              struct tutti_gpu_layout *layout);
/* The whole program, for the ranks on `next_in_joint`. Gives the number of blocks. */
uint32_t tutti_translate(struct tutti_translation *translation, struct tutti_gpu *joint);

/* The plan of a collective. Null if memory ran out, which has been reported. */
const struct tutti_plan *tutti_gpu_plan(struct tutti_gpu *gpu, const struct tutti_operation *operation);

#endif
