#include "core/gpu/gpu.h"

#include "core/util/system.h"

enum { SMALLEST_BUFFER = 256 * 1024, INDEX_BITS = 10 };

struct tutti_cached_program {
    uint64_t key;
    uint32_t offset, size;
};

/* This runs in every launch, so it takes a vector at a time. A program is a whole number of them. */
static size_t hash(const struct tutti_gpu_bytes *program) {
    uint64_t sum = 0, words[2];
    for (size_t offset = 0; offset < program->size; offset += sizeof words) {
        memcpy(words, program->data + offset, sizeof words);
        sum = ((sum ^ sum >> 32) + words[0] * TUTTI_HASH_MIXER + words[1]) * TUTTI_HASH_MIXER;
    }
    return sum >> (64 - INDEX_BITS);
}

/* Keys start at random, so that no junk in device memory passes for one. They then only grow. */
static ncclResult_t start(struct tutti_program_cache *cache) {
    if (tutti_random(&cache->next_key, sizeof cache->next_key))
        return TUTTI_FAIL(ncclSystemError, "the system gives no random numbers");
    cache->next_key = cache->next_key / 2 + 1;
    cache->index = calloc(1 << INDEX_BITS, sizeof *cache->index);
    return cache->index ? ncclSuccess : TUTTI_OUT_OF_MEMORY("a GPU's programs");
}

/* Returns the buffer that holds the entry's program, if that is the one to be launched. Only the newest two count, or
 * programs that keep returning would keep every buffer from being reused. */
static struct tutti_program_buffer *look_up(struct tutti_program_cache *cache, const struct tutti_cached_program *entry,
                                            const struct tutti_gpu_bytes *program) {
    struct tutti_program_buffer *buffer = TAILQ_LAST(&cache->buffers, tutti_program_buffers);
    if (buffer && entry->key < buffer->first_key)
        buffer = TAILQ_PREV(buffer, tutti_program_buffers, node);
    return buffer && entry->key >= buffer->first_key && entry->size == program->size &&
                   memcmp((char *)buffer->pinned->pointer + entry->offset, program->data, program->size) == 0
               ? buffer
               : NULL;
}

static bool has_room(const struct tutti_program_buffer *buffer, size_t size) {
    return buffer && buffer->pinned && size <= buffer->pinned->size - buffer->used;
}

/* Any memory that the buffer had stays in the resources. */
static ncclResult_t renew(struct tutti_gpu *gpu, struct tutti_program_buffer *buffer, size_t size) {
    *buffer = (struct tutti_program_buffer){0};
    size = tutti_max(2 * size, SMALLEST_BUFFER);
    ncclResult_t result = tutti_resources_allocate(gpu->resources, TUTTI_PRIVATE_RESOURCE, size, &buffer->copies);
    return result ? result : tutti_resources_allocate(gpu->resources, TUTTI_PINNED_RESOURCE, size, &buffer->pinned);
}

/* Makes the newest buffer an empty one: the oldest if it is free, or else a new one. */
static ncclResult_t add_buffer(struct tutti_gpu *gpu, size_t size) {
    struct tutti_program_buffers *all = &gpu->programs.buffers;
    struct tutti_program_buffer *buffer = TAILQ_FIRST(all);
    if (buffer && TAILQ_NEXT(buffer, node) && tutti_gpu_load(&gpu->kernel.status->finished) > buffer->last_ticket)
        TAILQ_REMOVE(all, buffer, node);
    else if (!(buffer = calloc(1, sizeof *buffer)))
        return TUTTI_OUT_OF_MEMORY("a GPU's programs");
    buffer->used = 0;
    ncclResult_t result = has_room(buffer, size) ? ncclSuccess : renew(gpu, buffer, size);
    if (result) {
        free(buffer);
        return result;
    }
    buffer->first_key = gpu->programs.next_key;
    TAILQ_INSERT_TAIL(all, buffer, node);
    return ncclSuccess;
}

/* The blocks' keys come before the program. */
static ncclResult_t add(struct tutti_gpu *gpu, uint32_t blocks, bool captured, struct tutti_program_buffer **found,
                        struct tutti_cached_program *entry) {
    struct tutti_program_cache *cache = &gpu->programs;
    const struct tutti_gpu_bytes *program = &gpu->program.bytes;
    const size_t key_bytes = (blocks + blocks % 2) * sizeof entry->key, size = key_bytes + program->size;
    ncclResult_t result = ncclSuccess;
    if (captured && !has_room(&cache->captured, size))
        result = renew(gpu, &cache->captured, size);
    else if (!captured && !has_room(TAILQ_LAST(&cache->buffers, tutti_program_buffers), size))
        result = add_buffer(gpu, size);
    if (result)
        return result;
    struct tutti_program_buffer *buffer = *found =
        captured ? &cache->captured : TAILQ_LAST(&cache->buffers, tutti_program_buffers);
    *entry =
        (struct tutti_cached_program){cache->next_key++, (uint32_t)(buffer->used + key_bytes), (uint32_t)program->size};
    memcpy((char *)buffer->pinned->pointer + entry->offset, program->data, program->size);
    buffer->used += size;
    return ncclSuccess;
}

ncclResult_t tutti_program_cache_place(struct tutti_gpu *gpu, uint32_t blocks, bool captured,
                                       struct tutti_gpu_arguments *arguments) {
    struct tutti_program_cache *cache = &gpu->programs;
    ncclResult_t result = cache->index ? ncclSuccess : start(cache);
    if (result)
        return result;
    struct tutti_cached_program unlisted, *entry = captured ? &unlisted : &cache->index[hash(&gpu->program.bytes)];
    struct tutti_program_buffer *buffer = captured ? NULL : look_up(cache, entry, &gpu->program.bytes);
    const bool is_kept = captured || buffer;
    if (!buffer && (result = add(gpu, blocks, captured, &buffer, entry)))
        return result;
    buffer->last_ticket = gpu->order.tickets + 1;
    arguments->program = buffer->pinned->address + entry->offset;
    arguments->copy = is_kept ? buffer->copies->address + entry->offset : 0;
    arguments->key = entry->key;
    arguments->program_bytes = entry->size;
    return ncclSuccess;
}

void tutti_program_cache_free(struct tutti_program_cache *cache) {
    TUTTI_FREE_ALL(&cache->buffers, node);
    free(cache->index);
}
