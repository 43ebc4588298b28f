"""Checks of test_torch.py on shrinking and growing. Each is a job of its own, in forked processes."""

import functools
import multiprocessing
import os
import signal
import time
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from ranks import raises, run_checks
from torch.distributed.distributed_c10d import SHRINK_ABORT

import tutti.torch
from tutti.torch import failed_ranks, grow_group, join_group

FORK = multiprocessing.get_context("fork")


def job(ranks, spares=0, killed=(), seconds=60, level=dist.DebugLevel.OFF):
    """The function gets a process's number and the store. The first processes are in the default group already."""

    def decorate(function):
        def run_process(number):
            signal.alarm(100)
            dist.set_debug_level(level)
            os.chdir(function.__name__)
            store = dist.FileStore("store")
            if number < ranks:
                timeout = timedelta(seconds=seconds)
                dist.init_process_group("tutti", store=store, rank=number, world_size=ranks, timeout=timeout)
            function(number, store)

        @functools.wraps(function)
        def check():
            os.mkdir(function.__name__)
            processes = [FORK.Process(target=run_process, args=[number]) for number in range(ranks + spares)]
            for process in processes:
                process.start()
            while None in (statuses := [process.exitcode for process in processes]) and 1 not in statuses:
                time.sleep(0.01)
            for process in processes:
                process.kill()
            assert statuses == [-signal.SIGKILL * (number in killed) for number in range(ranks + spares)], statuses

        return check

    return decorate


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def members(number, group=None):
    dist.all_gather_into_tensor(found := torch.empty(dist.get_world_size(group)), torch.full([1], 1.0 * number), group)
    return found.int().tolist()


def lose(victim, number, group=None):
    """Gives the group of the survivors."""
    rank = members(number, group).index(victim)
    meet(number, group)
    if number == victim:
        die()
    with raises(RuntimeError):
        members(number, group)
    assert failed_ranks(group) == [rank]
    return dist.shrink_group([rank], group, SHRINK_ABORT)


def grow_by_one(store):
    while not grow_group(store, 1):
        time.sleep(0.01)


def meet(number, group):
    """Outside the library, since a death may fail a call that a slower rank is still in."""
    name = f"meeting of {dist.get_world_size(group)}"
    os.makedirs(f"{name}/{number}")
    while len(os.listdir(name)) < dist.get_world_size(group):
        time.sleep(0.01)


@job(ranks=4, killed=(0, 2))
def check_the_default_group_shrinks_twice(number, store):
    assert failed_ranks() == []
    dist.new_group([1, 3])
    assert lose(0, number) is dist.group.WORLD and dist.get_rank() == number - 1
    lose(2, number)
    assert members(number) == members(number, dist.new_group()) == [1, 3]
    assert dist.get_process_group_ranks(dist.group.WORLD) == [0, 1] and dist.get_backend() == "tutti"
    assert tutti.torch.extension.timeout_of(dist.group.WORLD._get_backend(torch.device("cpu"))) == 60
    with raises(dist.DistBackendError, "calls differ", "'default_pg'", "rank 0 (", "rank 1 ("):
        dist.all_reduce(torch.ones(number))


@job(ranks=4, killed=(2,))
def check_a_subgroup_shrinks(number, store):
    group = dist.new_group([1, 2, 3], group_desc="workers")
    if number == 0:
        return store.wait(["done"])
    group = lose(2, number, group)
    assert members(number, group) == dist.get_process_group_ranks(group) == [1, 3]
    dist.broadcast(tensor := torch.tensor([number]), 3, group)
    assert tensor == 3
    with raises(dist.DistBackendError, "calls differ", "'workers (", "rank 1 (", "rank 3 ("):
        dist.all_reduce(torch.ones(number), group=group)
    return store.set("done", "yes")


@job(ranks=3, spares=1, killed=(1,), level=dist.DebugLevel.DETAIL)
def check_recovery_at_the_debug_level_detail(number, store):
    if number == 3:
        join_group(store)
    else:
        if number == 1:
            store.wait(["ready0", "ready2"])
            die()
        store.set(f"ready{number}", "yes")
        while not failed_ranks():  # in a call, PyTorch's check through Gloo could wait for its whole timeout
            time.sleep(0.01)
        dist.shrink_group([1], shrink_flags=SHRINK_ABORT)
        grow_by_one(store)
    assert members(number) == [0, 2, 3] and dist.group.WORLD._get_backend(torch.device("cpu")).wrapped_pg
    dist.barrier()


@job(ranks=3)
def check_a_rank_that_misses_a_monitored_barrier_can_be_left_out(number, store):
    if number == 1:
        return store.wait(["done"])
    dist.send(torch.ones(1), 0) if number else dist.recv(torch.ones(1), 2)
    with raises(dist.DistBackendError, "did not reach"):
        dist.monitored_barrier(timeout=timedelta(milliseconds=100))
    dist.shrink_group([1])
    assert members(number) == [0, 2]
    return store.set("done", "yes")


@job(ranks=2, spares=4)
def check_the_group_grows_by_those_who_wait(number, store):
    """Process 2 gives up before the job asks. Two of the next three are taken at first, and then the last."""
    if number < 2:
        assert grow_group(store, 9) == 0
        store.set(f"asked{number}", "yes")
        while store.add("tutti/tickets/drawn", 0) < 4:
            time.sleep(0.01)
        assert grow_group(store, 0) == 0 and grow_group(store, 2) == 2 and dist.get_rank() == number
    elif number == 2:
        store.wait(["asked0", "asked1"])
        with raises(dist.DistStoreError, "no job called grow_group"):
            join_group(store, timedelta(milliseconds=1))
        return store.set("gave up", "yes")
    else:
        store.wait(["gave up"])
        join_group(store)
    if dist.get_world_size() == 4:
        assert grow_group(store, 2) == 1
    assert sorted(members(number, dist.new_group())) == [0, 1, 3, 4, 5]
    return dist.destroy_process_group()


@job(ranks=2, spares=2, killed=(2,), seconds=3)
def check_a_grow_can_be_tried_again_if_a_newcomer_has_died(number, store):
    if number == 2:
        dist.FileStore.wait = lambda *_: die()
    if number == 3:
        store.wait(["failed"])
    if number >= 2:
        join_group(store)
    else:
        with raises(dist.DistBackendError, "never came: 2"):
            grow_by_one(store)
        store.set("failed", "yes")
        assert members(number) == [0, 1]
        grow_by_one(store)
    assert members(number) == [0, 1, 3]
    dist.destroy_process_group()


@job(ranks=2, spares=1)
def check_an_old_groups_failure_does_not_stop_a_grow(number, store):
    if number == 2:
        join_group(store)
    else:
        group = dist.new_group()
        if number == 0:
            dist.isend(torch.ones(1 << 20), 1, group, tag=1)
        dist.barrier()
        if number == 1:
            dist.destroy_process_group(group)
        with warnings.catch_warnings(record=True) as caught:
            grow_by_one(store)
        assert ["nobody waited for" in str(each.message) for each in caught] == [True] * (number == 0)
    assert members(number) == [0, 1, 2]
    dist.destroy_process_group()


@job(ranks=1, spares=1)
def check_wrong_uses_are_named(number, store):
    if number:
        for call in (failed_ranks, lambda: grow_group(store, 1)):
            with raises(ValueError, "not in that group"):
                call()
        return
    for words, call in [
        ("does not have the backend", lambda: failed_ranks(dist.new_group(backend="gloo"))),
        ("asked for -1 ranks", lambda: grow_group(store, -1)),
        ("no default group yet", lambda: join_group(store)),
    ]:
        with raises(ValueError, words):
            call()


run_checks(globals())
