"""Races Tutti against its peers on this machine, and prints the times as Markdown."""

import argparse
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import report
from contestants import PEERS, Contestant, Launch, Tutti
from course import COLLECTIVES, LARGEST_SIZE, SETTINGS, SIZES, Cell, format_size, parse_size

SECONDS_PER_CELL_AT_MOST = 60


class RaceError(Exception):
    pass


def size_argument(text: str) -> int:
    if size := parse_size(text):
        return size
    raise argparse.ArgumentTypeError(f"'{text}' is not a multiple of {SIZES[0]} B up to {format_size(LARGEST_SIZE)}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--sizes", nargs="+", type=size_argument, default=SIZES, help="default: 8 1K 64K 1M 16M")
    parser.add_argument("--rounds", type=int, default=7, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("build"), help="the output folder (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def run_loop(launch: Launch, cells: list[Cell]) -> report.Times:
    # Unlike a timeout in Python, which kills the launcher alone, this lets the launcher end its ranks.
    limit = ["timeout", "--foreground", "--verbose", "--kill-after=10", str(SECONDS_PER_CELL_AT_MOST * len(cells))]
    with tempfile.NamedTemporaryFile(prefix="tutti-race-") as team_file:
        command = [*launch.command, team_file.name, launch.allocator, *(str(part) for cell in cells for part in cell)]
        loop = subprocess.run(limit + command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=False)
    results = (line.split()[1:] for line in loop.stdout.splitlines() if line.startswith("time "))
    times = {Cell(collective, int(size)): float(microseconds) for collective, size, microseconds in results}
    if loop.returncode or list(times) != cells:
        outcome = f"status {loop.returncode}, with {len(times)} of {len(cells)} times"
        raise RaceError(f"{shlex.join(launch.command)} ended with {outcome}")
    return times


def race(launches: list[Launch], cells: list[Cell], rounds: int) -> dict[Launch, report.Times]:
    """Gives the medians. The launches take turns, in changing order, so that a slow spell costs all of them alike."""
    samples: dict[Launch, list[report.Times]] = defaultdict(list)
    for number in range(1, rounds + 1):
        print(f"round {number} of {rounds}", file=sys.stderr)
        for launch in launches if number % 2 else reversed(launches):
            samples[launch].append(run_loop(launch, cells))
    return {launch: {cell: median(run[cell] for run in runs) for cell in cells} for launch, runs in samples.items()}


def main() -> None:
    arguments = parse_arguments()
    cells = list(dict.fromkeys(Cell(name, size) for name in arguments.collectives for size in arguments.sizes))
    out = arguments.out.absolute()
    contestants: list[Contestant] = [Tutti(out), *(peer(out) for peer in PEERS)]
    for contestant in contestants:
        contestant.build()

    heats = {
        setting: {each.name: launch for each in contestants if (launch := each.launch(setting))}
        for setting in (SETTINGS[name] for name in arguments.settings)
    }
    launches = list(dict.fromkeys(launch for heat in heats.values() for launch in heat.values()))
    medians = race(launches, cells, arguments.rounds)

    print(report.preamble({each.name: each.version() for each in contestants}, arguments.rounds))
    for setting, heat in heats.items():
        peers = {name: medians[launch] for name, launch in heat.items() if name != Tutti.name}
        print("\n" + report.table(setting.title, medians[heat[Tutti.name]], peers))


if __name__ == "__main__":
    try:
        main()
    except (RaceError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit("bench: interrupted")
