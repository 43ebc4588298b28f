"""Checks of test_torch.py on tensors that share memory, on each of three ranks."""

import functools
import itertools
import warnings

import torch
import torch.distributed as dist
from ranks import raises

# Each gives the i-th of several tensors of n elements in one buffer.
LAYOUTS = {
    "the same": lambda memory, i, n: memory[:n],
    "rising": lambda memory, i, n: memory[i : i + n],
    "falling": lambda memory, i, n: memory[9 - i : 9 - i + n],
    "adjacent": lambda memory, i, n: memory[i * n : (i + 1) * n],
    "interleaved": lambda memory, i, n: memory[i % 2 : 2 * n : 2],
    "strided, then plain": lambda memory, i, n: memory[:n] if i % 2 else memory[: 2 * n : 2],
    "in storages of their own": lambda memory, i, n: torch.from_numpy(memory.numpy()[i : i + n]),
}
EXPANDED = {"expanded": lambda memory, i, n: memory[i : i + 1].expand(n)}


def finish(work):
    if work:
        work.wait()


def coalesced(call, group, is_async, *lists):
    with dist._coalescing_manager(group, async_ops=is_async) as manager:
        for tensors in zip(*lists, strict=True):
            call(*tensors, group=group)
    manager.wait()


def calls(group, is_async, to, of):
    """`to` and `of` give a list of outputs and of inputs, by their sizes."""
    size, rank, options = dist.get_world_size(), dist.get_rank(), {"group": group, "async_op": is_async}
    each = [4] * size
    return {
        "all_reduce_coalesced": lambda: dist.all_reduce_coalesced(to(4, 4, 2), **options),
        "all_reduce in a block": lambda: coalesced(dist.all_reduce, group, is_async, to(4, 4, 2)),
        "all_gather_into_tensor in a block": lambda: coalesced(
            dist.all_gather_into_tensor, group, is_async, to(2 * size, 2 * size), of(2, 2)
        ),
        "reduce_scatter_tensor in a block": lambda: coalesced(
            dist.reduce_scatter_tensor, group, is_async, to(2, 2), of(2 * size, 2 * size)
        ),
        "all_gather_coalesced": lambda: dist.all_gather_coalesced([to(4, 2)] * size, of(4, 2), **options),
        "all_gather": lambda: dist.all_gather(to(*each), *of(4), **options),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(*to(4), *of(4 * size), **options),
        "gather": lambda: dist.gather(*of(4), to(*each) if rank == 1 else None, 1, **options),
    }


def outcome(name, group, is_async, outputs, inputs):
    memory = torch.arange(64.0) + 100 * dist.get_rank()
    lay_out = lambda layout: lambda *sizes: [layout(memory, i, n) for i, n in enumerate(sizes)]  # noqa: E731
    finish(calls(group, is_async, lay_out(outputs), lay_out(inputs))[name]())
    return memory


def every_layout():
    return itertools.product(LAYOUTS.items(), (LAYOUTS | EXPANDED).items())


@functools.cache
def gloo():
    warnings.simplefilter("ignore", FutureWarning)
    return dist.new_group(backend="gloo")


def check_overlapping_tensors_give_what_gloo_gives():
    wrong = []
    for name in calls(None, False, None, None):
        for (output_name, outputs), (input_name, inputs) in every_layout():
            # Gloo takes this call's input for contiguous.
            if name == "gather" and input_name in ("interleaved", "strided, then plain", "expanded"):
                continue
            expected = outcome(name, gloo(), False, outputs, inputs)
            for is_async in (False, True):
                if not torch.equal(outcome(name, None, is_async, outputs, inputs), expected):
                    wrong.append((name, output_name, input_name, is_async))
    assert not wrong, (len(wrong), sorted({each[0] for each in wrong}), wrong[:5])


def check_overlapping_tensors_give_what_copies_give():
    """For calls that Gloo lacks, or in which it writes over inputs that it has yet to send."""
    size, rank = dist.get_world_size(), dist.get_rank()
    each, uneven = [4] * size, range(2, 2 + size)
    shift = lambda outputs, inputs: [  # noqa: E731
        dist.P2POp(op, tensor, (rank + step) % size)
        for op, step, tensors in [(dist.irecv, -1, outputs), (dist.isend, 1, inputs)]
        for tensor in tensors
    ]
    wrong = []
    for name, output_sizes, input_sizes, call in [
        ("all_gather_into_tensor", [4 * size], [4], lambda to, of: dist.all_gather_into_tensor(*to, *of)),
        ("uneven all_gather", uneven, [2 + rank], lambda to, of: dist.all_gather(to, *of)),
        ("reduce_scatter", [4], each, lambda to, of: dist.reduce_scatter(*to, of)),
        ("uneven reduce_scatter", [2 + rank], uneven, lambda to, of: dist.reduce_scatter(*to, of)),
        ("scatter", [4], each, lambda to, of: dist.scatter(*to, of if rank == 1 else None, 1)),
        ("all_to_all", each, each, dist.all_to_all),
        ("all_to_all_single", [2 * size], [2 * size], lambda to, of: dist.all_to_all_single(*to, *of)),
        ("batch_isend_irecv", [4, 4], [4, 4], lambda to, of: finish(*dist.batch_isend_irecv(shift(to, of)))),
    ]:
        for (output_name, output), (input_name, given) in every_layout():
            got, expected = (torch.arange(64.0) + 100 * rank for _ in range(2))
            outputs = lambda memory: [output(memory, i, n) for i, n in enumerate(output_sizes)]  # noqa: B023, E731
            inputs = [given(got, i + 1, n) for i, n in enumerate(input_sizes)]
            call(apart := [torch.zeros(n) for n in output_sizes], [tensor.clone() for tensor in inputs])
            for tensor, value in zip(outputs(expected), apart, strict=True):
                tensor.copy_(value)
            call(outputs(got), inputs)
            if not torch.equal(got, expected):
                wrong.append((name, output_name, input_name))
    assert not wrong, (len(wrong), sorted({each[0] for each in wrong}), wrong[:5])


def check_a_blocks_calls_take_effect_in_order():
    size, rank, cpu = dist.get_world_size(), dist.get_rank(), torch.device("cpu")
    for layout in LAYOUTS.values():
        memories = []
        for group, device in ((None, cpu), (gloo(), None)):
            memories.append(memory := torch.arange(64.0) + 100 * rank)
            with dist._coalescing_manager(group, device):
                dist.all_gather([layout(memory, i, 4) for i in range(size)], memory[1:5], group, bool(device))
                dist.broadcast(memory[2:6], 1, group, bool(device))
                dist.all_gather(list(memory[32:].split(4)[:size]), layout(memory, 0, 4), group, bool(device))
        assert torch.equal(*memories), memories
    with raises(NotImplementedError, "in a coalescing block with messages"), dist._coalescing_manager(device=cpu):
        dist.irecv(tensor := torch.ones(1), (rank + 1) % size)
        dist.broadcast(tensor, 0, async_op=True)
    dist.distributed_c10d._world.pg_coalesce_state.clear()


def check_an_expanded_output_is_an_error():
    for group in (None, gloo()):
        with raises(RuntimeError, "more than one element of the written-to tensor"):
            dist.all_reduce_coalesced([torch.ones(1).expand(4)], group=group)
    tensor = torch.ones(1).expand(4) if dist.get_rank() == 0 else torch.zeros(4)
    dist.broadcast(tensor, 0)
    assert tensor.eq(1).all()
