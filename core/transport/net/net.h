/* The net transport carries a connection's transfers over a network plugin, on two streams (stream.h).
 *
 * The *eager* stream has receives posted at all times. It carries records, each of which is a header with the data of a
 * small transfer. Such a send is buffered: it ends once it is posted.
 *
 * The *bulk* stream opens with the first large transfer, and carries bare pieces. A call's header goes ahead of them on
 * the eager stream, and no piece is used before it has been checked. Both ends know the pieces' sizes, so the receiver
 * posts them as soon as it knows of the transfer. Pieces go through slots of a pool, since the ABI cannot cancel a
 * request. They use the program's own host memory if that is registered, or need not be, and if the plugin promises
 * that closing ends its requests.
 *
 * Unless a function says otherwise, only the thread that runs a back end's transfers calls it. */
#ifndef TUTTI_TRANSPORT_NET_NET_H
#define TUTTI_TRANSPORT_NET_NET_H

#include "core/transport/peers.h"

enum { TUTTI_EAGER_SLOTS = 8 };

struct tutti_net_memory;

/* Returns null if memory ran out. The topology must be built before the first connection. */
struct tutti_engine *tutti_engine_create(struct tutti_peers *peers, const struct tutti_topology *topology,
                                         bool is_for_gpu);
/* Closes all connections, so that nothing touches the program's buffers any more. It may be called again. */
void tutti_engine_close(struct tutti_engine *engine);
/* Call it once the control thread and the connector have stopped. */
void tutti_engine_free(struct tutti_engine *engine);
/* Any thread may call these two. The first unmaps the pools that no message is in. The second ends all registrations of
 * memory that was to outlive the connections, and that no message is in. */
void tutti_engine_trim(struct tutti_engine *engine);
void tutti_engine_deregister(struct tutti_engine *engine, struct tutti_net_memory *memory);

/* Entering takes the engine's lock, and heeds the notes that have come. */
void tutti_engine_enter(struct tutti_engine *engine);
void tutti_engine_leave(struct tutti_engine *engine);
/* These work on the busy streams, and return whether anything moved. The second is for a thread that has entered. */
bool tutti_engine_sweep(struct tutti_engine *engine);
bool tutti_engine_sweep_entered(struct tutti_engine *engine);

static inline bool tutti_engine_has_work(const struct tutti_engine *engine) {
    return atomic_load_explicit((const atomic_bool *)engine, memory_order_relaxed);
}

/* Adds what will wake the thread when a busy stream can go on. */
void tutti_engine_list_wakers(struct tutti_engine *engine, struct tutti_wakers *wakers);
/* Call it after every sleep for which a transfer has listed its wakers. */
void tutti_engine_end_sleep(struct tutti_engine *engine);
/* Any thread may wait with this until all buffered sends have arrived. Returns false if one is lost, or at the
 * deadline. */
bool tutti_engine_drain(struct tutti_engine *engine, int64_t deadline);
/* Returns a connection with that index whose sends a call must still wait for (see `settles`), or null. */
struct tutti_connection *tutti_engine_find_unsettled(struct tutti_engine *engine, uint32_t conn_index);
/* Returns, each in turn, the receiving connections whose senders are stuck with more pieces than have been announced.
 */
struct tutti_connection *tutti_engine_next_stuck(struct tutti_engine *engine);
/* The proxy sleeps with the first until a note comes, or any thread calls the second. */
void tutti_engine_sleep(struct tutti_engine *engine, int64_t duration);
void tutti_engine_wake(struct tutti_engine *engine);

/* Makes conn->transport. */
enum tutti_progress tutti_net_open(struct tutti_connection *conn);
/* The link check says with this that a receive on the connection gets nothing, although its data has been sent. */
void tutti_net_report_stall(struct tutti_connection *conn);

/* The rest is for open connections over the network. */

/* Announces a receive, after all earlier ones on its connection. It has not been advanced, and may be a copy of the one
 * that will be. Returns false if that must be tried again later, as one that `can_wait` must while memory is short. */
bool tutti_net_expect(struct tutti_transfer *transfer, bool can_wait);
/* Puts a later transfer into the message of a send that has finished with `more` set. Returns whether it fitted. */
bool tutti_net_add_coalesced(struct tutti_connection *conn, const struct tutti_envelope *envelope, const void *data,
                             size_t size);
void tutti_net_flush(struct tutti_connection *conn);
/* The fast path moves a short message as one record, between transfers (short.c). If that cannot be done soon, the
 * second and the third change nothing and return false or null. An ordinary transfer then does it, or reports the
 * error. The send is detached. The data that has come stays valid until it is released. The caller of the last three
 * has entered the engine, and does not leave it before that. */
bool tutti_net_is_short(const struct tutti_connection *conn, size_t size);
bool tutti_net_send_short(struct tutti_connection *conn, const struct tutti_envelope *envelope, const void *data,
                          size_t size);
const char *tutti_net_await_short(struct tutti_connection *conn, const struct tutti_signature *signature, size_t size,
                                  int polls);
void tutti_net_release_short(struct tutti_connection *conn);
/* Returns ncclInProgress until the stream is open, and then whether its devices take the memory, which may be null. The
 * cause of a refusal is the plugin's last warning. A stream whose peer has left may never open. Any thread may call it.
 */
ncclResult_t tutti_net_register(struct tutti_connection *conn, bool is_bulk, struct tutti_net_memory *memory);

#endif
