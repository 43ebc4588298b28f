"""Runs timing loops in interleaved rounds."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from statistics import median
from typing import Literal

from course import CPUS, Cell, Times

SECONDS_PER_CELL_AT_MOST = 60

Pace = Literal["full", "brief"]


class RaceError(Exception):
    pass


@dataclass(frozen=True)
class Launch:
    """A way to start the timing loop on all ranks. Settings that come to the same launch share its times."""

    command: tuple[str, ...]
    allocator: str = "malloc"


@dataclass(frozen=True)
class Round:
    times: Times
    distances: dict[Cell, tuple[float, float]]
    """Microseconds for the ranks to meet, just before and after the cell."""


def keep_to_race_cpus() -> None:
    """Libraries look at their CPUs before the loop pins them, and must see it if they are oversubscribed."""
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < CPUS:
        raise RaceError(f"the race needs {CPUS} CPUs, and may use only {len(allowed)}")
    os.sched_setaffinity(0, allowed[:CPUS])


@cache
def isolation() -> tuple[str, ...]:
    """Some launchers listen on every interface. Where it is allowed, they get a network that has only loopback."""
    prefix = ("unshare", "--net", "sh", "-c", 'PATH=$PATH:/usr/sbin ip link set lo up && exec "$@"', "sh")
    return () if subprocess.run([*prefix, "true"], stderr=subprocess.DEVNULL, check=False).returncode else prefix


def run_loop(launch: Launch, cells: list[Cell], pace: Pace) -> Round:
    # Unlike a timeout in Python, which kills the launcher alone, this lets the launcher end its ranks.
    limit = ["timeout", "--foreground", "--verbose", "--kill-after=10", str(SECONDS_PER_CELL_AT_MOST * len(cells))]
    with tempfile.NamedTemporaryFile(prefix="tutti-race-") as team_file:
        words = [str(part) for cell in cells for part in cell]
        command = [*isolation(), *limit, *launch.command, team_file.name, launch.allocator, pace, *words]
        loop = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=False)
    results = (line.split()[1:] for line in loop.stdout.splitlines() if line.startswith("time "))
    times = {Cell(collective, int(size)): float(microseconds) for collective, size, microseconds in results}
    if loop.returncode or list(times) != cells:
        outcome = f"status {loop.returncode}, with {len(times)} of {len(cells)} times"
        raise RaceError(f"{shlex.join(launch.command)} ended with {outcome}")
    probes = (line.split()[1:] for line in loop.stdout.splitlines() if line.startswith("distance "))
    return Round(times, {Cell(name, int(size)): (float(before), float(after)) for name, size, before, after in probes})


def run(entries: dict[Launch, list[Cell]], rounds: int, pace: Pace = "full") -> dict[Launch, list[Round]]:
    """The launches take turns, in changing order, so that a slow spell costs all of them alike."""
    samples: dict[Launch, list[Round]] = defaultdict(list)
    for number in range(1, rounds + 1):
        print(f"round {number} of {rounds}", file=sys.stderr)
        for launch in entries if number % 2 else reversed(entries):
            samples[launch].append(run_loop(launch, entries[launch], pace))
    return samples


def medians(rounds: list[Round]) -> Times:
    return {cell: median(each.times[cell] for each in rounds) for cell in rounds[0].times}
