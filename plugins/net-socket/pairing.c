#include "plugins/net-socket/pairing.h"

#include "plugins/common/descriptor.h"
#include "plugins/common/tcp.h"

#include <stdlib.h>

struct tutti_socket {
    int fd;
    atomic_int users;
    bool closes_gently;
};

bool tutti_end_open(struct tutti_end *end, struct tutti_directory *directory, struct tutti_parties parties, int fd,
                    bool sends) {
    struct tutti_socket *socket = malloc(sizeof *socket);
    if (!socket)
        return false;
    *socket = (struct tutti_socket){.fd = fd, .users = 1};
    if (!sends)
        tutti_tcp_reset_on_close(fd);
    *end = (struct tutti_end){.fd = fd, .sends = sends, .directory = directory, .parties = parties, .socket = socket};
    pthread_mutex_lock(&directory->lock);
    end->guest = sends ? ++directory->last_number : 0;
    end->next = directory->ends;
    directory->ends = end;
    pthread_mutex_unlock(&directory->lock);
    return true;
}

static void release(struct tutti_socket *socket) {
    if (!socket || --socket->users)
        return;
    if (socket->closes_gently) {
        tutti_tcp_discard_input(socket->fd);
        if (tutti_tcp_is_spent(socket->fd))
            tutti_tcp_reset_on_close(socket->fd);
    }
    tutti_fd_close(socket->fd);
    free(socket);
}

void tutti_end_close(struct tutti_end *end) {
    pthread_mutex_lock(&end->directory->lock);
    struct tutti_end **link = &end->directory->ends;
    while (*link != end)
        link = &(*link)->next;
    *link = end->next;
    pthread_mutex_unlock(&end->directory->lock);
    release(end->socket);
    release(end->offered);
}

void tutti_end_close_gently(struct tutti_end *end) {
    tutti_tcp_deliver_on_close(end->socket->fd);
    end->socket->closes_gently = true;
}

/* Offers the carrier's socket to an end beside it that runs the other way to that peer. Number 0 is any. Gives the
 * guest's number, or 0 if there is none. */
static uint64_t take_guest(struct tutti_end *carrier, uint64_t peer, uint64_t number) {
    pthread_mutex_lock(&carrier->directory->lock);
    struct tutti_end *guest = carrier->directory->ends;
    while (guest && (guest->sends == carrier->sends || guest->offered || guest->parties.own != carrier->parties.own ||
                     guest->parties.peer != peer || !guest->guest || (number && guest->guest != number)))
        guest = guest->next;
    number = guest ? guest->guest : 0;
    if (guest) {
        tutti_end_close_gently(carrier);
        carrier->is_paired = true;
        carrier->socket->users++;
        guest->offered = carrier->socket;
    }
    pthread_mutex_unlock(&carrier->directory->lock);
    return number;
}

static struct tutti_pairing_notice next_as_carrier(struct tutti_end *carrier) {
    unsigned greetings = carrier->directory->greetings;
    uint64_t guest = greetings == carrier->seen_greetings ? 0 : take_guest(carrier, carrier->parties.peer, 0);
    carrier->seen_greetings = greetings;
    return (struct tutti_pairing_notice){guest ? TUTTI_PAIRING_OFFER : TUTTI_PAIRING_NONE, carrier->parties.own, guest};
}

/* It stops watching its socket on moving, so the peer's kernel must have room for all that is in there. */
static struct tutti_pairing_notice next_as_guest(struct tutti_end *guest) {
    struct tutti_pairing_notice notice = {TUTTI_PAIRING_NONE, guest->parties.own, guest->guest};
    if (!guest->has_greeted)
        notice.step = TUTTI_PAIRING_GREETING;
    else if (guest->offered && tutti_tcp_room(guest->fd) > (int64_t)(2 * sizeof notice))
        notice.step = TUTTI_PAIRING_MOVE;
    guest->has_greeted = true;
    return notice;
}

struct tutti_pairing_notice tutti_end_next_notice(struct tutti_end *end) {
    const struct tutti_parties *parties = &end->parties;
    if (end->is_paired || !parties->own || !parties->peer || parties->own == parties->peer)
        return (struct tutti_pairing_notice){.step = TUTTI_PAIRING_NONE};
    return parties->own > parties->peer ? next_as_carrier(end) : next_as_guest(end);
}

static bool note_greeting(struct tutti_end *guest, const struct tutti_pairing_notice *greeting) {
    if (guest->parties.peer || guest->is_paired)
        return false;
    pthread_mutex_lock(&guest->directory->lock);
    guest->parties.peer = greeting->party;
    guest->guest = greeting->guest;
    guest->directory->greetings++;
    pthread_mutex_unlock(&guest->directory->lock);
    return true;
}

/* There is no guest if its sender has closed. */
static bool pass_on_offer(struct tutti_end *carrier, const struct tutti_pairing_notice *offer) {
    if (carrier->parties.peer || carrier->is_paired || !offer->guest || offer->party <= carrier->parties.own)
        return false;
    take_guest(carrier, offer->party, offer->guest);
    return true;
}

/* A sender keeps its old socket, or the kernel would soon give up on what that has yet to deliver. */
static bool move(struct tutti_end *guest) {
    if (!guest->offered || guest->is_paired)
        return false;
    if (!guest->sends) {
        release(guest->socket);
        guest->socket = NULL;
    }
    guest->fd = guest->offered->fd;
    guest->is_paired = true;
    return true;
}

bool tutti_end_heed(struct tutti_end *end, const struct tutti_pairing_notice *notice) {
    switch (notice->step) {
    case TUTTI_PAIRING_GREETING:
        return end->sends || note_greeting(end, notice);
    case TUTTI_PAIRING_OFFER:
        return end->sends || pass_on_offer(end, notice);
    case TUTTI_PAIRING_MOVE:
        return move(end);
    default:
        return false;
    }
}
