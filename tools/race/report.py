"""Writes the race's results as Markdown."""

import os
import platform
import re
import subprocess
from pathlib import Path
from statistics import geometric_mean

from course import CPUS, Cell, Times, format_size

BEHIND_UNDER = 0.95
SHOWN_PREFIXES = ("NCCL_", "TUTTI_", "OMPI_MCA_", "UCX_", "UCC_", "MPIR_CVAR_")
RACE_LEGEND = (
    "The ratio is the fastest peer's time over Tutti's, so above 1 Tutti is faster.",
    "Intel MPI has a ratio of its own. The floor is a bare loop with no library around it. Neither counts as a peer.",
    "The ratio at best is that of the floor or of Tutti, whichever is faster in the cell.",
    "Where a buffer holds a block per rank, blocks are rounded down to whole floats, but have at least one.",
)
SECRETS = ("TUTTI_JOB_KEY", "TUTTI_UNIQUE_ID")


def name_cpu() -> str:
    """A hypervisor may blur the model's name, but not its numbers. The compiler names the closest design it knows."""
    facts = dict(
        re.findall(r"^(model name|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    )
    options = subprocess.getoutput("cc -march=native -Q --help=target")
    details = [f"{key} {facts[key]}" for key in ("cpu family", "model") if key in facts]
    details += [f"to the compiler {name}" for name in re.findall(r"^\s*-march=\s+(\S+)", options, re.MULTILINE)]
    return f"{facts.get('model name', platform.machine())} ({', '.join(details)})"


def describe_machine() -> str:
    compiler = subprocess.check_output(["cc", "--version"], text=True).splitlines()[0]
    return f"{name_cpu()}, {len(os.sched_getaffinity(0))} CPUs; Linux {platform.release()}; {compiler}"


def preamble(versions: dict[str, str], rounds: int, *legend: str) -> str:
    lines = [
        f"Microseconds per call, median of {rounds} interleaved rounds.",
        f"Unless stated otherwise: float32, {CPUS} pinned ranks.",
        *legend,
        "",
        f"- Machine: {describe_machine()}",
        f"- Libraries: {'; '.join(f'{name}: {version}' for name, version in versions.items())}",
    ]
    inherited = [name for name in sorted(os.environ) if name.startswith(SHOWN_PREFIXES) and name not in SECRETS]
    if inherited:
        lines.append(f"- Environment: {' '.join(f'`{name}={os.environ[name]}`' for name in inherited)}")
    return "\n".join(lines)


def format_time(microseconds: float) -> str:
    return f"{microseconds:.{2 if microseconds < 10 else 1 if microseconds < 100 else 0}f}"


def markdown(title: str, heading: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["---:"] * (len(heading) - 1)]
    return "\n".join([f"### {title}", "", *(f"| {' | '.join(row)} |" for row in (heading, rule, *rows))])


def ratios(tutti: Times, peers: dict[str, Times]) -> dict[Cell, float]:
    """Leaves out the cells that no peer has."""
    rivals = {cell: [times[cell] for times in peers.values() if cell in times] for cell in tutti}
    return {cell: min(times) / tutti[cell] for cell, times in rivals.items() if times}


def table(title: str, tutti: Times, peers: dict[str, Times], others: dict[str, Times]) -> str:
    """The others are shown, and do not count in the ratio."""
    ratio_columns = {"Ratio": ratios(tutti, peers)}
    ratio_columns |= {f"Ratio to {name}": ratios(tutti, {name: others[name]}) for name in others if name != "Floor"}
    at_best = {cell: min(time, tutti[cell]) for cell, time in others.get("Floor", {}).items()}
    ratio_columns["Ratio at best"] = ratios(at_best, peers)
    ratio_columns = {name: column for name, column in ratio_columns.items() if column}
    columns = {"Tutti": tutti, **peers, **others}
    rows = [
        [
            cell.collective,
            format_size(cell.size),
            *(format_time(times[cell]) if cell in times else "-" for times in columns.values()),
            *(f"{column[cell]:.2f}" if cell in column else "-" for column in ratio_columns.values()),
        ]
        for cell in tutti
    ]
    means = [
        f"\n\n{name}: {geometric_mean(column.values()):.2f} as a geometric mean over {len(column)} cells, "
        f"and {min(column.values()):.2f} at worst."
        for name, column in ratio_columns.items()
    ]
    return markdown(title, ["Collective", "Size", *columns, *ratio_columns], rows) + "".join(means)


def cells_behind(ratios_by_title: dict[str, dict[Cell, float]]) -> str:
    rows = [
        [title, cell.collective, format_size(cell.size), f"{ratio:.3f}"]
        for title, by_cell in ratios_by_title.items()
        for cell, ratio in by_cell.items()
        if ratio < BEHIND_UNDER
    ]
    if not rows:
        return f"No cell is under {BEHIND_UNDER}."
    return markdown(f"Cells under {BEHIND_UNDER}", ["Setting", "Collective", "Size", "Ratio"], rows)
