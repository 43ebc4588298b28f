"""Checks of test_torch.py on what the backend adds to the library's calls, on each of four ranks: bitwise operators,
sparse tensors, tags, and barriers with timeouts."""

import functools
import os
import time
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from ranks import raises, run_checks
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel

import tutti.torch  # noqa: F401

dist.init_process_group("tutti", timeout=timedelta(seconds=60))
RANK, SIZE = dist.get_rank(), dist.get_world_size()
RANKS, NEXT, PREVIOUS = range(SIZE), (RANK + 1) % SIZE, (RANK - 1) % SIZE
GLOO = dist.new_group(backend="gloo")
BITWISE = [(ReduceOp.BAND, torch.bitwise_and), (ReduceOp.BOR, torch.bitwise_or), (ReduceOp.BXOR, torch.bitwise_xor)]


def finish(work):
    if work:
        work.wait()


def bits(seed, dtype, count):
    values = torch.randint(-(2**62), 2**62, [count], generator=torch.Generator().manual_seed(seed))
    return values > 0 if dtype == torch.bool else values.to(dtype)


def check_bitwise_operators():
    for op, combine in BITWISE:
        for dtype in (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
            for count in (0, 3, 20_011):
                inputs = [bits(rank, dtype, count * SIZE) for rank in RANKS]
                expected, options = functools.reduce(combine, inputs), {"op": op, "async_op": RANK % 2 == 1}
                for part in (slice(None), slice(1, None), slice(None, None, 2)):
                    finish(dist.all_reduce(tensor := inputs[RANK].clone()[part], **options))
                    assert tensor.equal(expected[part]), (op, dtype, count)
                finish(dist.reduce(tensor := inputs[RANK].clone(), 2, **options))
                assert tensor.equal(expected if RANK == 2 else inputs[RANK]), (op, dtype, count)
                finish(dist.reduce_scatter_tensor(tensor := bits(9, dtype, count), inputs[RANK], **options))
                assert tensor.equal(expected.view(SIZE, count)[RANK]), (op, dtype, count)


def check_bitwise_operators_with_several_tensors():
    inputs = [[bits(10 * rank + to, torch.int32, 9000 * to) for to in RANKS] for rank in RANKS]
    expected = [functools.reduce(torch.bitwise_xor, each) for each in zip(*inputs, strict=True)]
    dist.reduce_scatter(output := torch.empty_like(expected[RANK]), inputs[RANK], ReduceOp.BXOR)
    with dist._coalescing_manager():
        for tensor in inputs[RANK]:
            dist.all_reduce(tensor, ReduceOp.BXOR)
    assert output.equal(expected[RANK]) and all(map(torch.equal, inputs[RANK], expected))


def sparse(seed, count, dtype=torch.float32):
    """With duplicate entries, two sparse dimensions and a dense one."""
    generator = torch.Generator().manual_seed(seed)
    indices, values = (torch.randint(0, 5, shape, generator=generator) for shape in ([2, count], [count, 3]))
    return torch.sparse_coo_tensor(indices, values.to(dtype), [5, 7, 3], check_invariants=True)


def check_sparse_all_reduce():
    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int64):
        for counts in ([0] * SIZE, [9, 0, 1, 40]):
            work = dist.all_reduce(tensor := sparse(RANK, counts[RANK], dtype), async_op=RANK % 2 == 1)
            result = work.get_future().wait()[0] if work else tensor
            expected = sum(sparse(rank, counts[rank], dtype).to_dense() for rank in RANKS)
            assert tensor.is_coalesced() and tensor.to_dense().equal(expected) and result.to_dense().equal(expected)


def check_a_sparse_all_reduce_reads_its_tensor_after_earlier_calls():
    """The second form of the earlier call has its result copied into place."""
    for stride in (1, 2):
        tensor = torch.sparse_coo_tensor([[0, 1, 2]], torch.ones(3), (4,))
        if RANK == 0:
            dist.barrier(GLOO)
        earlier = dist.all_reduce(tensor._values()[::stride], async_op=True)
        work = dist.all_reduce(tensor, async_op=True)
        if RANK != 0:
            time.sleep(0.05)  # for a step that did not wait to do its harm
            dist.barrier(GLOO)
        work.wait(), earlier.wait()
        assert tensor.to_dense().tolist() == [SIZE**2, SIZE ** (3 - stride), SIZE**2, 0]


def check_a_sparse_all_reduce_in_inference_mode():
    with torch.inference_mode():
        dist.all_reduce(tensor := sparse(0, 6), async_op=True).wait()
        assert tensor.to_dense().equal(SIZE * sparse(0, 6).to_dense())


def check_a_call_with_a_future_can_also_be_waited_for():
    for _ in range(200):
        works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2)]
        futures = [work.get_future() for work in works]
        works[0].wait(), works[1].wait()
        assert [future.wait()[0].item() for future in futures] == [SIZE, SIZE]


def check_bitwise_reductions_with_different_roots_are_an_error():
    with raises(dist.DistBackendError, "disagree", "root"):
        dist.reduce(torch.ones(3, dtype=torch.int), NEXT, ReduceOp.BOR)


def check_sparse_gradients_train_as_with_gloo():
    def train(group):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Embedding(50, 4, sparse=True), torch.nn.Linear(4, 1)).double()
        model = DistributedDataParallel(layers, process_group=group) if group else layers
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(RANK)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randint(0, 50, [3 + RANK])).square().sum().backward()
            optimizer.step()
        return layers[0].weight

    ours = train(dist.group.WORLD)
    torch.testing.assert_close(ours, train(GLOO), rtol=0, atol=1e-12)
    assert (ours - train(None)).abs().max() > 1e-3


def check_calls_in_several_steps_do_not_block_and_keep_their_order():
    """Rank 0 makes all its calls, and passes a message, before the others begin."""
    mask, entries, plain = torch.full([50_000], 1 << RANK), sparse(RANK, 6), torch.ones(3)
    if RANK:
        dist.recv(torch.zeros(1), 0)
    works = [
        dist.all_reduce(mask, ReduceOp.BOR, async_op=True),
        dist.all_reduce(mask, async_op=True),
        dist.all_reduce(entries, async_op=True),
        dist.all_reduce(entries, async_op=True),
        dist.all_reduce(plain, async_op=True),
    ]
    if RANK == 0:
        assert not any(work.is_completed() for work in works)
        for peer in RANKS[1:]:
            dist.send(torch.zeros(1), peer)
    dist.all_reduce(plain)
    for work in works:
        work.wait()
    assert mask.eq(15 * SIZE).all() and plain.eq(SIZE**2).all()
    assert entries.to_dense().equal(SIZE * sum(sparse(rank, 6).to_dense() for rank in RANKS))


def check_a_callback_of_a_sparse_call_may_wait_for_another():
    again = lambda done: dist.all_reduce(done.value()[0], async_op=True).get_future().wait()  # noqa: E731
    result = dist.all_reduce(sparse(0, 6), async_op=True).get_future().then(again).wait()
    assert result[0].to_dense().equal(SIZE**2 * sparse(0, 6).to_dense())


def check_an_abort_ends_the_calls_that_are_held_back():
    group = dist.new_group()
    dist.barrier()
    if RANK == 0:
        works = [dist.all_reduce(each, group=group, async_op=True) for each in (sparse(0, 6), torch.ones(1))]
        group.abort()
        for work in works:
            with raises(dist.DistBackendError):
                work.wait()
    dist.barrier()


def check_differences_that_the_library_cannot_see_are_errors():
    odd = RANK == 2
    for is_async in (False, True):
        for tensor, op, words in [
            (torch.ones(2, dtype=torch.int32), ReduceOp.BOR if odd else ReduceOp.BAND, "operator"),
            (torch.ones(2, dtype=torch.int32).view(torch.int64 if odd else torch.int32), ReduceOp.BOR, "type"),
            (torch.ones(3 + odd).to_sparse(), ReduceOp.SUM, "shape"),
        ]:
            with raises(dist.DistBackendError, "calls differ in 'default_pg'", "ranks 0, 2", words):
                finish(dist.all_reduce(tensor, op, async_op=is_async))


def check_tags_match_in_any_order():
    for count in (1, 100_000):
        sends = [dist.isend(torch.full([count], 10.0 * RANK + tag), NEXT, tag=tag) for tag in (1, 0, 2, 1)]
        for tag in (2, 1, 1, 0):
            dist.recv(tensor := torch.empty(count, 2)[:, 0] if tag == 2 else torch.empty(count), PREVIOUS, tag=tag)
            assert tensor.eq(10 * PREVIOUS + tag).all()
        for work in sends:
            work.wait()


def check_a_receive_from_any_source_gives_the_rank_in_the_job():
    group = dist.new_group([1, 2, 3])
    if RANK == 1:
        early = dist.irecv(late := torch.zeros(1), group=group, tag=5)
        with raises(RuntimeError, "no source until"):
            early._source_rank()
        found = {dist.recv(tensor := torch.zeros(1), group=group, tag=4): int(tensor) for _ in range(2)}
        assert found == {2: 2, 3: 3}
    elif RANK:
        dist.send(torch.tensor([float(RANK)]), 1, group, tag=4)
    dist.barrier()
    if RANK == 3:
        dist.send_object_list(["é"], 1, group)
        dist.send(torch.tensor([7.0]), 1, group, tag=5)
    if RANK == 1:
        assert dist.recv_object_list(objects := [None], 3, group) == 3 and objects == ["é"]
        assert early.get_future().wait()[0] == late == 7 and early._source_rank() == 2


def check_a_call_that_nobody_waits_for_ends_and_frees_its_tensor():
    for count in (1, 1 << 20):
        dist.isend(sent := torch.full([count], float(RANK)), NEXT)
        dist.all_reduce(reduced := torch.ones(count), async_op=True)
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in (sent, reduced)]
        del sent, reduced
        dist.recv(tensor := torch.empty(count), PREVIOUS)
        assert tensor.eq(PREVIOUS).all()
        deadline, remaining = time.monotonic() + 30, torch.ones(1)
        while remaining:
            assert time.monotonic() < deadline
            dist.all_reduce(remaining.fill_(any(storage() is not None for storage in storages)))


def check_many_futures_do_not_take_a_thread_each():
    """Rank 0 asks for all its futures before the others begin."""
    threads = len(os.listdir("/proc/self/task"))
    if RANK:
        dist.barrier(GLOO)
    futures = [dist.all_reduce(torch.full([1], number), async_op=True).get_future() for number in range(100)]
    if RANK == 0:
        added = len(os.listdir("/proc/self/task")) - threads
        dist.barrier(GLOO)
    assert [future.wait()[0] for future in futures] == [SIZE * number for number in range(100)]
    assert RANK or added < 10


def check_a_monitored_barrier_names_the_missing_ranks_on_every_rank():
    group = dist.new_group([1, 2, 3], group_desc="workers")
    dist.monitored_barrier()
    if RANK == 1:
        dist.monitored_barrier(group)
        with raises(dist.DistBackendError, "ranks 2, 3 did not reach the monitored barrier of 'workers (group"):
            dist.monitored_barrier(group, timedelta(milliseconds=50))
    elif RANK:
        dist.monitored_barrier(group)
    dist.barrier()
    if RANK > 1:
        with raises(dist.DistBackendError, "ranks 2, 3 did not reach"):
            dist.monitored_barrier(group, timedelta(milliseconds=50))
    if RANK:
        dist.monitored_barrier(group, timedelta(seconds=60), wait_all_ranks=True)


def check_a_monitored_barrier_waits_for_every_rank():
    for late in (0, 3):
        if late == RANK:
            time.sleep(0.1)
            os.mkdir(f"arrived{late}")
        dist.monitored_barrier()
        assert os.path.isdir(f"arrived{late}")


def barrier_within(seconds, group, is_async):
    options = dist.BarrierOptions()
    options.timeout, options.asyncOp = timedelta(seconds=seconds), is_async
    finish(group.barrier(options))


def check_timeouts_can_be_changed():
    """Ranks 0 and 2 each wait in a pair of their own, to save time."""
    pair, _ = dist.new_subgroups(2)
    other, _ = dist.new_subgroups(2)
    other.set_timeout(timedelta(seconds=1))
    if RANK % 2:
        time.sleep(1.5)
    barrier_within(60, other, is_async=RANK < 2)
    if RANK % 2 == 0:
        pending = dist.all_reduce(torch.ones(1), group=other, async_op=True)
        with raises(dist.DistBackendError, "no progress for 2 s", f"rank {RANK + 1} ("):
            barrier_within(1.5, pair, is_async=RANK < 2)
        with raises(dist.DistBackendError, "no progress for 1 s", f"rank {RANK + 1} ("):
            pending.wait()
    dist.barrier()


run_checks(globals())
