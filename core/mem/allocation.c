#include "core/mem/allocation.h"

#include "core/mem/reclaim.h"
#include "core/util/log.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

/* Blocks may take this share of the process's descriptors. */
enum { DESCRIPTOR_SHARE = 4 };

struct tutti_registry tutti_memory_blocks;
static atomic_size_t shared_count; /* of the blocks that have a file */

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

void tutti_memory_advise(char *start, size_t size, int advice) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), skipped = -(uintptr_t)start % page;
    if (size >= skipped + page)
        madvise(start + skipped, (size - skipped) / page * page, advice);
}

void tutti_memory_prefer_node(void *start, size_t size, int node) {
    enum { MOST_NODES = 1024 };
    uint64_t nodes[MOST_NODES / 64] = {0};
    if (node < 0 || node >= MOST_NODES)
        return;
    nodes[node / 64] = (uint64_t)1 << node % 64;
    syscall(SYS_mbind, start, size, MPOL_PREFERRED, nodes, MOST_NODES + 1, 0); /* the kernel drops the last bit */
}

/* The kernel would grant a file of any size, and end the process once it is used. */
static bool could_fit(size_t size) {
    struct sysinfo system;
    return sysinfo(&system) != 0 || size / system.mem_unit <= system.totalram + system.totalswap;
}

/* Returns null with errno set on failure. */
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

static char *map_block(size_t size, int *fd) {
    bool fits = could_fit(size);
    char *start = fits ? map_file(size, fd) : NULL;
    if (start)
        return start;
    int error = fits ? errno : ENOMEM;
    start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    tutti_warn_once("a new buffer is plain memory, which peers must copy, since no file is to be had for it: %s",
                    tutti_errno_text(error));
    return start;
}

static bool is_shared(const struct tutti_memory_block *block) {
    return block->fd >= 0 && block->fork_depth == tutti_fork_depth;
}

static void release(struct tutti_memory_block *block) {
    munmap(block->region.start, block->region.size);
    if (is_shared(block))
        tutti_reclaim(block->fd);
    free(block);
}

ncclResult_t tutti_memory_allocate(size_t size, void **start) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), rounded = (size + page - 1) / page * page;
    int fd = -1;
    struct tutti_memory_block *block = size <= PTRDIFF_MAX ? malloc(sizeof *block) : NULL;
    char *mapped = block ? map_block(rounded, &fd) : NULL;
    if (!mapped) {
        free(block);
        return TUTTI_FAIL(ncclSystemError, "out of memory for a buffer of %zu bytes", size);
    }
    tutti_lock(TUTTI_LOCK_MEMORY);
    *block = (struct tutti_memory_block){.fd = fd, .fork_depth = tutti_fork_depth};
    bool listed = tutti_registry_add(&tutti_memory_blocks, &block->region, mapped, rounded);
    shared_count += listed && fd >= 0;
    tutti_unlock(TUTTI_LOCK_MEMORY);
    if (!listed) {
        release(block);
        return TUTTI_OUT_OF_MEMORY("the list of buffers");
    }
    *start = mapped;
    return ncclSuccess;
}

bool tutti_memory_free(void *start) {
    tutti_lock(TUTTI_LOCK_MEMORY);
    struct tutti_memory_block *block = (struct tutti_memory_block *)tutti_registry_find(&tutti_memory_blocks, start, 1);
    bool known = block && block->region.start == start;
    if (known) {
        if (block->fork_depth != tutti_fork_depth) /* the parent's threads may have been changing the handles */
            TAILQ_INIT(&block->region.handles);
        tutti_registry_remove(&tutti_memory_blocks, &block->region);
        shared_count -= block->fd >= 0;
    }
    tutti_unlock(TUTTI_LOCK_MEMORY);
    if (known)
        release(block);
    return known;
}

struct tutti_memory_block *tutti_memory_find(const void *start, size_t size) {
    struct tutti_memory_block *block =
        (struct tutti_memory_block *)tutti_registry_find(&tutti_memory_blocks, start, size);
    return block && is_shared(block) ? block : NULL;
}
