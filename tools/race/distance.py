"""A virtual machine's CPUs may share a cache at one moment and not at the next, which changes times severalfold.
A median over both states can set one library's good spell against another's bad one. This compares like with like."""

from collections.abc import Iterable
from math import inf
from statistics import geometric_mean, median, quantiles
from typing import NamedTuple

import report
from course import Cell, Times
from rounds import Round, medians


class States(NamedTuple):
    """Microseconds for the CPUs to meet."""

    near: float
    border: float
    far: float
    is_mostly_near: bool


def medians_between(rounds: list[Round], low: float, high: float) -> Times:
    samples: dict[Cell, list[float]] = {}
    for each in rounds:
        for cell, distances in each.distances.items():
            if low <= min(distances) and max(distances) < high:
                samples.setdefault(cell, []).append(each.times[cell])
    return {cell: median(times) for cell, times in samples.items()}


def medians_in_state(libraries: list[list[Round]], low: float, high: float) -> list[Times]:
    """A cell counts only if every library that has it was timed in this state."""
    timed = [medians_between(rounds, low, high) for rounds in libraries]
    missing = {cell for rounds, times in zip(libraries, timed, strict=True) for cell in rounds[0].times.keys() - times}
    return [{cell: time for cell, time in times.items() if cell not in missing} for times in timed]


def describe_state(name: str, tutti: list[Round], peers: dict[str, list[Round]], low: float, high: float) -> str:
    own, *rivals = medians_in_state([tutti, *peers.values()], low, high)
    ratios = report.ratios(own, dict(zip(peers, rivals, strict=True))).values()
    return f"{name}, {geometric_mean(ratios):.2f} over {len(ratios)} cells" if ratios else f"{name}, no cell"


def find_states(libraries: Iterable[list[Round]]) -> States | None:
    """None unless the distance between the CPUs changed during the race."""
    seen = [one for rounds in libraries for each in rounds for two in each.distances.values() for one in two]
    if len(seen) < 2:
        return None
    near, *_, far = quantiles(seen, n=10)
    border = geometric_mean([near, far])
    return States(near, border, far, median(seen) < border) if far >= 2 * near else None


def comparable_medians(libraries: dict[str, list[Round]]) -> dict[str, Times]:
    """A cell keeps to the commoner state, or else to the other, if every library was timed in it."""
    chosen = {name: medians(rounds) for name, rounds in libraries.items()}
    if not (states := find_states(libraries.values())):
        return chosen
    near, far = (0, states.border), (states.border, inf)
    for low, high in (far, near) if states.is_mostly_near else (near, far):
        for name, times in zip(libraries, medians_in_state([*libraries.values()], low, high), strict=True):
            chosen[name].update(times)
    return chosen


def compare(tutti: list[Round], peers: dict[str, list[Round]]) -> str:
    if not peers or not (states := find_states((tutti, *peers.values()))):
        return ""
    near = describe_state("near", tutti, peers, 0, states.border)
    far = describe_state("far", tutti, peers, states.border, inf)
    return (
        f"\nThe CPUs were mostly {'near' if states.is_mostly_near else 'far'}, "
        f"and took from {states.near:.2f} to {states.far:.2f} us to meet. The mean of like with like: {near}; {far}."
    )
