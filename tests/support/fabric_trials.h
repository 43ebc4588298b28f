/* What the network path must do on the model fabric, judged by counts and never by a clock. Each trial runs its own
 * jobs and checks their results. `hosts` is as in struct fabric_job. */
#ifndef TUTTI_TESTS_FABRIC_TRIALS_H
#define TUTTI_TESTS_FABRIC_TRIALS_H

#include "tests/support/fabric.h"

void assert_receives_are_posted_ahead(enum buffers buffers);
void assert_small_all_reduce_is_one_message(enum buffers buffers, const char *hosts, int devices);
void assert_large_all_reduce_is_a_message_per_slice(enum buffers buffers);
/* For the six collectives that have a bound. Each host has as many ranks as devices. */
void assert_devices_send_the_least(enum buffers buffers, const char *hosts, int devices);
void assert_all_reduce_sends_the_least(enum buffers buffers, const char *hosts, int devices);
void assert_trees_use_every_device(enum buffers buffers, const char *hosts, int devices);
void assert_bfloat16_sends_half(enum buffers buffers);
void assert_nothing_crosses_rails(enum buffers buffers, const char *hosts, int devices);
void assert_both_may_send_first(enum buffers buffers);
void assert_sender_may_destroy_first(enum buffers buffers);
void assert_registered_gpu_buffers_move_in_place(const char *hosts, int devices, enum call_kind kind);

#endif
