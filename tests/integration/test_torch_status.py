"""The first lines of `tutti status` name the cause of a PyTorch job's hang."""

import fnmatch
import os
import signal
import subprocess
import sys
import time

import pytest
from support import HERE, SITE, run

CAUSES = {
    "skip": "Deadlock: ranks 0-1, 3 in 'counts (group 2)' -> rank 2 in 'default_pg' -> ranks 0-1, 3\n*",
    "loader": "Rank 2 (*, pid *) holds up ranks 0-1, 3: it has not called AllReduce #* of 'default_pg'.\n*",
    "stop": "Rank 2 (*, pid *) is stopped, and holds up ranks 0-1, 3.\n*",
    "order": "Deadlock: ranks 0-1, 3 in 'losses (group 1)' -> rank 2 in 'counts (group 2)' -> ranks 0-1, 3\n*",
}


@pytest.mark.parametrize("fault", CAUSES)
def test_the_cause_comes_first(fault):
    command = [sys.executable, "-B", HERE / "torch_fork.py", "4", HERE / "torch_faults.py", fault]
    job = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(SITE)}, process_group=0)
    deadline = time.monotonic() + 400  # the first run may compile the extension
    try:
        while not fnmatch.fnmatchcase(text := run(f"tutti status {job.pid}", status=None), CAUSES[fault]):
            assert job.poll() is None and time.monotonic() < deadline, text
            time.sleep(0.2)
    finally:
        os.killpg(job.pid, signal.SIGKILL)
        job.wait()
