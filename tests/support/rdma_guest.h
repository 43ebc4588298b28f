/* Running a test program inside tests/rdma-guest, an emulated machine with two Soft-RoCE devices. Only traffic from one
 * of those to the other crosses a wire. */
#ifndef TUTTI_TESTS_RDMA_GUEST_H
#define TUTTI_TESTS_RDMA_GUEST_H

enum { PACKET_BYTES = 4096 };

/* Starts the program again in the guest, and returns only there. */
void enter_rdma_guest(int argc, char **argv);
long read_number(const char *path);
long packets_received(int device);

/* Broadcasts between two ranks that count as two hosts, under NAME=VALUE words. Fails unless the RDMA devices received
 * the bytes, and loopback, where TCP would go, did not. There must be one warning for each rank, or with null none. */
void assert_rdma_carries_the_bytes(const char *settings, const char *warning);

#endif
