"""PyTorch's own tests of a backend, for each version of PyTorch. docs/python.md has the count."""

import json
import re

import pytest
from support import HERE, PYTHON_OF_TORCH, ROOT, SITE, run

GLOO_PASSES = re.findall(r"^test_\w+", (HERE / "torch_suite.txt").read_text(), re.MULTILINE)
ON_GLOOS_WORDING = [f"test_monitored_barrier_gloo{end}" for end in ("", "_subgroup", "_rank_0_timeout")]
ON_THE_NAME = "test_ddp_logging_data_cpu"
MUST_PASS = [test for test in GLOO_PASSES if test not in (*ON_GLOOS_WORDING, ON_THE_NAME)]
REWORDED = [f"{test}+wording" for test in ON_GLOOS_WORDING]


# The other suite compiles the extension for 2.10 first, so the two do not wait for each other.
@pytest.fixture(scope="module", params=reversed(PYTHON_OF_TORCH))
def results(request):
    command = f"{PYTHON_OF_TORCH[request.param]} -B {HERE}/torch_suite.py tutti"
    output = run(" ".join([command, *MUST_PASS, *REWORDED, ON_THE_NAME]), seconds=400, PYTHONPATH=SITE)
    assert f"PyTorch {request.param}." in output
    return {result["test"]: result for result in map(json.loads, re.findall(r"^\{.*", output, re.MULTILINE))}


@pytest.mark.parametrize("test", MUST_PASS + REWORDED)
def test_passes(results, test):
    assert results[test]["outcome"] == "passed", results[test]["details"]


def test_the_log_of_distributed_data_parallel_fails_on_the_backends_name(results):
    assert results[ON_THE_NAME]["outcome"] == "failed" and "'custom' != 'tutti'" in results[ON_THE_NAME]["details"]


def test_the_manual_has_the_count_and_each_failure():
    manual = (ROOT / "docs/python.md").read_text()
    for version in PYTHON_OF_TORCH:
        assert f"| {version} | {len(GLOO_PASSES)} | {len(MUST_PASS)} |" in manual
    assert all(f"`{test}`" in manual for test in (*ON_GLOOS_WORDING, ON_THE_NAME))
