#include "core/transport/memory.h"

#include "core/transport/reclaim.h"
#include "core/util/log.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <search.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

/* Blocks may take this share of the process's descriptors. */
enum { DESCRIPTOR_SHARE = 4 };

/* Under TUTTI_LOCK_MEMORY. The count is also read without it, to spare programs that have no block. */
static void *blocks;
static uint64_t last_id;
static atomic_size_t shared_count;

static bool is_within_limit(int resource, size_t amount) {
    struct rlimit limit;
    return getrlimit(resource, &limit) != 0 || amount <= limit.rlim_cur;
}

void *tutti_memory_create(const char *purpose, size_t size, int *fd) {
    void *start = MAP_FAILED;
    tutti_fd_reserve_standard();
    errno = EFBIG; /* growing a file past the limit would raise a signal */
    *fd = is_within_limit(RLIMIT_FSIZE, size) ? tutti_fd_adopt(memfd_create(purpose, MFD_CLOEXEC | MFD_ALLOW_SEALING))
                                              : -1;
    if (*fd >= 0 && ftruncate(*fd, (off_t)size) == 0 && fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0)
        start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0);
    if (start != MAP_FAILED)
        return start;
    tutti_fd_close(*fd);
    *fd = -1;
    return NULL;
}

/* Blocks that overlap are equal. */
static int compare_blocks(const void *first, const void *second) {
    const struct tutti_memory_block *a = first, *b = second;
    return ((uintptr_t)a->start >= (uintptr_t)b->start + b->size) -
           ((uintptr_t)b->start >= (uintptr_t)a->start + a->size);
}

static struct tutti_memory_block *block_at(const void *address) {
    struct tutti_memory_block **node =
        tfind(&(struct tutti_memory_block){.start = (char *)address, .size = 1}, &blocks, compare_blocks);
    return node ? *node : NULL;
}

/* The kernel would grant a file of any size, and end the process once it is used. */
static bool could_fit(size_t size) {
    struct sysinfo system;
    return sysinfo(&system) != 0 || size / system.mem_unit <= system.totalram + system.totalswap;
}

/* Null with errno set on failure. */
static char *map_file(size_t size, int *fd) {
    errno = EMFILE;
    if (!is_within_limit(RLIMIT_NOFILE, (shared_count + tutti_reclaim_backlog() + 1) * DESCRIPTOR_SHARE))
        return NULL;
    char *start = tutti_memory_create("tutti-buffer", size, fd);
    if (!start || (*fd = tutti_reclaim_prepare(*fd)) >= 0)
        return start;
    munmap(start, size);
    return NULL;
}

static bool map_block(struct tutti_memory_block *block) {
    bool fits = could_fit(block->size);
    block->start = fits ? map_file(block->size, &block->fd) : NULL;
    if (block->start)
        return true;
    int error = fits ? errno : ENOMEM;
    block->start = mmap(NULL, block->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block->start == MAP_FAILED)
        return false;
    tutti_warn_once("a new buffer is plain memory, which peers must copy, since no file is to be had for it: %s",
                    tutti_errno_text(error));
    return true;
}

static bool is_shared(const struct tutti_memory_block *block) {
    return block->fd >= 0 && block->fork_depth == tutti_fork_depth;
}

static void release(struct tutti_memory_block *block) {
    munmap(block->start, block->size);
    if (is_shared(block))
        tutti_reclaim(block->fd);
    free(block);
}

ncclResult_t tutti_memory_allocate(size_t size, void **start) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    struct tutti_memory_block *block = size <= PTRDIFF_MAX ? malloc(sizeof *block) : NULL;
    if (block)
        *block = (struct tutti_memory_block){.size = (size + page - 1) / page * page, .fd = -1};
    if (!block || !map_block(block)) {
        free(block);
        return TUTTI_FAIL(ncclSystemError, "out of memory for a buffer of %zu bytes", size);
    }
    tutti_lock(TUTTI_LOCK_MEMORY);
    block->id = ++last_id;
    block->fork_depth = tutti_fork_depth;
    bool listed = tsearch(block, &blocks, compare_blocks) != NULL;
    shared_count += listed && block->fd >= 0;
    tutti_unlock(TUTTI_LOCK_MEMORY);
    if (!listed) {
        release(block);
        return TUTTI_OUT_OF_MEMORY("the list of buffers");
    }
    *start = block->start;
    return ncclSuccess;
}

bool tutti_memory_free(void *start) {
    tutti_lock(TUTTI_LOCK_MEMORY);
    struct tutti_memory_block *block = block_at(start);
    bool known = block && block->start == start;
    if (known) {
        tdelete(block, &blocks, compare_blocks);
        shared_count -= block->fd >= 0;
    }
    tutti_unlock(TUTTI_LOCK_MEMORY);
    if (known)
        release(block);
    return known;
}

bool tutti_memory_find(const void *start, size_t size, struct tutti_memory_block *block) {
    if (!atomic_load_explicit(&shared_count, memory_order_relaxed))
        return false;
    tutti_lock(TUTTI_LOCK_MEMORY);
    const struct tutti_memory_block *found = block_at(start);
    bool holds = found && is_shared(found) && size <= (size_t)(found->start + found->size - (const char *)start);
    if (holds)
        *block = *found;
    tutti_unlock(TUTTI_LOCK_MEMORY);
    return holds;
}
