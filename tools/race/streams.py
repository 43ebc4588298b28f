"""Times a large all-reduce between two network namespaces, whose link limits each TCP flow as a cloud's does."""

import subprocess
import sys
from statistics import median

import report
import rounds
from contestants import Tutti
from course import Cell, format_size

CELL = Cell("allreduce", 16 << 20)
MEGABITS_PER_FLOW = 2000


def measure(tutti: Tutti, method: rounds.Method) -> str:
    if subprocess.run(["unshare", "--net", "true"], stdout=sys.stderr, check=False).returncode:
        raise rounds.RaceError("--streams needs the right to make network namespaces")
    command = ("tools/race/with_capped_flows.sh", str(MEGABITS_PER_FLOW), str(tutti.program))
    launches = {
        streams or "The default": rounds.Launch(
            ("env", *([f"TUTTI_SOCKET_STREAMS={streams}"] * bool(streams)), *command)
        )
        for streams in ("1", "2", "", "8")
    }
    samples = rounds.run({launch: [CELL] for launch in launches.values()}, method)
    rows = []
    for name, launch in launches.items():
        time = median(times[CELL] for each in samples[launch] for times in each.values() if CELL in times)
        rows.append([name, report.format_time(time), f"{8 * CELL.size / time:.0f}"])
    title = f"An all-reduce of {format_size(CELL.size)}, with {MEGABITS_PER_FLOW} Mbit/s for each flow"
    return report.markdown(title, ["Streams", "Time", "Mbit/s in each direction"], rows)
