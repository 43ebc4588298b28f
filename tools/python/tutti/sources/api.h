/* The table through which the package and its extensions reach the library. _library.py mirrors its first rows. */
#ifndef TUTTI_PYTHON_API_H
#define TUTTI_PYTHON_API_H

#include <tutti.h>

/* clang-format off */
#define TUTTI_API_FUNCTIONS(each)                                                                                      \
    each(ncclGetLastError) each(ncclGetUniqueId) each(tuttiCommInitRank) each(tuttiCommInitFromEnvOptions)             \
    each(ncclCommUserRank) each(ncclCommCount) each(ncclCommDestroy) each(ncclCommGetAsyncError)                       \
    each(ncclCommRevoke) each(ncclGroupStart) each(ncclGroupEnd) each(tuttiGroupEndQueued) each(ncclAllReduce)         \
    each(ncclReduce) each(ncclReduceScatter) each(ncclAllGather) each(ncclBroadcast) each(ncclGather)                  \
    each(ncclScatter) each(ncclAllToAll) each(ncclAllToAllv) each(ncclSend) each(ncclRecv) each(ncclCommAbort)        \
    each(tuttiCommTestGpu) each(tuttiRequestTest) each(tuttiRequestWait) each(ncclCommSplit) each(ncclCommShrink)      \
    each(ncclCommGrow) each(ncclCommGetUniqueId) each(tuttiCommGetFailedRanks) each(tuttiCommDump)                      \
    each(tuttiCommSetNames) each(tuttiRequestTestWithin) each(tuttiCommSetTimeout) each(tuttiCommRejectCollective)     \
    each(tuttiSendTagged) each(tuttiRecvTagged)
/* clang-format on */

/* NOLINTBEGIN(bugprone-macro-parentheses): the name is being declared */
#ifdef __cplusplus
#define TUTTI_API_MEMBER(name) decltype(&::name) name;
#else
#define TUTTI_API_MEMBER(name) __typeof__(&name) name;
#endif
/* NOLINTEND(bugprone-macro-parentheses) */

struct tutti_api {
    TUTTI_API_FUNCTIONS(TUTTI_API_MEMBER)
};

#endif
