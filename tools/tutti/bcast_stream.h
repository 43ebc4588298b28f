/* The stream broadcasts the files' contents, one after the other, in frames that each end in a checksum. The root reads
 * the next frame while the other ranks pass the last one on and write it. */
#ifndef TUTTI_COMMAND_BCAST_STREAM_H
#define TUTTI_COMMAND_BCAST_STREAM_H

#include "tools/tutti/bcast_list.h"

#include <tutti.h>

/* The caller sets the first four fields, and zeroes the rest. */
struct stream {
    ncclComm_t comm; /* whose rank 0 reads */
    bool reads;
    const struct list *list;
    char *frame; /* of FRAME_BYTES */

    uint64_t done;
    uint64_t entry, entry_done; /* being read */
    int fd;                     /* its file, once some of it is done */
};

enum { FRAME_DATA_BYTES = 1 << 20, FRAME_BYTES = FRAME_DATA_BYTES + sizeof(uint64_t) };

/* Fills the frame, and returns its bytes of data. After a failure it prints a message, and returns 0. */
size_t stream_next(struct stream *stream);

#endif
