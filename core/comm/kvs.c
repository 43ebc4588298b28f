#include "core/comm/kvs.h"

#include <stdlib.h>
#include <string.h>

/* Each takes a descriptor, and all ranks may be waiting for one. */
enum { MOST_WAITING = 32 };

struct tutti_kvs_entry {
    struct tutti_kvs_entry *next;
    struct tutti_key key;
    int readers;
    size_t size, generation_count;
    uint32_t generations[]; /* and then the data */
};

static ncclResult_t post(struct tutti_kvs *kvs, const struct tutti_kvs_entry *head, const uint32_t *generations,
                         const void *data) {
    struct tutti_kvs_entry *notice = malloc(sizeof *head + head->generation_count * sizeof *generations + head->size);
    if (!notice)
        return TUTTI_OUT_OF_MEMORY("the key-value store");
    *notice = *head;
    if (generations)
        memcpy(notice->generations, generations, head->generation_count * sizeof *generations);
    if (head->size)
        memcpy(notice->generations + head->generation_count, data, head->size);
    pthread_mutex_lock(&kvs->lock);
    notice->next = kvs->notices;
    kvs->notices = notice;
    pthread_mutex_unlock(&kvs->lock);
    return ncclSuccess;
}

ncclResult_t tutti_kvs_post(struct tutti_kvs *kvs, struct tutti_key key, const void *data, size_t size) {
    return post(kvs, &(struct tutti_kvs_entry){.key = key, .size = size}, NULL, data);
}

ncclResult_t tutti_kvs_post_to_each(struct tutti_kvs *kvs, enum tutti_key_kind kind, const uint32_t *generations,
                                    int nranks, const void *data, size_t size) {
    return post(kvs, &(struct tutti_kvs_entry){.key.kind = kind, .size = size, .generation_count = (size_t)nranks},
                generations, data);
}

void tutti_kvs_withhold(struct tutti_kvs *kvs, struct tutti_key key) {
    pthread_mutex_lock(&kvs->lock);
    kvs->has_withheld = true;
    kvs->withheld = key;
    pthread_mutex_unlock(&kvs->lock);
}

static bool is_about(const struct tutti_kvs_entry *notice, struct tutti_key key) {
    if (notice->key.kind != key.kind)
        return false;
    if (notice->generation_count)
        return (size_t)key.subject < notice->generation_count && notice->generations[key.subject] == key.generation;
    return notice->key.generation == key.generation &&
           (notice->key.subject == key.subject || notice->key.subject == TUTTI_ANY_SUBJECT);
}

static struct tutti_kvs_entry *find(const struct tutti_kvs *kvs, struct tutti_key key) {
    struct tutti_kvs_entry *notice = kvs->notices;
    while (notice && !is_about(notice, key))
        notice = notice->next;
    return notice;
}

int tutti_kvs_count_readers(struct tutti_kvs *kvs, struct tutti_key key) {
    pthread_mutex_lock(&kvs->lock);
    const struct tutti_kvs_entry *notice = find(kvs, key);
    int readers = notice ? notice->readers : 0;
    pthread_mutex_unlock(&kvs->lock);
    return readers;
}

bool tutti_kvs_on_message(struct tutti_kvs *kvs, struct tutti_oob_connection *from, enum tutti_message type,
                          const char *payload, size_t size) {
    if (size != sizeof from->key + (type == TUTTI_POST ? sizeof(struct tutti_contact) : 0))
        return false;
    memcpy(&from->key, payload, sizeof from->key);
    from->awaits_notice = true;
    return type == TUTTI_FETCH ||
           !tutti_kvs_post(kvs, from->key, payload + sizeof from->key, sizeof(struct tutti_contact));
}

void tutti_kvs_serve(struct tutti_kvs *kvs, struct tutti_event_loop *loop) {
    pthread_mutex_lock(&kvs->lock);
    int waiting = 0;
    for (struct tutti_oob_connection *to = loop->connections; to; to = to->next) {
        if (!to->awaits_notice || to->dropped)
            continue;
        struct tutti_kvs_entry *notice = find(kvs, to->key);
        if (notice) {
            notice->readers++;
            tutti_loop_send(to, TUTTI_ANSWER, notice->generations + notice->generation_count, notice->size);
        } else if (kvs->has_withheld && memcmp(&kvs->withheld, &to->key, sizeof to->key) == 0) {
            tutti_loop_send(to, TUTTI_ANSWER, "", 1);
        } else if (++waiting > MOST_WAITING) {
            tutti_loop_send(to, TUTTI_NOT_YET, NULL, 0);
        } else {
            continue;
        }
        tutti_loop_drop(to);
    }
    pthread_mutex_unlock(&kvs->lock);
}

void tutti_kvs_free(struct tutti_kvs *kvs) {
    for (struct tutti_kvs_entry *notice; (notice = kvs->notices); free(notice))
        kvs->notices = notice->next;
}
