#include "core/util/sleep.h"

#include "core/util/system.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Linux has had futex_waitv since 5.16, with the same number on all architectures. Older headers lack it. */
enum { FUTEX_WAITV_CALL = 449, FUTEX_OF_32_BITS = 2 };
struct waited_futex {
    uint64_t value, address;
    uint32_t flags, reserved;
};

static atomic_bool lacks_waitv;

static void raise_word(struct tutti_wakers *wakers, _Atomic uint32_t *word) {
    if (*word)
        return;
    *word = 1;
    wakers->must_poll = true;
}

void tutti_wakers_add_word(struct tutti_wakers *wakers, _Atomic uint32_t *word) {
    if (wakers->word_count >= (lacks_waitv ? 1 : TUTTI_MOST_WORDS))
        wakers->is_incomplete = true;
    else
        raise_word(wakers, wakers->words[wakers->word_count++] = word);
}

void tutti_wakers_add_socket(struct tutti_wakers *wakers, struct pollfd socket) {
    if (wakers->socket_count == TUTTI_MOST_SOCKETS)
        wakers->is_incomplete = true;
    else
        wakers->sockets[wakers->socket_count++] = socket;
}

/* No system call waits for both words and sockets. */
void tutti_wakers_finish(struct tutti_wakers *wakers) {
    struct tutti_alarm *alarm = wakers->alarm;
    int doorbell = -1;
    wakers->is_incomplete |= wakers->word_count && wakers->socket_count;
    if (wakers->word_count)
        wakers->socket_count = 0;
    if (!alarm)
        return;
    if (wakers->socket_count && alarm->doorbell < 0 && !tutti_doorbell_open(&doorbell))
        alarm->doorbell = doorbell;
    if (wakers->socket_count)
        wakers->sockets[wakers->socket_count++] = (struct pollfd){alarm->doorbell, POLLIN, 0};
    else
        wakers->words[wakers->word_count++] = &alarm->word;
    wakers->is_incomplete |= wakers->socket_count ? alarm->doorbell < 0 : wakers->word_count > 1 && lacks_waitv;
    raise_word(wakers, &alarm->word);
}

static struct timespec as_timespec(int64_t time) {
    return (struct timespec){time / TUTTI_SECOND, time % TUTTI_SECOND};
}

static void await_words(const struct tutti_wakers *wakers, int64_t longest) {
    struct waited_futex futexes[TUTTI_MOST_WORDS + 1];
    const struct timespec deadline = as_timespec(tutti_real_time() + longest);
    for (int i = 0; i < wakers->word_count; i++)
        futexes[i] = (struct waited_futex){1, (uintptr_t)wakers->words[i], .flags = FUTEX_OF_32_BITS};
    if (syscall(FUTEX_WAITV_CALL, futexes, wakers->word_count, 0, &deadline, CLOCK_MONOTONIC) < 0 && errno != EAGAIN &&
        errno != ETIMEDOUT && errno != EINTR)
        lacks_waitv = true;
}

void tutti_sleep_until_woken(struct tutti_wakers *wakers, int64_t longest) {
    const struct timespec limit = as_timespec(longest);
    if (wakers->word_count > 1 && !lacks_waitv)
        await_words(wakers, longest);
    else if (wakers->word_count)
        syscall(SYS_futex, wakers->words[0], FUTEX_WAIT, 1, &limit);
    else if (ppoll(wakers->sockets, (nfds_t)wakers->socket_count, &limit, NULL) > 0 && wakers->alarm &&
             wakers->sockets[wakers->socket_count - 1].revents)
        tutti_doorbell_clear(wakers->alarm->doorbell);
}

void tutti_wake_raised(_Atomic uint32_t *word) {
    if (atomic_exchange(word, 0))
        syscall(SYS_futex, word, FUTEX_WAKE, 1);
}

void tutti_alarm_ring(struct tutti_alarm *alarm) {
    if (!alarm->word)
        return;
    tutti_wake_raised(&alarm->word);
    if (alarm->doorbell >= 0)
        tutti_doorbell_ring(alarm->doorbell);
}
