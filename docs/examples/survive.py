"""Training that outlives a rank. One rank is killed, the rest go on, and a replacement joins them later.

Run it as it is, with `python survive.py`: it starts its own ranks, since torchrun would end the survivors.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import tutti.torch

RANKS, STEPS, BATCH = 3, 30, 24
VICTIM, FATAL_STEP, REPLACEMENT_STEP = 0, 10, 20


class Training:
    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)).double()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)
        self.step = 0

    def take_step(self, model: torch.nn.Module, rank: int, size: int) -> None:
        """The ranks share out the same batch however many they are, so their number does not change the result."""
        batch = torch.randn(BATCH, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(self.step))
        inputs = batch[rank::size]
        self.optimizer.zero_grad()
        ((model(inputs) - inputs[:, :1].sin()).square().sum() * size / BATCH).backward()
        self.optimizer.step()
        self.step += 1

    def catch_up(self) -> DistributedDataParallel:
        """Survivors may be a step apart, and a replacement knows nothing. So all take rank 0's state."""
        state = [self.step, self.optimizer.state_dict()]
        dist.broadcast_object_list(state, 0)
        self.step = state[0]
        self.optimizer.load_state_dict(state[1])
        return DistributedDataParallel(self.model)  # this broadcasts the weights


def train_until_the_group_changes(training: Training, store: dist.Store, is_victim: bool) -> None:
    model, rank, size = training.catch_up(), dist.get_rank(), dist.get_world_size()
    if rank == 0:
        print(f"step {training.step}: training on {size} ranks", flush=True)
    while training.step < STEPS:
        if is_victim and training.step == FATAL_STEP:
            os.kill(os.getpid(), signal.SIGKILL)
        if size < RANKS and training.step == REPLACEMENT_STEP:
            # A real job would ask now and then, and go on training if nobody is waiting.
            while not tutti.torch.grow_group(store, RANKS - size):
                time.sleep(0.1)
            return
        training.take_step(model, rank, size)


def work(number: int, folder: str) -> None:
    # The store must outlive every rank. Across hosts, use a TCPStore that a process outside the job serves.
    store = dist.FileStore(f"{folder}/store")
    if number < RANKS:
        dist.init_process_group("tutti", store=store, rank=number, world_size=RANKS)
    else:
        tutti.torch.join_group(store)
    training = Training(seed=number)
    while training.step < STEPS:
        try:
            train_until_the_group_changes(training, store, is_victim=number == VICTIM)
        except RuntimeError:  # DistributedDataParallel does not keep the type DistBackendError
            if not (failed := tutti.torch.failed_ranks()):
                raise
            dist.shrink_group(failed, shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
    torch.save(training.model.state_dict(), f"{folder}/weights{dist.get_rank()}")
    dist.destroy_process_group()


def main(folder: str) -> None:
    fork = multiprocessing.get_context("fork")
    *ranks, replacement = (fork.Process(target=work, args=(number, folder), daemon=True) for number in range(RANKS + 1))
    for process in ranks:
        process.start()
    ranks.pop(VICTIM).join()
    replacement.start()
    for process in (*ranks, replacement):
        process.join()
        if process.exitcode:
            sys.exit(f"a rank ended with status {process.exitcode}")

    alone = Training(seed=0)
    while alone.step < STEPS:
        alone.take_step(alone.model, rank=0, size=1)
    for rank in range(RANKS):
        weights = torch.load(f"{folder}/weights{rank}")
        torch.testing.assert_close(weights, alone.model.state_dict(), rtol=0, atol=1e-12)
    print(f"all {RANKS} ranks have the weights that one process gets")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
