import ast
import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build"
EXAMPLE = BUILD / "examples/all_reduce"
SITE = BUILD / "integration/site"
TORCHRUN = f"{sys.executable} -m torch.distributed.run"
PYTHON_OF_TORCH = {"2.10": sys.executable, "2.14": BUILD / "frameworks-latest/bin/python"}

needs_cluster = pytest.mark.skipif(
    "slurm-cluster" not in os.environ.get("SLURM_CONF", ""), reason="it needs tests/slurm-cluster, and so root"
)


def run(command, status=0, seconds=120, **variables):
    """Gives a shell command's output and errors together. A status of None stands for any."""
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        process = subprocess.Popen(["bash", "-c", command], stdout=log, stderr=log, env=environment, process_group=0)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read()
    assert process.returncode is not None, f"{command} ran out of time:\n{output}"
    assert status in (None, process.returncode), f"{command} gave {process.returncode}:\n{output}"
    return output


def assert_summed(output, *sizes):
    """That the example ran as jobs of these sizes."""
    found = re.findall(r"rank (\d+) of (\d+): summed \d+ floats, 0 wrong", output)
    assert sorted(found) == sorted((str(rank), str(size)) for size in sizes for rank in range(size)), output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def from_manual(page, start):
    """The block of code whose text starts so."""
    blocks = re.findall(r"^```\w*\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    return next(block for block in blocks if block.startswith(start))


def checks_in(script):
    functions = [node.name for node in ast.parse((HERE / script).read_text()).body if isinstance(node, ast.FunctionDef)]
    return [name for name in functions if name.startswith("check_")]
