/* Returns a freed block's pages to the system. Peers keep their mappings, so this punches a hole in the block's file.
 *
 * A hole also wipes the mapping that a forked child has inherited, so it must wait for the last such child. The block
 * is therefore mapped through an open file description that holds a shared flock. The kernel keeps that lock for as
 * long as any process has the mapping, however the process was made and however it ends. */
#ifndef TUTTI_MEM_RECLAIM_H
#define TUTTI_MEM_RECLAIM_H

#include <stddef.h>

/* Locks and closes the mapped descriptor. Returns a new description of the same file, or -1 with errno set. */
int tutti_reclaim_prepare(int mapped_fd);
/* Takes over that new descriptor once the block is unmapped. If children still map it, a thread waits for them. */
void tutti_reclaim(int fd);
/* Returns the number of descriptors that are waiting for children. */
size_t tutti_reclaim_backlog(void);

#endif
