#include "core/comm/bulletin.h"

#include <stdlib.h>
#include <string.h>

/* Each takes a descriptor, and all ranks may be waiting for one. */
enum { MOST_WAITING = 32 };

struct tutti_notice {
    struct tutti_notice *next;
    struct tutti_topic topic;
    int readers;
    size_t size, generation_count;
    uint32_t generations[]; /* and then the data */
};

static ncclResult_t post(struct tutti_bulletin *bulletin, const struct tutti_notice *head, const uint32_t *generations,
                         const void *data) {
    struct tutti_notice *notice = malloc(sizeof *head + head->generation_count * sizeof *generations + head->size);
    if (!notice)
        return TUTTI_OUT_OF_MEMORY("a notice to other ranks");
    *notice = *head;
    if (generations)
        memcpy(notice->generations, generations, head->generation_count * sizeof *generations);
    if (head->size)
        memcpy(notice->generations + head->generation_count, data, head->size);
    pthread_mutex_lock(&bulletin->lock);
    notice->next = bulletin->notices;
    bulletin->notices = notice;
    pthread_mutex_unlock(&bulletin->lock);
    return ncclSuccess;
}

ncclResult_t tutti_bulletin_post(struct tutti_bulletin *bulletin, struct tutti_topic topic, const void *data,
                                 size_t size) {
    return post(bulletin, &(struct tutti_notice){.topic = topic, .size = size}, NULL, data);
}

ncclResult_t tutti_bulletin_post_to_each(struct tutti_bulletin *bulletin, enum tutti_notice_kind kind,
                                         const uint32_t *generations, int nranks, const void *data, size_t size) {
    return post(bulletin, &(struct tutti_notice){.topic.kind = kind, .size = size, .generation_count = (size_t)nranks},
                generations, data);
}

void tutti_bulletin_withhold(struct tutti_bulletin *bulletin, struct tutti_topic topic) {
    pthread_mutex_lock(&bulletin->lock);
    bulletin->has_withheld = true;
    bulletin->withheld = topic;
    pthread_mutex_unlock(&bulletin->lock);
}

static bool is_about(const struct tutti_notice *notice, struct tutti_topic topic) {
    if (notice->topic.kind != topic.kind)
        return false;
    if (notice->generation_count)
        return (size_t)topic.subject < notice->generation_count &&
               notice->generations[topic.subject] == topic.generation;
    return notice->topic.generation == topic.generation &&
           (notice->topic.subject == topic.subject || notice->topic.subject == TUTTI_ANY_SUBJECT);
}

static struct tutti_notice *find(const struct tutti_bulletin *bulletin, struct tutti_topic topic) {
    struct tutti_notice *notice = bulletin->notices;
    while (notice && !is_about(notice, topic))
        notice = notice->next;
    return notice;
}

int tutti_bulletin_count_readers(struct tutti_bulletin *bulletin, struct tutti_topic topic) {
    pthread_mutex_lock(&bulletin->lock);
    const struct tutti_notice *notice = find(bulletin, topic);
    int readers = notice ? notice->readers : 0;
    pthread_mutex_unlock(&bulletin->lock);
    return readers;
}

bool tutti_bulletin_on_message(struct tutti_bulletin *bulletin, struct tutti_oob_connection *from,
                               enum tutti_message type, const char *payload, size_t size) {
    if (size != sizeof from->topic + (type == TUTTI_POST ? sizeof(struct tutti_contact) : 0))
        return false;
    memcpy(&from->topic, payload, sizeof from->topic);
    from->awaits_notice = true;
    return type == TUTTI_FETCH ||
           !tutti_bulletin_post(bulletin, from->topic, payload + sizeof from->topic, sizeof(struct tutti_contact));
}

void tutti_bulletin_serve(struct tutti_bulletin *bulletin, struct tutti_hub *hub) {
    pthread_mutex_lock(&bulletin->lock);
    int waiting = 0;
    for (struct tutti_oob_connection *to = hub->connections; to; to = to->next) {
        if (!to->awaits_notice || to->dropped)
            continue;
        struct tutti_notice *notice = find(bulletin, to->topic);
        if (notice) {
            notice->readers++;
            tutti_hub_send(to, TUTTI_ANSWER, notice->generations + notice->generation_count, notice->size);
        } else if (bulletin->has_withheld && memcmp(&bulletin->withheld, &to->topic, sizeof to->topic) == 0) {
            tutti_hub_send(to, TUTTI_ANSWER, "", 1);
        } else if (++waiting > MOST_WAITING) {
            tutti_hub_send(to, TUTTI_NOT_YET, NULL, 0);
        } else {
            continue;
        }
        tutti_hub_drop(to);
    }
    pthread_mutex_unlock(&bulletin->lock);
}

void tutti_bulletin_free(struct tutti_bulletin *bulletin) {
    for (struct tutti_notice *notice; (notice = bulletin->notices); free(notice))
        bulletin->notices = notice->next;
}
