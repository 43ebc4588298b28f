"""The checks of test_torch.py on the simulated GPU, on each of two ranks. In each, rank 1 fails a new group."""

import ctypes
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from ranks import raises, run_checks

import tutti.torch  # noqa: F401

make_int, read_int = ctypes.PyDLL(sys.argv[1]).make_int, ctypes.CDLL(sys.argv[1]).read_int
make_int.restype, read_int.argtypes = ctypes.py_object, [ctypes.c_void_p]
dist.init_process_group("gloo")
RANK = dist.get_rank()


def item(tensor):
    return read_int(tensor.data_ptr())


def start_group():
    group = dist.new_group(backend="cpu:tutti,cuda:tutti")
    work = dist.all_reduce(tensor := make_int(1), group=group, async_op=True)
    assert work.wait(timedelta(seconds=60)) and work.is_completed() and item(tensor) == 2
    dist.barrier()
    return group, work


def fail_a_call():
    """Rank 0's call is on its stream when rank 1 aborts."""
    group, earlier = start_group()
    tensor = make_int(1)
    work = dist.all_reduce(tensor, group=group, async_op=True) if RANK == 0 else None
    dist.barrier()
    if RANK == 1:
        group.abort()
    while work and not work.is_completed():
        time.sleep(0.01)
    return group, earlier, work, tensor


def check_wait_and_later_calls_raise():
    group, earlier, work, tensor = fail_a_call()
    if work:
        assert earlier.wait() and earlier.is_success() and not work.is_success()
        with raises(RuntimeError, "rank 1 ("):
            work.get_future().wait()
        for call in (work.wait, work.wait, lambda: dist.all_reduce(tensor, group=group)):
            with raises(dist.DistBackendError, "rank 1 ("):
                call()
        item(tensor)
        dist.destroy_process_group(group)
        assert not work.is_success()


def check_a_later_call_does_not_make_a_failed_one_look_good():
    group, _, work, tensor = fail_a_call()
    if work:
        with raises(dist.DistBackendError, "rank 1 ("):
            dist.all_reduce(tensor, group=group)
        item(tensor)
        with raises(dist.DistBackendError, "rank 1 ("):
            work.wait()


def check_a_barrier_raises():
    group, _, work, _ = fail_a_call()
    if work:
        with raises(dist.DistBackendError, "rank 1 ("):
            group._get_backend(torch.device("cpu")).barrier(dist.BarrierOptions())


def check_destroying_the_group_raises():
    group, _, work, _ = fail_a_call()
    if work:
        with raises(dist.DistBackendError, "rank 1 ("):
            dist.destroy_process_group(group)


def check_an_aborted_call_has_failed():
    group, _ = start_group()
    if RANK == 0:
        work = dist.all_reduce(tensor := make_int(1), group=group, async_op=True)
        with raises(dist.DistBackendError, "timed out"):
            work.wait(timedelta(seconds=0.05))
        group.abort()
        item(tensor)
        with raises(dist.DistBackendError, "aborted before its work"):
            work.wait()
    dist.barrier()


def check_what_only_the_cpu_has_is_named():
    group, _ = start_group()
    for words, call in [
        ("tags", lambda: dist.send(make_int(1), 1 - RANK, group, tag=1)),
        ("any source", lambda: dist.recv(make_int(1), group=group)),
        ("bitwise", lambda: dist.all_reduce(make_int(1), dist.ReduceOp.BXOR, group)),
    ]:
        with raises(NotImplementedError, words, "only for CPU tensors"):
            call()
    dist.destroy_process_group(group)


def check_a_new_timeout_and_the_groups_name_reach_the_gpu():
    group, _ = start_group()
    if RANK == 0:
        group.set_timeout(timedelta(seconds=1))
        with raises(dist.DistBackendError, "no progress for 1 s", f"'group {group.group_name}'"):
            dist.all_reduce(make_int(1), group=group, async_op=True).wait(timedelta(seconds=60))
    dist.barrier()


def check_a_clean_end_is_no_failure():
    group, work = start_group()
    dist.destroy_process_group(group)
    assert work.wait() and work.is_success()


if sys.argv[2] == "read":
    run_checks(globals())
*kept, unreduced = fail_a_call()
if RANK == 0 and sys.argv[2] == "read":
    os.write(1, f"went on with {item(unreduced)}\n".encode())
