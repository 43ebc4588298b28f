#include "tools/tutti/bcast_stream.h"

#include "core/util/terms.h"
#include "tools/tutti/output.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

/* Each step can be undone, so a change to any one word changes the result. */
static uint64_t mix(uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9e3779b97f4a7c15;
    return state ^ state >> 32;
}

/* It takes in the position, so that a stale frame is wrong too. Its lanes keep the multipliers busy. */
static uint64_t find_checksum(const char *data, size_t size, uint64_t position) {
    enum { LANES = 8, STRIDE = LANES * sizeof(uint64_t) };
    uint64_t lanes[LANES] = {0}, rest[LANES] = {0}, sum = mix(size, position), word;
    size_t whole = size / STRIDE * STRIDE;
    for (const char *at = data; at < data + whole; at += STRIDE) {
#pragma GCC unroll 8
        for (int lane = 0; lane < LANES; lane++) {
            memcpy(&word, at + lane * sizeof word, sizeof word);
            lanes[lane] = mix(lanes[lane], word);
        }
    }
    memcpy(rest, data + whole, size - whole);
    for (int lane = 0; lane < LANES; lane++)
        sum = mix(mix(sum, lanes[lane]), rest[lane]);
    return sum;
}

static bool has_changed(int fd, const struct entry *entry) {
    struct stat status;
    return fstat(fd, &status) != 0 || version_of(&status) != entry->version;
}

/* Gives how many bytes it read of the next file that has any left; or complains, and gives 0. */
static size_t read_some(struct stream *stream, char *into, size_t room) {
    while (!stream->list->entries[stream->entry].size)
        stream->entry++;
    const struct entry *entry = &stream->list->entries[stream->entry];
    const char *path = stream->list->text + entry->path;
    if (!stream->entry_done)
        stream->fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t got = stream->fd < 0 ? -1 : read(stream->fd, into, tutti_min(room, entry->size - stream->entry_done));
    bool is_last = got > 0 && (stream->entry_done += (size_t)got) == entry->size;
    if (got <= 0 || (is_last && has_changed(stream->fd, entry))) {
        complain("cannot read %s: %s", path, got < 0 ? strerror(errno) : "it changed during the copy");
        return 0;
    }
    if (is_last) {
        close(stream->fd);
        stream->entry++;
        stream->entry_done = 0;
    }
    return (size_t)got;
}

size_t stream_next(struct stream *stream) {
    size_t size = tutti_min(FRAME_DATA_BYTES, stream->list->bytes - stream->done);
    uint64_t checksum;
    if (stream->reads) {
        for (size_t filled = 0, got; filled < size; filled += got)
            if (!(got = read_some(stream, stream->frame + filled, size - filled)))
                return 0;
        checksum = find_checksum(stream->frame, size, stream->done);
        memcpy(stream->frame + size, &checksum, sizeof checksum);
    }
    if (ncclBcast(stream->frame, size + sizeof checksum, ncclUint8, 0, stream->comm, NULL)) {
        library_error();
        return 0;
    }
    memcpy(&checksum, stream->frame + size, sizeof checksum);
    if (!stream->reads && checksum != find_checksum(stream->frame, size, stream->done)) {
        complain("the data from byte %" PRIu64 " on arrived with a wrong checksum", stream->done);
        return 0;
    }
    stream->done += size;
    return size;
}
