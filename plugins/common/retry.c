#include "plugins/common/retry.h"

#include "plugins/common/clock.h"
#include "plugins/common/tcp.h"

bool tutti_retry_is_due(const struct tutti_retry *retry) {
    return !retry->failures || tutti_plugin_now_ms() >= retry->next_try_ms;
}

bool tutti_retry_after(struct tutti_retry *retry, struct tutti_retry_policy policy, int error) {
    double now = tutti_plugin_now_ms(), pause = policy.pause_ms,
           all_pauses = pause * policy.count * (policy.count + 1.0) / 2;
    if (!retry->failures)
        retry->first_failure_ms = now;
    if (!tutti_error_is_silence(error) || retry->failures == policy.count ||
        (pause > 0 && now - retry->first_failure_ms > all_pauses))
        return false;
    retry->next_try_ms = now + pause * ++retry->failures;
    return true;
}
