// The headers of a small kernel's first shot. A group of threads handles all peers' at once, with four threads for
// each.
#pragma once

#include "kernels/hip/connection.hpp"

DEVICE tutti_gpu_address peer_info(const tutti_gpu_small_call &call, uint32_t rank) {
    return ADDRESS_OF(call.state, tutti_gpu_state, peers) +
           (tutti_gpu_address)(rank * (uint32_t)sizeof(tutti_gpu_connection_info));
}

struct HeaderThread {
    // The first half of a header is the signature. A small kernel has no use for the rest.
    static constexpr uint32_t WORDS = TUTTI_GPU_HEADER_WORDS / 2;

    const tutti_gpu_small_call &call;
    const uint32_t word;
    const bool has_peer;
    Connection conn;

    DEVICE HeaderThread(const tutti_gpu_small_call &given, uint32_t lane, bool sends)
        : call(given), word(lane % WORDS),
          has_peer(lane / WORDS < call.nranks && lane / WORDS != call.rank), conn{peer_info(call, lane / WORDS),
                                                                                  block_index(), sends,
                                                                                  TUTTI_GPU_FIRST_SHOT} {
        if (has_peer)
            conn.open();
    }

    DEVICE uint32_t signature_part() const {
        const uint64_t first = call.signature[0], second = call.signature[1];
        return (uint32_t)((word < 2 ? first : second) >> word % 2 * 32);
    }

    DEVICE void send(Waiter &waiter) {
        conn.await(waiter, call.signature, [&] { return conn.has_room(0); });
        if (waiter.gave_up)
            return;
        post(conn.slot(), word, TUTTI_GPU_WORD(signature_part(), TUTTI_GPU_FLAG(conn.frame)));
        post(conn.slot(), word + WORDS, TUTTI_GPU_WORD(0, TUTTI_GPU_FLAG(conn.frame)));
        conn.pad_slot(0, word, WORDS);
    }

    DEVICE void check(Waiter &waiter) {
        conn.await(waiter, call.signature, [&] {
            const uint64_t heard = conn.is_cleared() ? poll(conn.slot(), word) : 0;
            if (heard >> 32 != TUTTI_GPU_FLAG(conn.frame))
                return false;
            if ((uint32_t)heard != signature_part())
                conn.fail_for_mismatch(waiter, call.signature);
            return true;
        });
    }

    // Call it after a barrier, since the peer's other threads read the cursor too.
    DEVICE void advance() {
        if (has_peer && word == 0 && conn.sends)
            conn.end_send();
        else if (has_peer && word == 0)
            conn.advance();
    }
};
