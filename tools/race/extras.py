"""Compares Tutti's all-reduce with itself: in place, in 16-bit types, in a group, and while it waits."""

from statistics import median
from typing import NamedTuple

import report
import rounds
from contestants import Tutti
from course import DISTANCES, SETTINGS, Cell, format_size

SIZES_FOR_16_BITS = (1 << 20, 16 << 20)
GROUP_CALLS, GROUP_CALL_BYTES = 100, 64
WAIT = Cell("wait", 8)  # the loop gives microseconds of CPU time per second


class Comparison(NamedTuple):
    title: str
    setting: str
    cell: Cell
    baseline: Cell
    as_rate: bool = False


def comparisons(sizes: list[int]) -> list[Comparison]:
    in_place = [
        Comparison(
            f"In place against out of place, {format_size(size)}", "shm", Cell("inplace", size), Cell("allreduce", size)
        )
        for size in sizes
    ]
    types = [
        Comparison(
            f"{name} against float32, {format_size(size)}", "shm", Cell(name, size), Cell("allreduce", size), True
        )
        for size in SIZES_FOR_16_BITS
        for name in ("bf16", "fp16")
    ]
    grouped, separate = (Cell(f"{way}{GROUP_CALLS}", GROUP_CALLS * GROUP_CALL_BYTES) for way in ("grouped", "separate"))
    title = f"A group against separate calls, {GROUP_CALLS} of {format_size(GROUP_CALL_BYTES)}"
    return [*in_place, *types, Comparison(title, "tcp", grouped, separate)]


def measure(tutti: Tutti, sizes: list[int], method: rounds.Method) -> str:
    compared = comparisons(sizes)
    launches = {name: tutti.launch(SETTINGS[name]) for name in ("shm", "tcp")}
    entries = {}
    for name, launch in launches.items():
        cells = dict.fromkeys(cell for each in compared if each.setting == name for cell in (each.baseline, each.cell))
        # By size, so that what is compared is measured at nearly the same time.
        entries[launch] = [*sorted(cells, key=lambda cell: cell.size), WAIT]
    samples = rounds.run(entries, method)
    at = max(DISTANCES, key=lambda at: sum(len(one[at]) for each in samples.values() for one in each))
    medians = {launch: rounds.medians(each, at) for launch, each in samples.items()}
    if any(set(cells) - medians[launch].keys() for launch, cells in entries.items()):
        raise rounds.RaceError(f"the CPUs were too seldom {at}; try more rounds")

    rows = []
    for each in compared:
        time, baseline = (medians[launches[each.setting]][cell] for cell in (each.cell, each.baseline))
        # Within each round, since the machine's speed changes between them.
        both = [one[at] for one in samples[launches[each.setting]] if {each.cell, each.baseline} <= one[at].keys()]
        ratio = median([one[each.cell] / one[each.baseline] for one in both] or [time / baseline])
        share = f"{1 / ratio:.0%} of the bytes per second" if each.as_rate else f"{ratio:.0%} of the time"
        rows.append([each.title, each.setting, report.format_time(time), report.format_time(baseline), share])
    for name, launch in launches.items():
        rows.append(["Waiting a second for the peer", name, "-", "-", f"{medians[launch][WAIT] / 1e6:.1%} of a core"])
    title = f"Tutti's all-reduce, malloc buffers, {at}"
    return report.markdown(title, ["Case", "Setting", "Time", "Against", "Share"], rows)
