"""Times a rank that comes late, against Open MPI, whose waiting rank never stops polling."""

from collections.abc import Sequence
from itertools import product

import report
import rounds
from contestants import Contestant, Tutti
from course import DISTANCES, SETTINGS, Cell, Setting, format_size

MILLISECONDS = [0, 1, 5, 20, 30, 100]
BYTES = 64 << 10
WAYS = ("sleep", "compute")
LATE_SETTINGS = {
    "Shared memory": SETTINGS["shm"],
    "Host queue": Setting("", "shm", queued=True),
    "TCP": SETTINGS["tcp"],
}


def measure(tutti: Tutti, peers: Sequence[Contestant], waits: list[int], method: rounds.Method) -> str:
    cells = {(way, wait): Cell(f"{way}{wait}", BYTES) for way, wait in product(WAYS, dict.fromkeys(waits))}
    heats = {
        name: [launch for each in (tutti, *peers) if (launch := each.launch(setting))]
        for name, setting in LATE_SETTINGS.items()
    }
    entries = {launch: list(cells.values()) for heat in heats.values() for launch in heat}
    samples = rounds.run(entries, method)
    rows = []
    for (name, heat), at, ((way, wait), cell) in product(heats.items(), DISTANCES, cells.items()):
        times = [each[cell] for launch in heat if cell in (each := rounds.medians(samples[launch], at))]
        if len(times) == len(heat):
            share = f"{times[0] / min(times[1:]):.2f}"
            rows.append([name, at, f"{way}s {wait} ms", *map(report.format_time, times), share])
    title = f"A late rank's all-reduces of {format_size(BYTES)} and 8 B"
    heading = ["Setting", "CPUs", "The rank", "Tutti", *(each.name for each in peers), "Tutti's time over the best"]
    return report.markdown(title, heading, rows)
