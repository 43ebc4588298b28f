/* The life of a shm connection's sending end, which makes the ring. */
#include "core/mem/allocation.h"
#include "core/transport/shm/fan_out.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <sys/mman.h>

enum {
    LARGEST_STAGE = 512 * 1024,
    SMALLEST_STAGE = 64 * 1024,
    ALL_STAGES = 4 * 1024 * 1024, /* for one connection index, unless each stage is the smallest */
    /* A stage at first uses only a window, which is its share of this. So a rank's memory does not grow with its peers.
     */
    ALL_WINDOWS = 1024 * 1024,
    SMALLEST_WINDOW = 2 * TUTTI_SHORT_BYTES,
    /* With more neighbours than this, a ring has only as many cells as fit its first page. */
    FEW_NEIGHBOURS = 32,
    FEW_CELLS = 16,
    MOST_NEIGHBOURS_FOR_ANNEXES = 8, /* with more, short messages take the stage, which needs less memory */
};

static bool has_unread_annex(const struct tutti_sender *sender) {
    for (uint64_t frame = sender->released_frames; frame < sender->frames; frame++) {
        const struct tutti_cell *cell = tutti_sender_cell(sender, frame);
        if (cell->kind == TUTTI_FRAME_INLINE && cell->inline_size > TUTTI_INLINE_BYTES)
            return true;
    }
    return false;
}

/* Punches holes in the ring's file, around the data that the receiver has yet to read. */
static void trim(struct tutti_transport *transport) {
    struct tutti_sender *sender = tutti_sender_of(transport);
    tutti_sender_read_releases(sender);
    const size_t unread = tutti_min(sender->staged_bytes - sender->released_bytes, sender->stage_size);
    const size_t start = unread ? sender->staged_bytes & (sender->stage_size - 1) : 0,
                 idle = sender->stage_size - unread;
    const size_t before_end = tutti_min(idle, sender->stage_size - start);
    tutti_memory_advise(sender->ring->stage + start, before_end, MADV_REMOVE);
    tutti_memory_advise(sender->ring->stage, idle - before_end, MADV_REMOVE);
    if (!has_unread_annex(sender))
        tutti_memory_advise(sender->ring->stage + sender->stage_size, TUTTI_ALL_ANNEXES, MADV_REMOVE);
}

static void close_sender(struct tutti_transport *transport) {
    struct tutti_sender *sender = tutti_sender_of(transport);
    /* A read-modify-write, so that none of the caller's later writes to the data can be seen before it. */
    if (sender->zero_copy)
        atomic_exchange(&sender->ring->withdrawn, 1);
    tutti_fan_leave(sender);
    if (sender->ring)
        munmap(sender->ring, tutti_ring_bytes(sender->stage_size));
    tutti_shm_blocks_release(&sender->blocks);
    free(sender->choices);
    free(sender);
}

static int share_ring(struct tutti_sender *sender) {
    const struct tutti_shm_ends *ends = &sender->ends;
    int fd;
    size_t size = tutti_ring_bytes(sender->stage_size);
    sender->ring = tutti_memory_create("tutti-ring", size, &fd);
    if (!sender->ring)
        return errno;
    madvise(sender->ring, size, MADV_DONTFORK);
    if (ends->peer_info->numa_node != ends->own_info->numa_node)
        tutti_memory_prefer_node(sender->ring, size, ends->peer_info->numa_node);
    int error = tutti_random(&sender->cookie, sizeof sender->cookie) ? EIO : 0;
    sender->ring->cookie = sender->cookie;
    sender->ring->cookie_address = &sender->cookie;
    sender->ring->cell_count = sender->cell_count;
    sender->ring->fans_out = !error && ends->is_collective && ends->neighbours > 1 && tutti_fan_join(sender);
    struct tutti_fd_name name = {ends->rank, (int16_t)ends->conn_index, .writable = true};
    if (!error)
        error = tutti_fd_socket_post_retrying(ends->peer_info, ends->peer, name, fd);
    tutti_fd_close(fd);
    return error;
}

static size_t find_share(size_t largest, size_t smallest, size_t total, int neighbours) {
    while (largest > smallest && largest * (size_t)neighbours > total)
        largest /= 2;
    return largest;
}

struct tutti_transport *tutti_shm_open_sender(struct tutti_shm_ends ends) {
    struct tutti_sender *sender = malloc(sizeof *sender);
    if (!sender)
        return NULL;
    *sender = (struct tutti_sender){
        .transport = {tutti_sender_advance, tutti_sender_list_wakers, close_sender, .trim = trim},
        .ends = ends,
        .stage_size = find_share(LARGEST_STAGE, SMALLEST_STAGE, ALL_STAGES, ends.neighbours),
        .window = find_share(LARGEST_STAGE, SMALLEST_WINDOW, ALL_WINDOWS, ends.neighbours),
        .cell_count = ends.neighbours > FEW_NEIGHBOURS ? FEW_CELLS : TUTTI_MOST_CELLS,
        .uses_annexes = ends.neighbours <= MOST_NEIGHBOURS_FOR_ANNEXES,
        .forbidden = (unsigned)!ends.may_pull << TUTTI_FRAME_CMA | (unsigned)!ends.may_map << TUTTI_FRAME_MAPPED,
        .fan_next = TUTTI_NOT_IN_FAN,
    };
    int error = share_ring(sender);
    if (!error)
        return &sender->transport;
    close_sender(&sender->transport);
    errno = error;
    return NULL;
}
