"""Runs timing loops in interleaved rounds."""

import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from statistics import median
from typing import Literal

from course import DISTANCES, Cell, Distance, Times

SECONDS_PER_CELL_AT_MOST = 60

Pace = Literal["full", "brief"]


class RaceError(Exception):
    pass


@dataclass(frozen=True)
class Launch:
    """A way to start the timing loop on all ranks. Settings that come to the same launch share its times."""

    command: tuple[str, ...]
    manner: str = "malloc"


@dataclass(frozen=True)
class Method:
    rounds: int
    pairs: list[tuple[int, ...]]
    """Of CPUs."""
    patience: float = 0
    """The seconds for which each launch waits for a distance that it has too few samples of."""
    pace: Pace = "full"


Round = dict[Distance, Times]
"""It lacks the cells for which the CPUs did not come to a distance."""


@cache
def isolation() -> tuple[str, ...]:
    """Some launchers listen on every interface. Where it is allowed, they get a network that has only loopback."""
    prefix = ("unshare", "--net", "sh", "-c", 'PATH=$PATH:/usr/sbin ip link set lo up && exec "$@"', "sh")
    return () if subprocess.run([*prefix, "true"], stderr=subprocess.DEVNULL, check=False).returncode else prefix


def run_loop(launch: Launch, cells: list[Cell], method: Method, cpus: tuple[int, ...]) -> Round:
    # Libraries look at their CPUs before the loop pins them, and must see it if they are oversubscribed.
    keep_to_cpus = ["taskset", "--cpu-list", ",".join(map(str, cpus))]
    # Unlike a timeout in Python, which kills the launcher alone, this lets the launcher end its ranks.
    seconds = SECONDS_PER_CELL_AT_MOST * len(cells) + 4 * method.patience
    limit = ["timeout", "--foreground", "--verbose", "--kill-after=10", str(seconds)]
    with tempfile.NamedTemporaryFile(prefix="tutti-race-") as team_file:
        words = [
            team_file.name,
            launch.manner,
            method.pace,
            method.patience,
            *(part for cell in cells for part in cell),
        ]
        command = [*isolation(), *keep_to_cpus, *limit, *launch.command, *map(str, words)]
        loop = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=False)
    lines = [line.split() for line in loop.stdout.splitlines() if line.startswith("time ")]
    if loop.returncode or not lines:
        raise RaceError(f"{shlex.join(launch.command)} ended with status {loop.returncode}, and {len(lines)} times")
    return {
        distance: {Cell(name, int(size)): float(time) for _, name, size, at, time in lines if at == distance}
        for distance in DISTANCES
    }


def has_enough(rounds: list[Round], cells: list[Cell], method: Method) -> bool:
    """Each cell should be timed at both distances in most of the rounds."""
    return all(sum(cell in each[at] for each in rounds) > method.rounds // 2 for cell in cells for at in DISTANCES)


def run(entries: dict[Launch, list[Cell]], method: Method) -> dict[Launch, list[Round]]:
    """The launches take turns, in changing order, so that a slow spell costs all of them alike."""
    samples: dict[Launch, list[Round]] = defaultdict(list)
    for number in range(1, method.rounds + 1):
        print(f"round {number} of {method.rounds}", file=sys.stderr)
        for launch in entries if number % 2 else reversed(entries):
            its_method = replace(method, patience=0) if has_enough(samples[launch], entries[launch], method) else method
            samples[launch] += (run_loop(launch, entries[launch], its_method, cpus) for cpus in method.pairs)
    return samples


def medians(rounds: list[Round], distance: Distance) -> Times:
    samples = defaultdict(list)
    for each in rounds:
        for cell, time in each[distance].items():
            samples[cell].append(time)
    return {cell: median(times) for cell, times in samples.items()}
