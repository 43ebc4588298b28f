/* The core's one list type is libc's TAILQ. This header adds the loops that glibc's <sys/queue.h> lacks. A list's head
 * must be initialised, and must not be moved afterwards. */
#ifndef TUTTI_UTIL_LIST_H
#define TUTTI_UTIL_LIST_H

#include <stdlib.h>
#include <sys/queue.h>

/* Declares `item`, and points it at each element in turn. The body of the SAFE loop may remove or free the element. */
#define TUTTI_FOR_EACH(item, list, node)                                                                               \
    for (__typeof__ (&*(list)->tqh_first)(item) = (list)->tqh_first; item; (item) = TAILQ_NEXT(item, node))
#define TUTTI_FOR_EACH_SAFE(item, list, node)                                                                          \
    for (__typeof__ (&*(list)->tqh_first)(item) = (list)->tqh_first, item##_next;                                      \
         (item) && (item##_next = TAILQ_NEXT(item, node), 1); (item) = item##_next)

/* Removes the first element and returns it, or returns null. */
#define TUTTI_POP(list, node)                                                                                          \
    ({                                                                                                                 \
        __auto_type popped = TAILQ_FIRST(list);                                                                        \
        if (popped && ((list)->tqh_first = TAILQ_NEXT(popped, node)))                                                  \
            (list)->tqh_first->node.tqe_prev = &(list)->tqh_first;                                                     \
        else                                                                                                           \
            TAILQ_INIT(list);                                                                                          \
        popped;                                                                                                        \
    })

/* Frees every element, and leaves the list empty. The head may also be all zeros. */
#define TUTTI_FREE_ALL(list, node)                                                                                     \
    for (void *freed; (freed = TUTTI_POP(list, node));)                                                                \
    free(freed)

#endif
