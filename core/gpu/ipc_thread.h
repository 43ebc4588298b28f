/* The IPC thread thread maps and unmaps peers' registered buffers, and in the end frees the communicator's resources.
 *
 * Unmapping and freeing wait for every kernel on the device, and one of those may be stuck in another communicator. And
 * memory that a peer has mapped is freed only when the peer has unmapped it. So nothing waits long for the IPC thread,
 * which can outlive its communicator. */
#ifndef TUTTI_GPU_IPC_THREAD_H
#define TUTTI_GPU_IPC_THREAD_H

#include "core/gpu/exports.h"

struct tutti_ipc_thread;

/* On success it owns the resources. */
ncclResult_t tutti_ipc_thread_start(struct tutti_oob *oob, struct tutti_resources *resources,
                                    struct tutti_ipc_thread **started);
/* An offer or a recall. */
void tutti_ipc_thread_add(struct tutti_ipc_thread *ipc, int from, const struct tutti_ipc_note *note);
/* It touches the out-of-band network no more. */
void tutti_ipc_thread_silence(struct tutti_ipc_thread *ipc);
void tutti_ipc_thread_dismiss(struct tutti_ipc_thread *ipc);

#endif
