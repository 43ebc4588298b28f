"""Races Tutti against its peers on this machine, and prints the times as Markdown."""

import argparse
import subprocess
import sys
from pathlib import Path

import applications
import distance
import extras
import plot
import report
import rounds
from contestants import PEERS, Contestant, Floor, Tutti
from course import COLLECTIVES, FLOAT_BYTES, LARGEST_SIZE, SETTINGS, SIZES, SWEEP_SIZES, Cell, format_size, parse_size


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
    add("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    add("--sizes", nargs="+", type=size_argument, help="default: 8 1K 64K 1M 16M")
    add("--rounds", type=int, default=5, help="default: %(default)s")
    add("--plot", type=Path, metavar="FILE.svg", help="also draw the ratios")
    add("--out", type=Path, default=Path("build"), help="the output folder (default: %(default)s)")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--sweep", action="store_true", help=f"time {len(SWEEP_SIZES)} sizes briefly, and list where Tutti is behind")
    mode("--extras", action="store_true", help="in place of the race: in-place calls, 16-bit types, groups and waiting")
    mode("--torch", action="store_true", help="likewise: PyTorch's all-reduce and a training step, against Gloo")
    mode("--sbcast", action="store_true", help="likewise: `tutti bcast` against sbcast on a test cluster; needs root")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.plot and (arguments.extras or arguments.torch or arguments.sbcast or not arguments.peers):
        parser.error("--plot needs a race with a peer")
    if arguments.plot and not arguments.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {arguments.plot.parent}")
    arguments.sizes = list(dict.fromkeys(arguments.sizes or (SWEEP_SIZES if arguments.sweep else SIZES)))
    return arguments


def prepare(contestants: list[Contestant], round_count: int, *legend: str) -> str:
    """Installs and builds them, and gives the report's preamble."""
    subprocess.run(["tools/setup", *{each.setup_group for each in contestants}], stdout=sys.stderr, check=True)
    for contestant in contestants:
        contestant.build()
    versions = {each.name: each.version() for each in contestants if not isinstance(each, Floor)}
    preamble = report.preamble(versions, round_count, *legend)
    rounds.keep_to_race_cpus()
    return preamble


def race(tutti: Tutti, arguments: argparse.Namespace) -> None:
    cells = [Cell(name, size) for name in dict.fromkeys(arguments.collectives) for size in arguments.sizes]
    others = [PEERS[name](tutti.out) for name in dict.fromkeys(arguments.peers)] + [Floor(tutti.out)]
    contestants = [each for each in (tutti, *others) if set(each.collectives) & set(arguments.collectives)]
    preamble = prepare(contestants, arguments.rounds, *report.RACE_LEGEND)

    heats = {
        setting.title: {each: launch for each in contestants if (launch := each.launch(setting))}
        for setting in (SETTINGS[name] for name in arguments.settings)
    }
    entries = {
        launch: [cell for cell in cells if cell.collective in each.collectives]
        for heat in heats.values()
        for each, launch in heat.items()
    }
    samples = rounds.run(entries, arguments.rounds, "brief" if arguments.sweep else "full")

    print(preamble)
    ratios_by_title = {}
    for title, heat in heats.items():
        by_name = {each.name: samples[launch] for each, launch in heat.items()}
        peers = distance.comparable_medians(by_name)
        own, floor = peers.pop(Tutti.name), peers.pop(Floor.name, None)
        like_with_like = distance.compare(by_name[Tutti.name], {name: by_name[name] for name in peers})
        print("\n" + report.table(title, own, peers, floor) + like_with_like)
        if ratios := report.ratios(own, peers):
            ratios_by_title[title] = ratios
    if arguments.sweep and ratios_by_title:
        print("\n" + report.cells_behind(ratios_by_title))
    if arguments.plot:
        if not ratios_by_title:
            raise rounds.RaceError("nothing to plot: these peers have none of these settings and collectives")
        arguments.plot.write_text(plot.draw(ratios_by_title))


def main() -> None:
    arguments = parse_arguments()
    tutti = Tutti(arguments.out.absolute())
    if arguments.extras:
        preamble = prepare([tutti], arguments.rounds)
        print(preamble, extras.measure(tutti, arguments.sizes, arguments.rounds), sep="\n\n")
    elif arguments.torch or arguments.sbcast:
        subprocess.run(["tools/setup", "integration"], stdout=sys.stderr, check=True)
        prepare([tutti], arguments.rounds)
        contest = applications.race_gloo if arguments.torch else applications.race_sbcast
        print(report.describe_machine(), contest(tutti.out, arguments.rounds), sep="\n\n")
    else:
        race(tutti, arguments)


if __name__ == "__main__":
    try:
        main()
    except (rounds.RaceError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit("bench: interrupted")
