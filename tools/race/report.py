"""Writes the race's results as Markdown."""

import os
import platform
import re
import subprocess
from pathlib import Path
from statistics import geometric_mean

from course import RANKS, Cell, format_size

Times = dict[Cell, float]

SHOWN_PREFIXES = ("NCCL_", "TUTTI_", "OMPI_MCA_")
SECRETS = ("TUTTI_JOB_KEY", "TUTTI_UNIQUE_ID")


def describe_machine() -> str:
    models = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    compiler = subprocess.check_output(["cc", "--version"], text=True).splitlines()[0]
    cpu = models[0] if models else platform.machine()
    return f"{cpu}, {len(os.sched_getaffinity(0))} CPUs; Linux {platform.release()}; {compiler}"


def preamble(versions: dict[str, str], rounds: int) -> str:
    lines = [
        f"Microseconds per call: float32, {RANKS} pinned ranks, median of {rounds} interleaved rounds.",
        "The ratio is the fastest peer's time over Tutti's, so above 1 Tutti is faster.",
        "",
        f"- Machine: {describe_machine()}",
        f"- Libraries: {', '.join(f'{name} {version}' for name, version in versions.items())}",
    ]
    inherited = [name for name in sorted(os.environ) if name.startswith(SHOWN_PREFIXES) and name not in SECRETS]
    if inherited:
        lines.append(f"- Environment: {' '.join(f'`{name}={os.environ[name]}`' for name in inherited)}")
    return "\n".join(lines)


def format_time(microseconds: float) -> str:
    return f"{microseconds:.{2 if microseconds < 10 else 1 if microseconds < 100 else 0}f}"


def table(title: str, tutti: Times, peers: dict[str, Times]) -> str:
    ratios = {cell: min(times[cell] for times in peers.values()) / time for cell, time in tutti.items()}
    rows = [["Collective", "Size", "Tutti", *peers, "Ratio"], ["---", *["---:"] * (len(peers) + 3)]]
    for cell, ratio in ratios.items():
        shown = [format_time(times[cell]) for times in (tutti, *peers.values())]
        rows.append([cell.collective, format_size(cell.size), *shown, f"{ratio:.2f}"])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    mean = geometric_mean(ratios.values())
    return "\n".join([f"### {title}", "", *lines, "", f"Geometric mean of the ratios: {mean:.2f}"])
