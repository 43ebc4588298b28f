"""tutti.Communicator's calls on arrays and buffers, with no compiler to be had."""

import functools
import sys

import pytest
from support import HERE, ROOT, SITE, checks_in, from_manual, run

SCRIPTS = {"array_ranks.py": 3, "array_waits.py": 2}
TRANSPORTS = {"shared memory": {}, "sockets": {"NCCL_SHM_DISABLE": 1, "NCCL_P2P_DISABLE": 1}}


def run_job(ranks, script, **variables):
    return run(f"tutti run -n {ranks} -- {sys.executable} -B {script}", PYTHONPATH=SITE, CC="false", **variables)


@functools.cache
def output_of(script, transport):
    """The script runs once, however it ends."""
    try:
        return run_job(SCRIPTS[script], HERE / script, **TRANSPORTS[transport])
    except AssertionError as error:
        return str(error).replace("passed ", "")


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(("script", "check"), [(script, check) for script in SCRIPTS for check in checks_in(script)])
def test_on_all_ranks(script, check, transport):
    output = output_of(script, transport)
    assert output.count(f"passed {check}\n") == SCRIPTS[script], output[max(output.find(f"failed {check}"), 0) :][:5000]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_manuals_example(ranks):
    assert run_job(ranks, ROOT / "docs/examples/heat.py") == f"{8 * ranks} cells, from 1.000 to 1.000 degrees\n"


def test_the_manuals_first_lines(tmp_path):
    (tmp_path / "first.py").write_text(from_manual("docs/arrays.md", "import numpy"))
    assert run_job(2, "first.py").count("[1. 1. 1.] [0 1]") == 2
