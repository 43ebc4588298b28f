/* The files of api/ check the arguments of the public functions, and hand the calls to the lower layers. This header
 * has the checks that they share. Each check reports what is wrong, in the name of `function`. */
#ifndef TUTTI_API_API_H
#define TUTTI_API_API_H

#include "core/comm/submit.h"

/* Each API function is defined under its pnccl name, as in MPI's profiling interface. TUTTI_EXPORT adds the nccl name
 * as a weak alias, which a program may override. */
#define TUTTI_EXPORT(name) extern __typeof__(p##name)(name) __attribute__((weak, alias("p" #name)))

static inline ncclResult_t tutti_check_pointer(const void *pointer, const char *function, const char *name) {
    return pointer ? ncclSuccess : TUTTI_FAIL(ncclInvalidArgument, "%s: %s is null", function, name);
}

static inline ncclResult_t tutti_check_type(const char *function, ncclDataType_t type) {
    if ((unsigned)type < ncclNumTypes)
        return ncclSuccess;
    return TUTTI_FAIL(ncclInvalidArgument, "%s: datatype %d is not one of 0 to %d", function, (int)type,
                      ncclNumTypes - 1);
}

static inline ncclResult_t tutti_check_rank(const char *function, const char *name, int rank, ncclComm_t comm) {
    if (rank >= 0 && rank < comm->nranks)
        return ncclSuccess;
    return TUTTI_FAIL(ncclInvalidArgument, "%s: %s %d is not one of the ranks 0 to %d", function, name, rank,
                      comm->nranks - 1);
}

/* Returns null unless the handle is that of a window of `comm`, or of any communicator if that is null. */
struct tutti_window *tutti_check_window(const char *function, ncclComm_t comm, ncclWindow_t handle);

/* Checks the communicator, numbers a collective, and checks the type. */
static inline ncclResult_t tutti_check_call(const char *function, ncclComm_t comm, hipStream_t stream,
                                            struct tutti_operation *operation) {
    ncclResult_t result = !tutti_is_collective(operation) ? tutti_comm_check_ready(comm, function)
                                                          : tutti_comm_check_collective(comm, function);
    if (result)
        return result;
    /* A call that is rejected keeps its number, so that the peers' call cannot be paired with this rank's next. */
    if (tutti_is_collective(operation))
        operation->sequence = tutti_comm_next_sequence(comm);
    operation->stream = stream;
    return tutti_check_type(function, operation->call.type);
}

/* An extent is the range of bytes that a call uses in a buffer. It is empty if the call uses none. */
struct tutti_extent {
    uintptr_t start, end;
};

/* Checks a buffer of `blocks` times `count` elements, and gives its extent. */
static inline ncclResult_t tutti_check_buffer(const char *function, const char *name, const void *buffer, size_t count,
                                              size_t blocks, ncclDataType_t type, struct tutti_extent *extent) {
    size_t bytes;
    extent->start = (uintptr_t)buffer;
    if (count > TUTTI_MAX_COUNT || __builtin_mul_overflow(count << tutti_type_log2(type), blocks, &bytes) ||
        bytes > TUTTI_MAX_COUNT || __builtin_add_overflow(extent->start, bytes, &extent->end))
        return TUTTI_FAIL(ncclInvalidArgument, "%s: a count of %zu is more than %s can hold", function, count, name);
    if (bytes && !buffer)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: %s is null, and the count is %zu", function, name, count);
    return ncclSuccess;
}

static inline bool tutti_extents_overlap(struct tutti_extent a, struct tutti_extent b) {
    return tutti_max(a.start, b.start) < tutti_min(a.end, b.end);
}

/* Starts the initialiser of an operation, in a function that has a parameter `datatype`. */
#define TUTTI_CALL(kind, ...) .call = {.collective = (kind), .type = datatype, __VA_ARGS__}

/* Checks and submits a collective whose blocks are of one size. `config` may be null. */
ncclResult_t tutti_submit_collective(const char *function, struct tutti_operation *operation, ncclComm_t comm,
                                     hipStream_t stream, const ncclCollConfig_t *config);
/* Checks a config, and applies it to an operation that has been placed. */
ncclResult_t tutti_configure_call(const char *function, ncclComm_t comm, const ncclCollConfig_t *given,
                                  struct tutti_operation *operation);

#endif
