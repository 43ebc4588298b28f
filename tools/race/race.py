"""Races Tutti against its peers on this machine, and prints the times as Markdown."""

import argparse
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import applications
import distance
import extras
import late
import plot
import report
import rounds
import streams
from contestants import PEERS, Contestant, Floor, OpenMpi, OpenMpi5, Tutti
from course import (
    COLLECTIVES,
    DISTANCES,
    FLOAT_BYTES,
    LARGEST_SIZE,
    SETTINGS,
    SIZES,
    SWEEP_SIZES,
    Cell,
    Distance,
    Times,
    format_size,
    parse_size,
)


def size_argument(text: str) -> int:
    if size := parse_size(text):
        return size
    raise argparse.ArgumentTypeError(f"'{text}' is not a multiple of {FLOAT_BYTES} B up to {format_size(LARGEST_SIZE)}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    add = parser.add_argument
    add(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=list(PEERS),
        help="default: all; all but ompi4 are a large download",
    )
    add("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    add("--settings", nargs="*", choices=SETTINGS, default=list(SETTINGS))
    add(
        "--late",
        nargs="*",
        type=int,
        default=late.MILLISECONDS,
        metavar="MS",
        help="also time a rank that comes this late, against Open MPI (default: %(default)s)",
    )
    add("--sizes", nargs="+", type=size_argument, help="default: 8 1K 64K 1M 16M")
    add("--rounds", type=int, default=5, help="default: %(default)s")
    add("--brief", action="store_true", help="spend less time on each cell")
    add(
        "--patience",
        type=float,
        default=0,
        metavar="SECONDS",
        help="how long each launch waits for a virtual machine's CPUs to be near, or far (default: %(default)s)",
    )
    add("--plot", type=Path, metavar="FILE.svg", help="also draw the ratios")
    add("--out", type=Path, default=Path("build"), help="the output folder (default: %(default)s)")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--sweep", action="store_true", help=f"time {len(SWEEP_SIZES)} sizes briefly, and list where Tutti is behind")
    mode("--extras", action="store_true", help="in place of the race: in-place calls, 16-bit types, groups and waiting")
    mode("--streams", action="store_true", help="likewise: TCP streams on a link that limits each flow; needs root")
    mode("--torch", action="store_true", help="likewise: PyTorch's common calls and a training step, against Gloo")
    mode("--sbcast", action="store_true", help="likewise: `tutti bcast` against sbcast on a test cluster; needs root")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not all(time >= 0 for time in (arguments.patience, *arguments.late)):
        parser.error("--late and --patience take times from 0 up")
    if arguments.plot and (
        arguments.extras or arguments.streams or arguments.torch or arguments.sbcast or not arguments.peers
    ):
        parser.error("--plot needs a race with a peer")
    if arguments.plot and not arguments.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {arguments.plot.parent}")
    arguments.sizes = list(dict.fromkeys(arguments.sizes or (SWEEP_SIZES if arguments.sweep else SIZES)))
    return arguments


def prepare(contestants: list[Contestant]) -> dict[str, str]:
    """Installs and builds them, and gives their versions."""
    subprocess.run(["tools/setup", *{each.setup_group for each in contestants}], stdout=sys.stderr, check=True)
    for contestant in contestants:
        contestant.build()
    return {each.name: each.version() for each in contestants if not isinstance(each, Floor)}


def comparable_medians(
    samples: dict[Contestant, list[rounds.Round]], cells: list[Cell], at: Distance
) -> dict[Contestant, Times]:
    """A cell counts only if Tutti and every peer that has it were timed at this distance."""
    medians = {each: rounds.medians(its_rounds, at) for each, its_rounds in samples.items()}
    rivals = [each for each in medians if each.counts_in_ratio]
    whole = [
        cell for cell in cells if all(cell in medians[one] for one in rivals if cell.collective in one.collectives)
    ]
    return {each: {cell: times[cell] for cell in whole if cell in times} for each, times in medians.items()}


def race(tutti: Tutti, arguments: argparse.Namespace, method: rounds.Method) -> None:
    cells = [Cell(name, size) for name in dict.fromkeys(arguments.collectives) for size in arguments.sizes]
    others = [PEERS[name](tutti.out) for name in dict.fromkeys(arguments.peers)] + [Floor(tutti.out)]
    contestants = [each for each in (tutti, *others) if set(each.collectives) & set(arguments.collectives)]
    versions = prepare(contestants)

    heats = {
        setting.title: {each: launch for each in contestants if (launch := each.launch(setting))}
        for setting in (SETTINGS[name] for name in arguments.settings)
    }
    entries = {
        launch: [cell for cell in cells if cell.collective in each.collectives]
        for heat in heats.values()
        for each, launch in heat.items()
    }
    samples = rounds.run(entries, method)

    print(
        report.preamble(versions, method.rounds, *report.RACE_LEGEND),
        f"- Distances: {distance.describe(samples)}",
        sep="\n",
    )
    ratios_by_title = {}
    for (setting, heat), at in product(heats.items(), DISTANCES):
        medians = comparable_medians({each: samples[launch] for each, launch in heat.items()}, cells, at)
        if not (own := medians.pop(tutti)):
            continue
        peers = {each.name: times for each, times in medians.items() if each.counts_in_ratio}
        shown = {each.name: times for each, times in medians.items() if not each.counts_in_ratio}
        print("\n" + report.table(f"{setting}, {at}", own, peers, shown), flush=True)
        if ratios := report.ratios(own, peers):
            ratios_by_title[f"{setting}, {at}"] = ratios
    open_mpis = [each for each in contestants if type(each) in (OpenMpi, OpenMpi5)]
    if arguments.late and open_mpis and not arguments.sweep:
        print("\n" + late.measure(tutti, open_mpis, arguments.late, method))
    if ratios_by_title:
        print("\n" + report.cells_behind(ratios_by_title))
    if arguments.plot:
        if not ratios_by_title:
            raise rounds.RaceError("nothing to plot: these peers have none of these settings and collectives")
        arguments.plot.write_text(plot.draw(ratios_by_title))


def main() -> None:
    arguments = parse_arguments()
    tutti = Tutti(arguments.out.absolute())
    pace: rounds.Pace = "brief" if arguments.sweep or arguments.brief else "full"
    method = rounds.Method(arguments.rounds, distance.choose_pairs(), arguments.patience, pace)
    if arguments.extras:
        preamble = report.preamble(prepare([tutti]), method.rounds)
        print(preamble, extras.measure(tutti, arguments.sizes, method), sep="\n\n")
    elif arguments.streams:
        subprocess.run(["tools/setup", "test"], stdout=sys.stderr, check=True)
        print(report.preamble(prepare([tutti]), method.rounds), streams.measure(tutti, method), sep="\n\n")
    elif arguments.torch or arguments.sbcast:
        subprocess.run(["tools/setup", "integration"], stdout=sys.stderr, check=True)
        prepare([tutti])
        os.sched_setaffinity(0, method.pairs[0])
        contest = applications.race_gloo if arguments.torch else applications.race_sbcast
        print(report.describe_machine(), contest(tutti.out, arguments.rounds), sep="\n\n")
    else:
        race(tutti, arguments, method)


if __name__ == "__main__":
    try:
        main()
    except (rounds.RaceError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit("bench: interrupted")
