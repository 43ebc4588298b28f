/* The IPC thread maps and unmaps peers' buffers, launches the kernel that lands puts, and frees the communicator's GPU
 * resources.
 *
 * Unmapping and freeing wait for every kernel on the device, and one of those may be stuck in another communicator.
 * Also, memory that a peer has mapped is freed only when the peer has unmapped it. So nothing waits long for the IPC
 * thread, which can outlive its communicator. */
#ifndef TUTTI_GPU_IPC_THREAD_H
#define TUTTI_GPU_IPC_THREAD_H

#include "core/gpu/exports.h"
#include "kernels/hip/mailboxes.h"

struct tutti_ipc_thread;

/* Starts the thread. On success, the thread owns `resources`. */
ncclResult_t tutti_ipc_thread_start(struct tutti_oob *oob, struct tutti_resources *resources,
                                    struct tutti_ipc_thread **started);
/* Queues a peer's request to import or to unmap a buffer. The note's descriptor, if it has one, is in the socket. */
void tutti_ipc_thread_add(struct tutti_ipc_thread *ipc, int from, const struct tutti_ipc_note *note,
                          struct tutti_fd_socket *fd_socket);
/* Has the thread wait for all work on the device, and call `then` unless that is null. The caller's wait ends if the
 * communicator fails, and it must then leave the resources alone. */
ncclResult_t tutti_ipc_thread_await_device(struct tutti_ipc_thread *ipc, struct tutti_health *health,
                                           void (*then)(struct tutti_resources *resources));
/* Queues a launch that lands the inbox's letters, on a stream of the thread's own. Returns false if memory ran out. */
bool tutti_ipc_thread_land(struct tutti_ipc_thread *ipc, hipFunction_t kernel,
                           const struct tutti_gpu_wait_signal *arguments);
/* The first stops the thread's use of the out-of-band network and the socket. The second tells it to free the resources
 * and end, waits briefly for that, and gives up the caller's reference. */
void tutti_ipc_thread_silence(struct tutti_ipc_thread *ipc);
void tutti_ipc_thread_dismiss(struct tutti_ipc_thread *ipc);

#endif
