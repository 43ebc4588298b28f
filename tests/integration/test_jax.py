import sys

import pytest
from support import HERE, ROOT, SITE, checks_in, free_port, run


@pytest.fixture(scope="module")
def output():
    """With no launcher, so that the ranks meet through JAX's coordinator."""
    rank = f"{sys.executable} {HERE}/jax_ranks.py {free_port()}"
    return run(f"{rank} 1 & {rank} 0 && wait $!", seconds=400, PYTHONPATH=SITE)


@pytest.mark.parametrize("check", checks_in("jax_ranks.py"))
def test_on_both_ranks(output, check):
    assert output.count(f"passed {check}\n") == 2, output[max(output.find(f"failed {check}"), 0) :][:5000]


def test_the_manuals_example():
    """The package blocks, whatever a job script asks of communicators."""
    output = run(
        f"tutti run -n 3 -- {sys.executable} {ROOT}/docs/examples/fit.py", PYTHONPATH=SITE, NCCL_COMM_BLOCKING=0
    )
    assert output.count("slope 3.00") == 3
