// The kernels of one-sided calls. See mailboxes.h.
#pragma once

#include "kernels/hip/collectives.hpp"
#include "kernels/hip/mailboxes.h"

// This thread is number `first` of `threads` that share the work. A load past the end repeats the last element.
template <class T>
DEVICE void copy_as(tutti_gpu_address to, tutti_gpu_address from, uint64_t count, uint64_t first, uint32_t threads) {
    constexpr uint32_t UNROLL = sizeof(T) > 1 ? COPY_UNROLL : 1;
    ROLLED
    for (; first < count; first += (uint64_t)UNROLL * threads) {
        T elements[UNROLL];
        UNROLLED
        for (uint64_t i = 0; i < UNROLL; i++)
            elements[i] = load<T>(from + least(first + i * threads, count - 1) * sizeof(T));
        UNROLLED
        for (uint64_t i = 0; i < UNROLL; i++)
            if (first + i * threads < count)
                store(to + (first + i * threads) * sizeof(T), elements[i]);
    }
}

DEVICE void copy_together(tutti_gpu_address to, tutti_gpu_address from, uint64_t bytes, uint32_t first,
                          uint32_t threads) {
    uint64_t done = (to | from) % sizeof(Vector) ? 0 : bytes / sizeof(Vector) * sizeof(Vector);
    copy_as<Vector>(to, from, done / sizeof(Vector), first, threads);
    const uint64_t words = (to | from) % 4 ? 0 : (bytes - done) / 4;
    copy_as<uint32_t>(to + done, from + done, words, first, threads);
    done += 4 * words;
    copy_as<uint8_t>(to + done, from + done, bytes - done, first, threads);
    barrier();
}

// Returns the first thread's value in all threads.
DEVICE uint64_t share(uint64_t &shared, uint64_t value) {
    if (thread_index() == 0)
        shared = value;
    barrier();
    value = uniform_address(shared);
    shared_barrier();
    return value;
}

// Whoever sees the mailbox's new count must see what the block has copied.
DEVICE void count_letter(tutti_gpu_address counter, uint64_t count) {
    release();
    post(counter, 0, count);
}

DEVICE tutti_gpu_address letter_at(tutti_gpu_address mailbox, uint64_t number) {
    return mailbox + number % TUTTI_GPU_LETTERS * sizeof(tutti_gpu_letter);
}

struct Put : Waiter {
    const tutti_gpu_put &call;
    uint64_t &shared;

    // The target closes a window's gate, and then waits until no block is writing.
    DEVICE bool passes_gate() {
        const tutti_gpu_address marks = ADDRESS_OF(call.record, tutti_rma_peer, writing);
        if (take_lease(marks, call.gate) == call.header.window)
            return true;
        post(marks, block_index(), 0);
        fail(ADDRESS_OF(call.mailboxes, tutti_gpu_mailboxes, watch), TUTTI_GPU_WITHDRAWN,
             {call.header.window, call.target});
        return false;
    }

    DEVICE bool signals_directly() const {
        if (!call.signal || (call.header.size && !call.to) ||
            poll(call.own_record, WORD_OF(tutti_rma_peer, sent)) != poll(call.record, WORD_OF(tutti_rma_peer, applied)))
            return false;
        post(call.signal, WORD_OF(tutti_signal, direct), poll(call.signal, WORD_OF(tutti_signal, direct)) + 1);
        return true;
    }

    DEVICE bool await_emptied(tutti_gpu_address outbox, uint64_t count) {
        for (uint32_t polls = 0; poll(outbox, WORD_OF(tutti_gpu_mailbox, emptied)) < count && persists(polls);) {
        }
        return !gave_up;
    }

    // It ends when the host has sent everything, since the process may exit once the stream goes on.
    DEVICE void relay() {
        const tutti_gpu_address outbox = ADDRESS_OF(call.mailboxes, tutti_gpu_mailboxes, outbox);
        const uint64_t size = call.to ? 0 : call.header.size;
        uint64_t filled = share(shared, poll(outbox, WORD_OF(tutti_gpu_mailbox, filled))), done = 0;
        do {
            const uint64_t bytes = least<uint64_t>(size - done, TUTTI_GPU_LETTER_BYTES);
            const tutti_gpu_address letter = letter_at(outbox, filled++);
            if (!share(shared, thread_index() == 0 &&
                                   await_emptied(outbox, filled - least<uint64_t>(filled, TUTTI_GPU_LETTERS))))
                return;
            copy_together(letter, call.from + done, bytes, thread_index(), call.threads);
            if (thread_index() == 0) {
                store(ADDRESS_OF(letter, tutti_gpu_letter, header.window), size ? call.header.window : 0);
                store(ADDRESS_OF(letter, tutti_gpu_letter, header.offset), call.header.offset + done);
                store(ADDRESS_OF(letter, tutti_gpu_letter, header.size), bytes);
                store(ADDRESS_OF(letter, tutti_gpu_letter, header.signal),
                      done + bytes == size ? call.header.signal : TUTTI_NO_SIGNAL);
                store<uint64_t>(ADDRESS_OF(letter, tutti_gpu_letter, to), call.target);
                count_letter(ADDRESS_OF(outbox, tutti_gpu_mailbox, filled), filled);
            }
            done += bytes;
        } while (done < size);
        if (thread_index() == 0)
            await_emptied(outbox, filled);
    }

    // The block that finishes last sends the signal. One that fails never finishes.
    DEVICE void run() {
        if (thread_index() == 0)
            gave_up = poll(call.state, WORD_OF(tutti_gpu_state, broken)) || (call.to && !passes_gate());
        if (share(shared, !gave_up && call.to))
            copy_together(call.to, call.from, call.header.size, block_index() * call.threads + thread_index(),
                          call.blocks * call.threads);
        const bool is_last = thread_index() == 0 && !gave_up &&
                             arrives_last(ADDRESS_OF(call.state, tutti_gpu_state, finished_blocks), call.blocks);
        if (thread_index() == 0 && call.to)
            post(ADDRESS_OF(call.record, tutti_rma_peer, writing), block_index(), 0);
        if (share(shared, is_last && !signals_directly()))
            relay();
        if (gave_up)
            hold_stream(call.state);
        else if (is_last && call.ticket)
            post(call.mailboxes, WORD_OF(tutti_gpu_mailboxes, last_call), call.ticket);
    }
};

// A kernel that only lands letters may be queued behind this one, which therefore lands them too.
struct WaitSignal : Waiter {
    const tutti_gpu_wait_signal &call;
    uint64_t &shared;
    uint32_t satisfied = 0, announced = 0;

    DEVICE tutti_gpu_address inbox() const {
        return ADDRESS_OF(call.mailboxes, tutti_gpu_mailboxes, inbox);
    }

    DEVICE tutti_gpu_address signal_of(uint32_t wait) const {
        return call.signals + (uint64_t)call.waits[wait].signal * sizeof(tutti_signal);
    }

    DEVICE bool has_all_signals() {
        ROLLED
        for (; satisfied < call.count; satisfied++) {
            const tutti_gpu_address signal = signal_of(satisfied);
            if (poll(signal, WORD_OF(tutti_signal, relayed)) + poll(signal, WORD_OF(tutti_signal, direct)) <
                poll(signal, WORD_OF(tutti_signal, awaited_by_host)) +
                    poll(signal, WORD_OF(tutti_signal, awaited_by_gpu)))
                break;
        }
        const uint32_t awaited = satisfied < call.count ? call.waits[satisfied].signal + 1 : 0;
        if (awaited != announced)
            post(call.mailboxes, WORD_OF(tutti_gpu_mailboxes, awaited), announced = awaited);
        return !awaited;
    }

    DEVICE void leave_inbox() const {
        post(call.mailboxes, WORD_OF(tutti_gpu_mailboxes, is_landing), 0);
        unlock(call.lock);
    }

    // Returns one more than the number of a letter, and then holds the inbox; or 0. The lease's fence also makes the
    // letter and the last holder's count visible.
    DEVICE uint64_t take_letter() const {
        const uint64_t filled = poll(inbox(), WORD_OF(tutti_gpu_mailbox, filled)), junk = poll(call.lock);
        if (filled <= poll(inbox(), WORD_OF(tutti_gpu_mailbox, emptied)) || junk == call.key ||
            compare_and_swap(call.lock, junk, call.key) != junk)
            return 0;
        const bool is_closed = take_lease(ADDRESS_OF(call.mailboxes, tutti_gpu_mailboxes, is_landing),
                                          ADDRESS_OF(call.mailboxes, tutti_gpu_mailboxes, is_closed));
        const uint64_t emptied = poll(inbox(), WORD_OF(tutti_gpu_mailbox, emptied));
        if (!is_closed && emptied < filled)
            return emptied + 1;
        leave_inbox();
        return 0;
    }

    // Returns as take_letter does, and 0 only when the kernel is to end.
    DEVICE uint64_t await_letter() {
        for (uint32_t polls = 0; !call.count || !has_all_signals();) {
            const uint64_t taken = take_letter();
            if (taken || !call.count || !persists(polls))
                return taken;
        }
        return 0;
    }

    DEVICE void run() {
        if (thread_index() == 0) {
            gave_up = call.count && poll(call.state, WORD_OF(tutti_gpu_state, broken));
            ROLLED
            for (uint32_t i = 0; i < call.count; i++)
                post(signal_of(i), WORD_OF(tutti_signal, awaited_by_gpu),
                     poll(signal_of(i), WORD_OF(tutti_signal, awaited_by_gpu)) + call.waits[i].count);
        }
        while (const uint64_t taken = share(shared, thread_index() == 0 && !gave_up ? await_letter() : 0)) {
            const tutti_gpu_address letter = letter_at(inbox(), taken - 1);
            copy_together(load<uint64_t>(ADDRESS_OF(letter, tutti_gpu_letter, to)), letter,
                          load<uint64_t>(ADDRESS_OF(letter, tutti_gpu_letter, header.size)), thread_index(),
                          call.threads);
            if (thread_index() == 0) {
                count_letter(ADDRESS_OF(inbox(), tutti_gpu_mailbox, emptied), taken);
                leave_inbox();
            }
        }
        if (gave_up)
            hold_stream(call.state);
        else if (thread_index() == 0 && call.ticket)
            post(call.mailboxes,
                 call.count ? WORD_OF(tutti_gpu_mailboxes, last_call) : WORD_OF(tutti_gpu_mailboxes, last_landing),
                 call.ticket);
    }
};
