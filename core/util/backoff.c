#include "core/util/backoff.h"

#include "core/util/system.h"

#include <sched.h>

enum { POLLS_PER_CLOCK_READ = 32, SLEEP_SHARE = 32, POLLS_PER_SLEEP = 8, NAPS_CPU_SHARE = 25 };
#define SPIN_TIME (50 * TUTTI_MICROSECOND)
#define LONGEST_SLEEP TUTTI_MILLISECOND
/* What peers cannot signal, such as a failure, is noticed within this time. */
#define LONGEST_SLEEP_WITH_WAKERS (10 * TUTTI_MILLISECOND)
/* A CPU that idles for longer than a nap goes into a deep state, or back to the hypervisor, and then takes 30 to 90 us
 * to wake instead of 10. Naps end when that delay no longer matters. What one costs depends on the hypervisor, so they
 * have a share of the CPU. */
#define NAP (100 * TUTTI_MICROSECOND)
#define NAPPING_TIME (10 * TUTTI_SECOND)
#define POLLING_AFTER_RAISING (10 * TUTTI_MICROSECOND) /* see sleep.h */

int64_t tutti_backoff_wait(struct tutti_backoff *backoff, bool oversubscribed) {
    if (!oversubscribed && ++backoff->polls < POLLS_PER_CLOCK_READ) {
        tutti_relax();
        return 0;
    }
    int64_t now = tutti_now();
    if (!backoff->since)
        backoff->since = now;
    int64_t waited = now - backoff->since;
    if (!oversubscribed && waited < SPIN_TIME)
        backoff->polls = 0;
    else if (waited < tutti_yield_time(oversubscribed, backoff->sharers))
        sched_yield();
    else if (++backoff->sleepy_polls % POLLS_PER_SLEEP == 0) /* some plugins need many polls to get anywhere */
        tutti_sleep(waited / SLEEP_SHARE < LONGEST_SLEEP ? waited / SLEEP_SHARE : LONGEST_SLEEP);
    return waited;
}

static bool can_afford_nap(struct tutti_backoff *backoff) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    const int64_t credit = tutti_real_time() - NAPS_CPU_SHARE * (used.tv_sec * TUTTI_SECOND + used.tv_nsec);
    if (!backoff->first_credit || !pthread_equal(backoff->napper, pthread_self()))
        backoff->first_credit = credit;
    backoff->napper = pthread_self();
    return credit >= backoff->first_credit;
}

int64_t tutti_backoff_sleep(struct tutti_backoff *backoff, bool oversubscribed, struct tutti_wakers *wakers) {
    tutti_wakers_finish(wakers);
    const int64_t now = tutti_now(), waited = now - backoff->since;
    if (wakers->must_poll)
        backoff->polls_until = now + POLLING_AFTER_RAISING;
    if (now < backoff->polls_until || (wakers->needs_many_polls && ++backoff->sleepy_polls % POLLS_PER_SLEEP))
        return waited;
    const bool naps = !oversubscribed && waited < NAPPING_TIME && can_afford_nap(backoff);
    const int64_t longest = naps ? NAP : wakers->is_incomplete ? LONGEST_SLEEP : LONGEST_SLEEP_WITH_WAKERS;
    tutti_sleep_until_woken(wakers, tutti_earlier(waited / SLEEP_SHARE, longest));
    return waited;
}
