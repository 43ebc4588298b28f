#include "core/util/health.h"

#include "core/util/system.h"

#include <unistd.h>

void tutti_health_init(struct tutti_health *health) {
    *health = (struct tutti_health){.doorbell = -1, .job_rank = -1};
    pthread_mutex_init(&health->lock, NULL);
}

void tutti_health_set_rank(struct tutti_health *health, int job_rank) {
    pthread_mutex_lock(&health->lock);
    health->job_rank = job_rank;
    pthread_mutex_unlock(&health->lock);
}

int tutti_health_rank(struct tutti_health *health) {
    pthread_mutex_lock(&health->lock);
    const int job_rank = health->job_rank;
    pthread_mutex_unlock(&health->lock);
    return job_rank;
}

void tutti_health_set_name(struct tutti_health *health, const struct tutti_comm_name *name) {
    pthread_mutex_lock(&health->lock);
    health->name = *name;
    pthread_mutex_unlock(&health->lock);
}

struct tutti_comm_name tutti_health_name(struct tutti_health *health) {
    pthread_mutex_lock(&health->lock);
    struct tutti_comm_name name = health->name;
    pthread_mutex_unlock(&health->lock);
    return name;
}

struct tutti_title tutti_comm_title(const struct tutti_comm_name *name) {
    struct tutti_title title = {""};
    tutti_append(title.text, sizeof title.text, "%s", name->origin);
    if (*name->given)
        tutti_append(title.text, sizeof title.text, "%s'%s'", *name->origin ? " from " : "", name->given);
    return title;
}

struct tutti_rank_name tutti_name_rank(int rank, const char *host, int pid) {
    struct tutti_rank_name name = {""};
    tutti_append(name.text, sizeof name.text, "rank %d (%s, pid %d)", rank, host, pid);
    return name;
}

struct tutti_speaker tutti_health_speaker(struct tutti_health *health) {
    struct tutti_speaker speaker = {""};
    char host[48];
    tutti_host_name(host, sizeof host);
    const int rank = tutti_health_rank(health);
    const struct tutti_comm_name name = tutti_health_name(health);
    const struct tutti_title title = tutti_comm_title(&name);
    tutti_append(speaker.text, sizeof speaker.text, "%s%s%s",
                 rank < 0 ? "a new rank" : tutti_name_rank(rank, host, getpid()).text, *title.text ? " of " : "",
                 title.text);
    return speaker;
}

void tutti_health_set_doorbell(struct tutti_health *health, int doorbell) {
    pthread_mutex_lock(&health->lock);
    health->doorbell = doorbell;
    pthread_mutex_unlock(&health->lock);
}

void tutti_health_set_release(struct tutti_health *health, _Atomic uint64_t *release) {
    pthread_mutex_lock(&health->lock);
    health->release = release;
    if (release)
        *release = health->acknowledged;
    pthread_mutex_unlock(&health->lock);
}

void tutti_health_acknowledge(struct tutti_health *health) {
    pthread_mutex_lock(&health->lock);
    health->acknowledged = true;
    if (health->release)
        *health->release = 1;
    pthread_mutex_unlock(&health->lock);
}

void tutti_health_adopt(struct tutti_health *health, ncclResult_t result, const char *message) {
    pthread_mutex_lock(&health->lock);
    if (!tutti_health_result(health)) {
        snprintf(health->message, sizeof health->message, "%s", message);
        atomic_store_explicit(&health->result, (int)result, memory_order_release);
        if (health->doorbell >= 0)
            tutti_doorbell_ring(health->doorbell);
    }
    pthread_mutex_unlock(&health->lock);
}

void tutti_health_fail(struct tutti_health *health, ncclResult_t result, const char *format, ...) {
    char message[TUTTI_MESSAGE_BYTES];
    if (tutti_health_result(health))
        return;
    size_t used = (size_t)snprintf(message, sizeof message, "%s: ", tutti_health_speaker(health).text);
    TUTTI_FORMAT(message + used, sizeof message - used, format);
    tutti_health_adopt(health, result, message);
}

void tutti_health_escalate(struct tutti_health *health, ncclResult_t result) {
    tutti_health_fail(health, result, "%s", tutti_last_error());
}

void tutti_health_print(struct tutti_health *health) {
    if (tutti_health_result(health) && !atomic_exchange(&health->printed, true))
        tutti_log(NCCL_LOG_WARN, "%s", health->message);
}

ncclResult_t tutti_health_report(struct tutti_health *health) {
    ncclResult_t result = tutti_health_result(health);
    if (!result)
        return ncclSuccess;
    tutti_set_last_error(health->message);
    tutti_health_print(health);
    if (!tutti_on_library_thread())
        tutti_health_acknowledge(health);
    return result;
}
