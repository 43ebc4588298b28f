"""One rank of the race between PyTorch's backends. Rank 0 prints the times as JSON."""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

import tutti.torch  # noqa: F401

BACKENDS = ("tutti", "gloo")
SIZED_CALLS = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "send and recv")
SIZES = (4, 256, 4 << 10, 64 << 10, 1 << 20, 16 << 20)  # of what one rank sends to the other
SECONDS, LEAST_CALLS = 0.06, 4
WIDTH, LAYERS, BATCH = 1024, 8, 2

Step = Callable[[], object]


def time_calls(prepare: Step, call: Step) -> float:
    """Microseconds for a call, which lasts until its slower rank is done."""

    def repeat(count: int) -> float:
        seconds = []
        for _ in range(count):
            prepare()
            dist.barrier()
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        slowest = torch.tensor(seconds, dtype=torch.float64)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return float(slowest.mean())

    return 1e6 * repeat(max(LEAST_CALLS, min(1000, int(SECONDS / repeat(2)))))


def pass_message(tensor: torch.Tensor, group: dist.ProcessGroup, async_op: bool) -> object:
    sending, receiving = (dist.isend, dist.irecv) if async_op else (dist.send, dist.recv)
    work = receiving(tensor, 0, group) if dist.get_rank() else sending(tensor, 1, group)
    return work if async_op else None


def time_call(group: dist.ProcessGroup, name: str, size: int, async_op: bool) -> float:
    """Each rank starts with its number plus one in every element."""
    count, own = size // 4, dist.get_rank() + 1.0
    block, pair, result = torch.empty(count), torch.full([2 * count], own), torch.zeros(2 * count)
    # The function, its tensors, and the values of the output's equal parts.
    calls: dict[str, tuple[Callable[..., Any], list[torch.Tensor], list[int]]] = {
        "all_reduce": (dist.all_reduce, [block], [3]),
        "broadcast": (partial(dist.broadcast, src=0), [block], [1]),
        "all_gather": (dist.all_gather_into_tensor, [result, block], [1, 2]),
        "reduce_scatter": (dist.reduce_scatter_tensor, [block, pair], [3]),
        "all_to_all": (dist.all_to_all_single, [result, pair], [1, 2]),
        "send and recv": (pass_message, [block], [1]),
        "barrier": (dist.barrier, [], []),
    }
    function, tensors, expected = calls[name]

    def call() -> None:
        if work := function(*tensors, group=group, async_op=async_op):
            work.wait()

    microseconds = time_calls(lambda: block.fill_(own), call)
    if tensors and not tensors[0].view(len(expected), -1).eq(torch.tensor(expected)[:, None]).all():
        sys.exit(f"{name} of {size} bytes is wrong")
    return microseconds


def make_step(group: dist.ProcessGroup) -> Step:
    layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    model = torch.nn.parallel.DistributedDataParallel(layers, process_group=group, gradient_as_bucket_view=True)
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(BATCH, WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def main() -> None:
    dist.init_process_group("tutti")
    groups = {name: dist.new_group(backend=name) for name in BACKENDS}
    steps = {name: make_step(group) for name, group in groups.items()}
    calls = [*product(SIZED_CALLS, SIZES), ("barrier", 0)]
    # By call, size and async_op, and then by backend.
    samples: dict[tuple[str, int, bool], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(int(sys.argv[1])):
        turns = BACKENDS[:: 1 if number % 2 else -1]
        for (call, size), async_op, name in product(calls, (False, True), turns):
            samples[call, size, async_op][name].append(time_call(groups[name], call, size, async_op))
        for name in turns:
            samples["step", 0, False][name].append(time_calls(lambda: None, steps[name]))
    if dist.get_rank() == 0:
        cells = [[*case, *(median(times[name]) for name in BACKENDS)] for case, times in samples.items()]
        print(json.dumps({"version": torch.__version__, "cells": cells}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
