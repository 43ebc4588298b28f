"""Checks of test_torch.py on groups and PyTorch's tools for them, on each of four ranks."""

import contextlib
import os
import types
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from ranks import raises, run_checks
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

import tutti.torch  # noqa: F401

dist.init_process_group("tutti", timeout=timedelta(seconds=60))
RANK, SIZE = dist.get_rank(), dist.get_world_size()
del os.environ["RANK"]  # from which the library could guess a rank's number in the job by itself
CPU, CUDA = torch.device("cpu"), torch.device("cuda")
IS_RECENT = torch.__version__ >= "2.14"


def members(group):
    """By a call on the group, whose backend for the CPU must be Tutti."""
    assert group._get_backend(CPU).name() == "tutti"
    group._allgather_base(found := torch.empty(group.size()), torch.tensor([float(RANK)])).wait()
    return found.int().tolist()


def check_errors_name_the_group_and_the_ranks_in_the_job():
    named = dist.new_group([1, 3], group_desc="odd ones")
    plain = dist.new_group([0, 2])
    group, title, peer = (named, "'odd ones (group 1)'", 3) if RANK % 2 else (plain, "'group 2'", 2)
    dist.barrier()
    if RANK < 2:
        group.set_timeout(timedelta(seconds=1))
        with raises(dist.DistBackendError, f"tutti: rank {RANK} (", title, f"held up by rank {peer} (", "pid"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()


def check_a_group_that_cannot_be_created_is_named():
    if RANK == 1:
        with raises(dist.DistBackendError, "cannot create 'lonely (group 3)': rank 3 of the job did not come"):
            dist.new_group([1, 3], timedelta(seconds=1), group_desc="lonely")
    else:
        dist.new_group([1])
    dist.barrier()


def check_sequence_numbers_count_the_collectives():
    group = dist.new_group()
    if not IS_RECENT:
        group._set_sequence_number_for_group()
    assert group._get_sequence_number_for_group() == 0
    dist.all_reduce(torch.ones(1), group=group)
    if RANK < 2:
        (dist.send, dist.recv)[RANK](torch.ones(1), 1 - RANK, group)
    dist.barrier(group, async_op=True).wait()
    assert group._get_sequence_number_for_group() == 2


def check_the_profiler_sees_each_call_with_its_inputs():
    one, many, peer = torch.ones(2, 3), torch.ones(2 * SIZE, 3), RANK ^ 1
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(one)
        dist.all_reduce(one.to_sparse(), async_op=True).wait()
        dist.all_gather_into_tensor(many, one, async_op=True).wait()
        dist.reduce_scatter_tensor(one, many)
        dist.all_to_all_single(many.clone(), many)
        for work in [dist.isend(one, peer), dist.irecv(one.clone(), peer)]:
            work.wait()
        dist.batch_isend_irecv([dist.P2POp(dist.isend, one, peer), dist.P2POp(dist.irecv, one.clone(), peer)])[0].wait()
        dist.barrier()
        dist.monitored_barrier()
    events = sorted((each for each in profile.events() if "tutti:" in each.name), key=lambda e: e.time_range.start)
    small, large = [[2, 3]], [[2 * SIZE, 3]]
    assert [(each.name.removeprefix("tutti:"), each.input_shapes) for each in events] == [
        *[(name, small) for name in ("all_reduce", "sparse_all_reduce", "all_gather")],
        *[(name, large) for name in ("reduce_scatter", "all_to_all")],
        *[(name, small) for name in ("send", "recv")],
        *[(name, []) for name in ("coalesced", "barrier", "monitored_barrier")],
    ], events


def check_split_group():
    half = dist.split_group(split_ranks=[[2, 0], [1, 3]], group_desc="half")
    expected = [1, 3] if RANK % 2 else [2, 0] if IS_RECENT else [0, 2]
    assert members(half) == dist.get_process_group_ranks(half) == expected and half.group_desc == "half"
    dist.broadcast(tensor := torch.tensor([RANK]), expected[1], half)
    assert tensor == expected[1]
    if RANK % 2:  # the other ranks take no part
        last = dist.split_group(half, [[1]])
        assert members(last) == [3] if RANK == 3 else last == (dist.GroupMember.NON_GROUP_MEMBER if IS_RECENT else None)
    assert members(dist.split_group(split_ranks=[[0, 1, 2, 3]])) == members(dist.new_group()) == [0, 1, 2, 3]
    for parts in ([], [[]], [[0, 4]], [[0, 1], [1, 2]]):
        with raises(ValueError, "split_ranks"):
            dist.split_group(split_ranks=parts)


def check_a_groups_own_split_method():
    for _ in range(2):
        group = dist.group.WORLD.split_group([1, 2], group_name="middle", group_desc="inner")
        assert members(group) == [1, 2] if RANK in (1, 2) else group is None
    if group:
        with raises(dist.DistBackendError, "calls differ", "'inner (group middle)'", "rank 1 (", "rank 2 ("):
            group.allreduce(torch.ones(RANK)).wait()
    dist.barrier()


def check_the_debug_level_detail():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        group = dist.new_group()
        half = dist.split_group(group, [[0, 1], [2, 3]])
        model = DistributedDataParallel(torch.nn.Linear(2, 1, bias=False), process_group=group)
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)
    assert group._get_backend(CPU).wrapped_pg.name() == half._get_backend(CPU).wrapped_pg.name() == "tutti"
    model(torch.full([2], float(RANK))).backward()
    assert model.module.weight.grad.eq(1.5).all() and members(half) == [RANK & 2, RANK | 1]
    dist.all_gather_object(objects := [None] * SIZE, RANK, group)
    dist.monitored_barrier(group)
    assert objects == [0, 1, 2, 3] and half._get_sequence_number_for_group() == 1
    # The library sees the same number of elements, so only PyTorch's check can find this.
    with raises(RuntimeError, "mismatch between collectives", "TensorShape"):
        dist.all_reduce(torch.ones((2, 3) if RANK else (3, 2)), group=group)


@contextlib.contextmanager
def gloo_in_place_of_nccl():
    """A CPU build of PyTorch has no NCCL."""

    class StandIn(dist.ProcessGroupGloo):
        Options = types.SimpleNamespace

        def __init__(self, store, rank, size, options):
            super().__init__(store, rank, size)

    def create(about, options):
        return dist.ProcessGroupGloo(about.store, about.group_rank, about.group_size)

    plugins = {"NCCL": dist.Backend._BackendPlugin(create, True)} if IS_RECENT else {}
    with (
        mock.patch.dict(dist.Backend._plugins, plugins),
        mock.patch.multiple(c10d, create=True, ProcessGroupNCCL=StandIn, is_nccl_available=lambda: True),
    ):
        yield


def check_tutti_for_the_cpu_beside_another_backend():
    for backend in ("cpu:tutti,cuda:nccl", "cpu:tutti,cuda:gloo", "cpu:tutti"):
        with gloo_in_place_of_nccl():
            group = dist.new_group(backend=backend)
            half = dist.split_group(group, [[0, 1], [2, 3]])
            assert members(group) == [0, 1, 2, 3] and members(half) == [RANK & 2, RANK | 1]
            dist.broadcast_object_list(objects := [RANK], 2, group)
            dist.monitored_barrier(group)
            dist.barrier(group)
            assert objects == [2] and group.name() != "undefined"
            if RANK:
                group = dist.shrink_group([0], group)
                assert members(group) == [1, 2, 3]
            for each in (group, half):
                assert "cuda" not in backend or each._get_backend(CUDA).name() == "gloo"
                dist.destroy_process_group(each)


def check_a_group_that_is_bound_to_a_device():
    """PyTorch then treats a backend that can split as if it were NCCL."""
    gpu = torch.device("cuda", 0)
    dist.barrier()
    dist.destroy_process_group()
    with mock.patch.multiple(torch.accelerator, current_accelerator=lambda **_: gpu, device_count=lambda: 1):
        dist.init_process_group("cpu:tutti,cuda:tutti", rank=RANK, device_id=gpu)
    for group in (dist.new_group([0, 1]), dist.split_group(split_ranks=[[0, 1]])):
        assert RANK > 1 or (members(group) == [0, 1] and group.bound_device_id == gpu)
    assert members(dist.group.WORLD) == [0, 1, 2, 3]


run_checks(globals())
