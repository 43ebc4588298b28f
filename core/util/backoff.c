#include "core/util/backoff.h"

#include "core/util/system.h"

#include <sched.h>

enum { POLLS_PER_CLOCK_READ = 32, SLEEP_SHARE = 32, POLLS_PER_SLEEP = 8 };
#define SPIN_TIME (50 * TUTTI_MICROSECOND)
#define YIELD_TIME (4 * TUTTI_MILLISECOND)
#define LONGEST_SLEEP TUTTI_MILLISECOND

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
    else if (waited < YIELD_TIME * (backoff->sharers > 1 ? backoff->sharers : 1))
        sched_yield();
    else if (++backoff->sleepy_polls % POLLS_PER_SLEEP == 0) /* some plugins need many polls to get anywhere */
        tutti_sleep(waited / SLEEP_SHARE < LONGEST_SLEEP ? waited / SLEEP_SHARE : LONGEST_SLEEP);
    return waited;
}
