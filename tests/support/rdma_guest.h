/* Running a test program inside tests/rdma-guest, an emulated machine with two Soft-RoCE devices. Only traffic from one
 * of those to the other crosses a wire. */
#ifndef TUTTI_TESTS_RDMA_GUEST_H
#define TUTTI_TESTS_RDMA_GUEST_H

enum { PACKET_BYTES = 4096 };

/* Starts the program again in the guest, and returns only there. */
void enter_rdma_guest(int argc, char **argv);
long read_number(const char *path);
long packets_received(int device);

#endif
