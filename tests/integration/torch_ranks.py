"""The checks of test_torch.py, on each of three ranks."""

import functools
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch_overlaps
from ranks import raises, run_checks
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tutti.torch  # noqa: F401

dist.init_process_group("tutti", timeout=timedelta(seconds=60))
RANK, SIZE = dist.get_rank(), dist.get_world_size()
RANKS, NEXT, PREVIOUS = range(SIZE), (RANK + 1) % SIZE, (RANK - 1) % SIZE
GLOO = dist.new_group(backend="gloo")
TYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.bool]
TYPES += [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
LARGE = 1 << 21


def data(seed, dtype=torch.float32, rows=6):
    """Small whole numbers, on which all arithmetic here is exact."""
    values = torch.randint(0, 3, (2, rows, 5), generator=torch.Generator().manual_seed(seed))
    return torch.complex(*values.float()) if dtype.is_complex else values[0].to(dtype)


def same(got, expected):
    assert got.dtype == expected.dtype and got.shape == expected.shape, (got, expected)
    assert torch.equal(got.to(torch.complex128), expected.to(torch.complex128)), (got, expected)


def all_same(got, expected):
    for one, other in zip(got, expected, strict=True):
        same(one, other)


def total(tensors):
    return sum(each.to(torch.complex64 if each.is_complex() else torch.float32) for each in tensors).to(
        tensors[0].dtype
    )


def strided(tensor):
    return tensor.t().contiguous().t()


def in_every_way(check):
    """Each type, contiguous or not, blocking or not. Rank 1 always does the opposite of the others."""

    def wait(call, *arguments, **options):
        if work := call(*arguments, **options):
            work.wait()

    @functools.wraps(check)
    def run():
        for dtype in TYPES:
            for is_strided in (False, True):
                for is_async in (False, True):
                    lay_out = strided if is_strided != (RANK == 1) else torch.clone
                    make = lambda seed, rows=6: lay_out(data(seed, dtype, rows))  # noqa: B023, E731
                    check(make, functools.partial(wait, async_op=is_async != (RANK == 1)))

    return run


@in_every_way
def check_all_reduce_reduce_and_broadcast(make, call):
    expected = total([make(rank) for rank in RANKS])
    call(dist.all_reduce, tensor := make(RANK))
    same(tensor, expected)
    call(dist.reduce, tensor := make(RANK), 1)
    same(tensor, expected if RANK == 1 else make(RANK))
    call(dist.broadcast, tensor := make(RANK), 2)
    same(tensor, make(2))


@in_every_way
def check_all_gather(make, call):
    for rows in ([6] * SIZE, [0, 2, 7]):
        call(dist.all_gather, outputs := [make(9, each) for each in rows], make(RANK, rows[RANK]))
        all_same(outputs, [make(rank, rows[rank]) for rank in RANKS])
    call(dist.all_gather_into_tensor, output := make(9, 6 * SIZE), make(RANK))
    all_same(output.chunk(SIZE), [make(rank) for rank in RANKS])


@in_every_way
def check_reduce_scatter(make, call):
    for rows in ([6] * SIZE, [0, 2, 7]):
        call(dist.reduce_scatter, output := make(9, rows[RANK]), [make(10 * RANK + to, rows[to]) for to in RANKS])
        same(output, total([make(10 * rank + RANK, rows[RANK]) for rank in RANKS]))
    call(dist.reduce_scatter_tensor, output := make(9, 2), make(RANK))
    same(output, total([make(rank) for rank in RANKS]).chunk(SIZE)[RANK])


@in_every_way
def check_gather_and_scatter(make, call):
    outputs = [make(9) for _ in RANKS] if RANK == 1 else None
    call(dist.gather, make(RANK), outputs, 1)
    all_same(outputs or [], [make(rank) for rank in RANKS if RANK == 1])
    if hasattr(dist, "gather_single"):
        call(dist.gather_single, make(RANK), output := make(9, 6 * SIZE) if RANK == 1 else None, 1)
        all_same(output.chunk(SIZE) if RANK == 1 else [], outputs or [])
    call(dist.scatter, output := make(9), outputs, 1)
    same(output, make(RANK))


@in_every_way
def check_all_to_all(make, call):
    # Rank 0's splits are even.
    sent, received = [RANK * to % 4 + (RANK == 0) for to in RANKS], [rank * RANK % 4 + (rank == 0) for rank in RANKS]
    inputs = [make(10 * RANK + to, sent[to]) for to in RANKS]
    expected = [make(10 * rank + RANK, received[rank]) for rank in RANKS]
    call(dist.all_to_all, outputs := [make(9, rows) for rows in received], inputs)
    all_same(outputs, expected)
    call(dist.all_to_all_single, output := make(9, sum(received)), torch.cat(inputs), received, sent)
    all_same(output.split(received), expected)
    call(dist.all_to_all_single, output := make(9), make(RANK))
    all_same(output.chunk(SIZE), [make(rank).chunk(SIZE)[RANK] for rank in RANKS])


@in_every_way
def check_send_and_receive(make, call):
    pending = dist.irecv(output := make(9), PREVIOUS)
    dist.send(make(RANK), NEXT)
    pending.wait()
    same(output, make(PREVIOUS))
    outputs = [make(9) for _ in RANKS]
    batch = [dist.P2POp(dist.isend, make(10 * RANK + to), to) for to in RANKS]
    for work in dist.batch_isend_irecv(batch + [dist.P2POp(dist.irecv, outputs[rank], rank) for rank in RANKS]):
        work.wait()
    all_same(outputs, [make(10 * rank + RANK) for rank in RANKS])


def check_large_sends_before_their_receives():
    output = torch.empty(LARGE)
    for work in [dist.isend(torch.full([LARGE], float(RANK)), NEXT), dist.irecv(output, PREVIOUS)]:
        work.wait()
    assert output.eq(PREVIOUS).all()


def check_operators():
    values, flags = (torch.stack([data(rank, dtype) for rank in RANKS]) for dtype in (torch.float32, torch.bool))
    for inputs, op, expected in [
        (values, ReduceOp.PRODUCT, values.prod(0)),
        (values, ReduceOp.MIN, values.amin(0)),
        (values, ReduceOp.MAX, values.amax(0)),
        (values, ReduceOp.AVG, values.sum(0) / SIZE),
        (values, dist._make_nccl_premul_sum(0.5), values.sum(0) / 2),
        (flags, ReduceOp.PRODUCT, flags.all(0)),
        (flags, ReduceOp.BAND, flags.all(0)),
        (flags, ReduceOp.BOR, flags.any(0)),
    ]:
        dist.all_reduce(tensor := inputs[RANK].clone(), op)
        same(tensor, expected)
        assert tensor.view(torch.uint8).equal(expected.view(torch.uint8))


def check_odd_tensors():
    dist.all_reduce(scalar := torch.tensor(2.0, requires_grad=True))
    dist.all_reduce(torch.empty(0))
    assert scalar.item() == 2 * SIZE
    with torch.inference_mode():
        dist.all_reduce(tensor := strided(data(RANK)), async_op=True).wait()
    same(tensor, total([data(rank) for rank in RANKS]))
    whole = torch.zeros(SIZE, 4)
    dist.all_gather_into_tensor(whole, whole[RANK : RANK + 1].fill_(RANK))
    dist.reduce_scatter_tensor(whole[:1], whole)
    assert whole[0].eq(SIZE * RANK).all()


def check_objects_barrier_and_subgroups():
    dist.all_gather_object(objects := [None] * SIZE, {"rank": "x" * RANK})
    assert objects == [{"rank": "x" * rank} for rank in RANKS]
    dist.broadcast_object_list(objects := [RANK, "é"], 1)
    dist.scatter_object_list(mine := [None], list("abc"), 0)
    dist.gather_object(mine[0], letters := [None] * SIZE if RANK == 0 else None)
    assert objects == [1, "é"] and letters in (None, list("abc"))
    time.sleep(0.2 * (RANK == 1))
    arrival = torch.tensor([time.monotonic()], dtype=torch.float64)
    dist.barrier()
    left = time.monotonic()
    dist.all_reduce(arrival, ReduceOp.MAX)
    assert left >= arrival
    group = dist.new_group([0, 2])
    if RANK != 1:
        dist.broadcast(tensor := data(RANK), 2, group)
        same(tensor, data(2))
        dist.destroy_process_group(group)


def check_async_calls_overlap():
    """Rank 0's call returns before the others begin, and they end while it is outside the library."""
    tensor = torch.ones(LARGE)
    work = dist.all_reduce(tensor, async_op=True) if RANK == 0 else None
    assert not (work and work.is_completed())
    dist.barrier(GLOO)
    if not work:
        dist.all_reduce(tensor)
    dist.barrier(GLOO)
    if work:
        assert work.get_future().then(lambda done: done.value()[0].sum()).wait() == SIZE * LARGE


def check_calls_take_effect_in_order_through_copies():
    for tensor in (torch.ones(4, 4), torch.ones(4, 4).t(), torch.ones(4, 4, dtype=torch.int16)):
        time.sleep(0.02 * RANK)
        works = [dist.all_reduce(each, async_op=True) for each in (tensor, tensor.t(), tensor)]
        dist.all_gather(outputs := [torch.zeros_like(tensor) for _ in RANKS], tensor, async_op=True)
        dist.barrier()
        assert all(each.eq(SIZE**3).all() for each in outputs) and all(work.is_completed() for work in works)


def check_a_receive_that_nobody_answers_does_not_hold_up_the_end():
    group = dist.new_group()
    work = dist.irecv(torch.ones(1), PREVIOUS, group)
    dist.barrier()
    dist.destroy_process_group(group)
    with raises(dist.DistBackendError, "revoked"):
        work.wait()


def check_a_wait_releases_the_gil():
    """The others join only when another thread of rank 0 lets them."""
    for wait in (dist.all_reduce, lambda tensor: dist.all_reduce(tensor, async_op=True).wait()):
        other = threading.Timer(0.1, dist.barrier, [GLOO])
        other.start()
        if RANK:
            other.join()
        wait(tensor := torch.ones(1))
        other.join()
        assert tensor == SIZE


def check_a_callback_may_wait_for_another_call():
    again = lambda done: dist.all_reduce(done.value()[0], async_op=True).get_future().wait()  # noqa: E731
    time.sleep(0.1 * RANK)
    assert dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).wait()[0] == SIZE**2


def check_what_is_unsupported_is_named():
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    for kind, words, call in [
        (NotImplementedError, "ReduceOp.BXOR on Float", lambda: dist.all_reduce(data(0), ReduceOp.BXOR)),
        (NotImplementedError, "only with ReduceOp.SUM", lambda: dist.all_reduce(data(0).to_sparse(), ReduceOp.MAX)),
        (NotImplementedError, "only in an all-reduce", lambda: backend.broadcast(data(0).to_sparse(), 0)),
        (ValueError, "has no rank -1", lambda: dist.group.WORLD.recv([data(0)], -1, 0)),
        (ValueError, "the tag is 2147483647", lambda: dist.send(data(0), NEXT, tag=2**31 - 1)),
        (ValueError, "needs 90", lambda: dist.all_gather_into_tensor(data(0), data(0))),
        (ValueError, "do not share 6 rows", lambda: dist.all_to_all_single(data(0), data(0), [1, 1, 1])),
        (ValueError, "the tag is -1", lambda: dist.batch_isend_irecv([dist.P2POp(dist.isend, data(0), NEXT, tag=-1)])),
    ]:
        with raises(kind, "tutti", words):
            call()
    dist.distributed_c10d._world.pg_coalesce_state.clear()
    dist.all_reduce(tensor := torch.ones(1))
    assert tensor == SIZE


def check_a_mismatch_is_an_error():
    with raises(dist.DistBackendError, "calls differ"):
        dist.all_reduce(torch.ones(1 + (RANK == 1)), group=dist.new_group())


def check_a_failure_that_nobody_waited_for_is_raised_at_the_end():
    for waits in (False, True):
        group = dist.new_group()
        dist.barrier()
        if RANK == 0:
            work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        dist.barrier()
        if RANK == 0:
            with raises(dist.DistBackendError, "destroyed"):
                work.wait() if waits else dist.destroy_process_group(group)
        dist.destroy_process_group(group)


def check_timeouts_and_abort():
    hasty, patient = dist.new_group(timeout=timedelta(seconds=2)), dist.new_group()
    if RANK != 1:
        work = dist.all_reduce(torch.ones(1), group=patient, async_op=True)
        with raises(RuntimeError, "timed out"):
            work.wait(timedelta(seconds=0.05))
        with raises(dist.DistBackendError, "no progress for 2 s", "rank 1"):
            dist.all_reduce(torch.ones(1), group=hasty)
        patient.abort()
        with raises(dist.DistBackendError, "revoked"):
            work.wait()
    dist.barrier()


def train(wrap):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(16, 301), torch.nn.Tanh(), torch.nn.Linear(301, 301), torch.nn.Linear(301, 2)]
    model = wrap(torch.nn.Sequential(*layers).double())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    torch.manual_seed(1 + RANK)
    for _ in range(8):
        optimizer.zero_grad()
        inputs = torch.randn(8, 16, dtype=torch.float64)
        (model(inputs) - inputs[:, :2]).square().mean().backward()
        optimizer.step()
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]


def assert_trains_as_with_gloo(wrap):
    ours, theirs, alone = train(lambda m: wrap(m, dist.group.WORLD)), train(lambda m: wrap(m, GLOO)), train(lambda m: m)
    # The two add three ranks' gradients in different orders.
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-13)
    assert (ours[0] - alone[0]).abs().max() > 1e-3


def check_distributed_data_parallel():
    assert_trains_as_with_gloo(
        lambda model, group: DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.1)
    )


def check_fully_sharded():
    def shard(model, group):
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=DeviceMesh.from_group(group, "cpu"))
        return model

    assert_trains_as_with_gloo(shard)


def check_the_group_can_be_made_again():
    dist.barrier()
    dist.destroy_process_group()
    for _ in range(3):
        dist.init_process_group("tutti")
        dist.all_reduce(tensor := torch.ones(1), async_op=True)
        dist.destroy_process_group()
        assert tensor == SIZE
    assert "tutti-queue\n" not in [each.read_text() for each in Path("/proc/self/task").glob("*/comm")]


run_checks(vars(torch_overlaps))
run_checks(globals())
