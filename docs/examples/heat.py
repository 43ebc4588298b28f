"""Spreads heat along a ring that the ranks share. Run it with `tutti run -n 4 -- python heat.py`."""

import sys

import numpy as np

import tutti

CELLS = 8  # of each rank

with tutti.Communicator(name="heat") as comm:
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    ring = np.zeros(CELLS + 2)  # the first and the last are copies of the neighbours' cells
    if comm.rank == 0:
        ring[1] = CELLS * comm.size

    change = np.ones(1)
    while change[0] > 1e-6:
        comm.exchange(sends=[(ring[1:2], left), (ring[-2:-1], right)], recvs=[(ring[-1:], right), (ring[:1], left)])
        step = (ring[:-2] - 2 * ring[1:-1] + ring[2:]) / 3
        ring[1:-1] += step
        change[0] = np.abs(step).max()
        comm.all_reduce(change, "max")

    whole = comm.gather(ring[1:-1])
    if comm.rank == 0:
        sys.stdout.write(f"{len(whole)} cells, from {whole.min():.3f} to {whole.max():.3f} degrees\n")
