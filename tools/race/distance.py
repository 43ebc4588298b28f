"""Chooses the CPUs. Two are "near" if they share a cache, and "far" if not. On bare metal that takes two pairs. A
virtual machine's one pair may be near at one moment and far at the next, so the timing loop probes it."""

import os
from pathlib import Path
from statistics import median

import rounds
from course import CPUS, DISTANCES, TRIP


def sharers(cpu: int, level: int) -> str:
    """Names the CPUs that share the first (0) or the last (-1) cache with this one."""
    lists = sorted(Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("index*/shared_cpu_list"))
    return lists[level].read_text() if lists else str(cpu)


def choose_pairs() -> list[tuple[int, ...]]:
    """Gives the pair that shares a cache first."""
    first, *others = sorted(os.sched_getaffinity(0))
    if not others:
        raise rounds.RaceError(f"the race needs {CPUS} CPUs, and may use only 1")
    other_cores = [cpu for cpu in others if sharers(cpu, 0) != sharers(first, 0)] or others
    by_sharing = {sharers(cpu, -1) != sharers(first, -1): cpu for cpu in reversed(other_cores)}
    return [(first, cpu) for _, cpu in sorted(by_sharing.items())]


def describe(samples: dict[rounds.Launch, list[rounds.Round]]) -> str:
    every_round = [each for its_rounds in samples.values() for each in its_rounds]
    trips = {at: [each[at][TRIP] for each in every_round if TRIP in each[at]] for at in DISTANCES}
    return "; ".join(
        f"{at}, with a cache line's round trip of {median(seen) * 1000:.0f} ns" if seen else f"{at}, never seen"
        for at, seen in trips.items()
    )
