/* Giving a freed block's pages back to the system, which takes a hole in its file, since peers keep their mappings.
 *
 * A hole also wipes the mapping that a forked child has inherited, so it must wait for the last such child. The block
 * is therefore mapped through an open file description that holds a shared flock. The kernel keeps that lock for as
 * long as any process has the mapping, however the process was made and however it ends. */
#ifndef TUTTI_MEM_RECLAIM_H
#define TUTTI_MEM_RECLAIM_H

#include <stddef.h>

/* Locks the description that was mapped, closes it, and gives another of the same file; or -1 with errno set. */
int tutti_reclaim_prepare(int mapped_fd);
/* Takes over that descriptor, once the block is unmapped here. While children map the block, a thread waits for them.
 */
void tutti_reclaim(int fd);
/* How many descriptors are kept for that. */
size_t tutti_reclaim_backlog(void);

#endif
