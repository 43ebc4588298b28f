#include "core/transport/journal.h"

bool tutti_journal_set_waits(struct tutti_journal *journal, enum tutti_waiter waiter, const struct tutti_waits *waits) {
    pthread_mutex_lock(&journal->lock);
    bool is_news = waits && waits->count && !journal->waits[waiter].count;
    journal->waits[waiter] = waits ? *waits : (struct tutti_waits){0};
    pthread_mutex_unlock(&journal->lock);
    return is_news;
}

void tutti_journal_read(struct tutti_journal *journal, struct tutti_journal_copy *copy) {
    copy->end = atomic_load_explicit(&journal->length, memory_order_acquire);
    for (size_t place = 0; place < TUTTI_JOURNAL_LENGTH; place++) {
        uint64_t words[TUTTI_ENTRY_WORDS];
        for (int i = 0; i < TUTTI_ENTRY_WORDS; i++)
            words[i] = atomic_load_explicit(&journal->words[place][i], memory_order_acquire);
        memcpy(&copy->entries[place], words, sizeof words);
    }
    /* The entry after the last may be half written. */
    uint64_t written = atomic_load_explicit(&journal->length, memory_order_acquire) + 1;
    copy->first = tutti_min(written - tutti_min(written, TUTTI_JOURNAL_LENGTH), copy->end);
    pthread_mutex_lock(&journal->lock);
    memcpy(copy->waits, journal->waits, sizeof copy->waits);
    pthread_mutex_unlock(&journal->lock);
}
