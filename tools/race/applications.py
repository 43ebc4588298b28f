"""Races in what people run: PyTorch's calls against Gloo's, and a file's broadcast against sbcast."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

import report
import rounds
from course import CPUS, format_size

PYTHON = Path("build/frameworks/bin/python").absolute()
FILE_MEGABYTES = 1000


class TorchCell(NamedTuple):
    call: str
    size: int
    async_op: bool
    tutti: float
    gloo: float

    @property
    def title(self) -> str:
        if self.call == "step":
            return "A training step"
        return f"{self.call} of {format_size(self.size)}" if self.size else self.call

    @property
    def ratio(self) -> float:
        return self.gloo / self.tutti


def report_against_gloo(version: str, cells: list[TorchCell]) -> str:
    figures: dict[str, list[str]] = {}
    for cell in sorted(cells, key=lambda cell: cell.async_op):
        times = map(report.format_time, (cell.tutti, cell.gloo))
        figures.setdefault(cell.title, []).extend([*times, f"{cell.ratio:.2f}"])
    heading = ["Case", "Tutti", "Gloo", "Ratio", "Tutti, async_op", "Gloo, async_op", "Ratio"]
    rows = [[title, *row, *["-"] * (len(heading) - 1 - len(row))] for title, row in figures.items()]
    worst = min(cells, key=lambda cell: cell.ratio)
    verdict = (
        f"Tutti is behind in {sum(cell.ratio < 1 for cell in cells)} of {len(cells)} cells. "
        f"The lowest ratio is {worst.ratio:.2f}: {worst.title}{', with async_op' if worst.async_op else ''}."
    )
    return f"{report.markdown(f'PyTorch {version}, unpinned', heading, rows)}\n\n{verdict}"


def race_gloo(out: Path, round_count: int) -> str:
    with tempfile.TemporaryDirectory() as site:
        install = ["install", "--quiet", "--no-index", f"--target={site}", f"-Cprefix={out}", "tools/python"]
        subprocess.run([PYTHON, "-m", "pip", *install], stdout=sys.stderr, check=True)
        variables = {"PYTHONPATH": site, "XDG_CACHE_HOME": f"{out}/integration/cache", "OMP_NUM_THREADS": "1"}
        variables |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        torchrun = [str(PYTHON), "-m", "torch.distributed.run", f"--nproc-per-node={CPUS}", "--master-addr=127.0.0.1"]
        command = [*rounds.isolation(), *torchrun, "tools/race/with_torch.py", str(round_count)]
        result = json.loads(subprocess.check_output(command, env=os.environ | variables).splitlines()[-1])
    return report_against_gloo(result["version"], [TorchCell(*cell) for cell in result["cells"]])


def race_sbcast(out: Path, round_count: int) -> str:
    with tempfile.NamedTemporaryFile() as file:
        for _ in range(FILE_MEGABYTES):
            file.write(os.urandom(1_000_000))
        file.flush()
        os.fsync(file.fileno())
        cluster = ["tests/slurm-cluster", "--nodes", "2", "--", "salloc", "--quiet", "--nodes=2"]
        command = [*cluster, "tools/race/with_sbcast.sh", str(out / "bin/tutti"), file.name, str(round_count)]
        lines = subprocess.check_output(command, text=True).splitlines()
    samples: dict[str, list[float]] = {}
    for name, start, end in map(str.split, lines):
        samples.setdefault(name, []).append(float(end) - float(start))
    seconds = {name: median(times) for name, times in samples.items()}
    rows = [[name, f"{time:.2f}", f"{time / seconds['tutti']:.2f}"] for name, time in seconds.items()]
    return report.markdown("1 GB to two nodes", ["Command", "Seconds", "Over Tutti's"], rows)
