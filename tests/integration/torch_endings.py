"""Ranks that end in different ways as soon as their own calls are complete. They are forked, as is multiprocessing's
default, so one that just returns leaves by os._exit."""

import multiprocessing
import os

import torch
import torch.distributed as dist

import tutti.torch  # noqa: F401

ENDINGS = {
    "destroy": dist.destroy_process_group,
    "abort": dist.distributed_c10d._abort_process_group,
    "return": lambda: None,
}


def run_rank(rank, name, gone):
    """After the last call of all, two ranks make one that rank 0 has no part in, once that rank has gone."""
    dist.init_process_group("tutti", init_method=f"file://{os.getcwd()}/{name}", rank=rank, world_size=3)
    dist.all_reduce(tensor := torch.ones(1 << 18))
    if rank:
        gone.wait()
        (dist.send if rank == 1 else dist.recv)(tensor, 3 - rank)
    assert tensor.eq(3).all()
    ENDINGS[name]()


context = multiprocessing.get_context("fork")
for ending in ENDINGS:
    first_has_gone = context.Event()
    ranks = [context.Process(target=run_rank, args=(rank, ending, first_has_gone)) for rank in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
        first_has_gone.set()
    print(ending, [process.exitcode for process in ranks], flush=True)
