#include "core/util/health.h"

#include "core/util/system.h"

void tutti_health_init(struct tutti_health *health) {
    *health = (struct tutti_health){.doorbell = -1, .who = "a new rank"};
    pthread_mutex_init(&health->lock, NULL);
}

void tutti_health_set_rank(struct tutti_health *health, int rank, const char *comm_name) {
    char host[48];
    tutti_host_name(host, sizeof host);
    pthread_mutex_lock(&health->lock);
    snprintf(health->who, sizeof health->who, "rank %d (%s)", rank, host);
    if (comm_name)
        tutti_append(health->who, sizeof health->who, " of '%s'", comm_name);
    pthread_mutex_unlock(&health->lock);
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
    pthread_mutex_lock(&health->lock);
    size_t used = (size_t)snprintf(message, sizeof message, "%s: ", health->who);
    pthread_mutex_unlock(&health->lock);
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
