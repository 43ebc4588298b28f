#include "core/backend/call_log.h"

bool tutti_call_log_set_waits(struct tutti_call_log *call_log, enum tutti_waiter waiter,
                              const struct tutti_waits *waits) {
    pthread_mutex_lock(&call_log->lock);
    bool is_news = waits && waits->count && !call_log->waits[waiter].count;
    call_log->waits[waiter] = waits ? *waits : (struct tutti_waits){0};
    pthread_mutex_unlock(&call_log->lock);
    return is_news;
}

void tutti_call_log_read(struct tutti_call_log *call_log, struct tutti_call_log_copy *copy) {
    copy->end = atomic_load_explicit(&call_log->length, memory_order_acquire);
    for (size_t place = 0; place < TUTTI_CALL_LOG_LENGTH; place++) {
        uint64_t words[TUTTI_ENTRY_WORDS];
        for (int i = 0; i < TUTTI_ENTRY_WORDS; i++)
            words[i] = atomic_load_explicit(&call_log->words[place][i], memory_order_acquire);
        memcpy(&copy->entries[place], words, sizeof words);
    }
    /* The entry after the last may be half written. */
    uint64_t written = atomic_load_explicit(&call_log->length, memory_order_acquire) + 1;
    copy->first = tutti_min(written - tutti_min(written, TUTTI_CALL_LOG_LENGTH), copy->end);
    pthread_mutex_lock(&call_log->lock);
    memcpy(copy->waits, call_log->waits, sizeof copy->waits);
    pthread_mutex_unlock(&call_log->lock);
}
