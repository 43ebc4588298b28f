"""Times Tutti on a model of a 400 Gbit/s fabric with 5 us of latency, and prints each case beside what is asked of it.

A small call is given in one-way latencies, and a large one as a share of the busiest device's line rate. The rows
want an idle machine, and take about 25 s each at line rate. The exit status is 1 unless all rows hold.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fabric_job import EXCHANGE, MIB, PLUGIN, SIMULATOR, JobError, Machine, Outcome, place_ranks

LATENCY_US, BYTES_PER_LATENCY = 25_000, 250_000
RAILS_ONLY = {"MODEL_NET_RAILS": "1", "NCCL_CROSS_NIC": "0"}
RANKS_ON_A_HOST, LARGE_JOB, MEMORY_LIMIT = 4, 1024, 512 * MIB


@dataclass(frozen=True)
class Row:
    name: str
    collective: str
    hosts: tuple[int, ...]  # the ranks on each
    size: int
    asked: float
    datatype: str = "float"
    dealt: bool = False
    settings: dict[str, str] = field(default_factory=dict)

    @property
    def devices(self) -> int:
        return max(self.hosts)

    @property
    def title(self) -> str:
        return f"{self.name}, {'+'.join(map(str, self.hosts))}"

    def least_bytes(self) -> float:
        """What the busiest device must send or receive, if none has failed."""
        away = 1 - 1 / len(self.hosts)
        foreign = 1 - min(self.hosts) / sum(self.hosts)
        per_host = {
            "all_reduce": 2 * away,
            "all_gather": foreign,
            "reduce_scatter": foreign,
            "alltoall": away * self.hosts[0],
        }
        return self.size * per_host.get(self.collective, 1) / self.devices


THREE = (4, 4, 4)
ROWS = [
    Row("small all-reduce", "all_reduce", (1, 1), 8, 1.3),
    Row("small all-reduce", "all_reduce", THREE, 8, 2.4),
    Row("send and receive", "sendrecv", (1, 1), 16 * MIB, 0.85),
    Row("all-reduce", "all_reduce", (4, 4), 32 * MIB, 0.8),
    Row("all-reduce, rails only", "all_reduce", (4, 4), 32 * MIB, 0.8, settings=RAILS_ONLY),
    Row("all-reduce", "all_reduce", THREE, 32 * MIB, 0.8),
    Row("all-reduce, bfloat16", "all_reduce", THREE, 32 * MIB, 0.8, "bfloat16"),
    Row("all-reduce, NCCL_ALGO=Ring", "all_reduce", THREE, 32 * MIB, 0.8, settings={"NCCL_ALGO": "Ring"}),
    Row("all-reduce, uneven hosts", "all_reduce", (4, 4, 3), 32 * MIB, 0.6),
    Row("all-gather", "all_gather", THREE, 48 * MIB, 0.8),
    Row("reduce-scatter, bfloat16", "reduce_scatter", THREE, 48 * MIB, 0.8, "bfloat16"),
    Row("all-to-all", "alltoall", THREE, 12 * MIB, 0.8),
    Row("all-to-all, rails only", "alltoall", THREE, 12 * MIB, 0.7, settings=RAILS_ONLY),
    Row("broadcast", "broadcast", THREE, 48 * MIB, 0.8),
    Row("reduce", "reduce", THREE, 48 * MIB, 0.8),
    Row("all-gather, uneven hosts", "all_gather", (4, 4, 3), 44 * MIB, 0.6),
    Row("all-reduce, ranks dealt in turn", "all_reduce", THREE, 32 * MIB, 0.8, dealt=True),
    Row("all-reduce, 1 of 4 devices cut", "all_reduce", THREE, 32 * MIB, 0.55, settings={"MODEL_NET_CUT": f"1:{MIB}"}),
]


def most_held(outcome: Outcome) -> tuple[int, int]:
    """The most connections, and the most distinct registered bytes, that any rank had at one time."""
    return max(rank.connections for rank in outcome.processes), max(rank.registered for rank in outcome.processes)


def describe_held(connections: float, memory: float) -> str:
    return f"{connections:.0f} connections and {memory / MIB:.0f} MiB a rank"


def time_row(machine: Machine, row: Row) -> tuple[bool, str]:
    """Gives whether the row holds, and its figures."""
    is_small = row.size < 4096
    # Many simulated GPUs on a few cores take seconds over a large call, so for them the fabric slows down further.
    is_slow = machine.on_gpu and not is_small and row.devices > 1
    latency = LATENCY_US * (8 if is_slow else 1)
    calls = "-n 20 -w 1" if is_small else "-n 1 -w 0 -c 0" if is_slow else "-n 2 -w 1"
    options = f"{row.collective} -d {row.datatype} -b {row.size} -e {row.size} {calls} --json --device {machine.name}"
    settings = {"MODEL_NET_DEVICES": str(row.devices), "MODEL_NET_LATENCY_US": str(latency), **row.settings}
    command = [str(machine.build / "bin/tutti"), "perf", *options.split()]
    outcome = machine.run(command, place_ranks(row.hosts, row.dealt), settings)
    result = json.loads(outcome.output)["results"][0]
    trips = min(result[way]["time_us"] for way in ("out_of_place", "in_place") if result.get(way)) / latency
    share = row.least_bytes() / BYTES_PER_LATENCY / trips
    if is_small:
        holds, figure = trips <= row.asked, f"{trips:4.1f} latencies (asked {row.asked})"
    else:
        holds, figure = share >= row.asked, f"{share:4.0%} of line rate (asked {row.asked:.0%})"
    return holds, f"{figure:32} {describe_held(*most_held(outcome))}"


def measure_memory(machine: Machine, way: str, counts: list[int], block: int) -> tuple[bool, str]:
    """Gives whether a rank of LARGE_JOB stays within the limit.

    The jobs run with that job's buffer sizes, and the line through the two largest is continued.
    """
    command = [str(machine.build / EXCHANGE), way, str(block), str(LARGE_JOB)]
    settings = {"MODEL_NET_DEVICES": str(RANKS_ON_A_HOST), "MODEL_NET_LATENCY_US": "0"}
    jobs = [
        machine.run(command, [divmod(rank, RANKS_ON_A_HOST) for rank in range(count)], settings) for count in counts
    ]
    held = [(most_held(job)[0], max(map(int, job.output.split()))) for job in jobs]
    steps = (LARGE_JOB - counts[-1]) / (counts[-1] - counts[-2])
    connections, memory = (
        last + max(last - before, 0) * steps for before, last in zip(held[-2], held[-1], strict=True)
    )
    lines = [f"{count:6} ranks, measured:     {describe_held(*one)}" for count, one in zip(counts, held, strict=True)]
    lines.append(
        f"{LARGE_JOB:6} ranks, extrapolated: {describe_held(connections, memory)} (asked {MEMORY_LIMIT // MIB} MiB)"
    )
    return memory <= MEMORY_LIMIT, "".join(f"\n{line}" for line in lines)


def report(machine: Machine, arguments: argparse.Namespace) -> Iterator[bool]:
    """Prints the chosen rows, and yields whether each holds."""
    ways = {"all-to-all, the collective": "collective", "all-to-all, grouped sends and receives": "sends"}
    cases: dict[str, Row | str] = {**ways} if arguments.memory else {row.title: row for row in ROWS}
    for title, case in cases.items():
        if not all(word in f"{machine.name}: {title}" for word in arguments.words):
            continue
        try:
            if isinstance(case, Row):
                holds, figures = time_row(machine, case)
            else:
                holds, figures = measure_memory(machine, case, arguments.ranks, arguments.block)
        except JobError as error:
            holds, figures = False, str(error)
        print(f"{machine.name:4} {title:40} {figures}", flush=True)
        yield holds


def rank_counts(text: str) -> list[int]:
    counts = sorted({int(word) for word in text.split(",")})
    if len(counts) < 2 or counts[0] <= RANKS_ON_A_HOST or counts[-1] > 256:
        raise argparse.ArgumentTypeError(f"needs two or more counts, from {RANKS_ON_A_HOST + 1} to 256")
    return counts


def main() -> int:
    parser = argparse.ArgumentParser("tools/fabric", description=__doc__)
    parser.add_argument("words", nargs="*", help="such as gpu: or small; only rows whose names hold them all are run")
    parser.add_argument("--memory", action="store_true", help="measure what an all-to-all holds, in place of times")
    parser.add_argument("--ranks", type=rank_counts, default=[32, 64], help="the jobs of --memory (32,64)")
    parser.add_argument("--block", type=int, default=MIB, help="the bytes for each peer with --memory (1048576)")
    parser.add_argument("--limit", type=int, default=90, help="the seconds that one job may take (90)")
    parser.add_argument("--build", type=Path, help="an output folder with the tests built, which is used as it is")
    arguments = parser.parse_intermixed_args()
    build = (arguments.build or Path("build")).resolve()
    if not arguments.build:
        targets = [f"build/{target}" for target in ("bin/tutti", PLUGIN, EXCHANGE, SIMULATOR)]
        if subprocess.run(["scons", "-s", *targets], stdout=sys.stderr, check=False).returncode:
            return 1
    print("Modelled, not measured on a network: 400 Gbit/s and 5 us. GPUs are simulated.")
    machines = [Machine(build, on_gpu, arguments.limit) for on_gpu in (False, True)]
    verdicts = [holds for machine in machines for holds in report(machine, arguments)]
    print(f"{sum(verdicts)} of {len(verdicts)} rows hold")
    return int(not verdicts or not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
