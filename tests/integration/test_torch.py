import sys
import sysconfig

import pytest
from support import BUILD, HERE, ROOT, SITE, TORCHRUN, checks_in, free_port, run

RANKS = 3
SIMULATOR = BUILD / "tests/sim/hip6/libamdhip64.so.6"


def torchrun(ranks, script):
    where = f"--master-addr 127.0.0.1 --master-port {free_port()}"
    command = f"{TORCHRUN} --nproc-per-node {ranks} {where} {script}"
    return run(command, seconds=600, PYTHONPATH=SITE, NCCL_COMM_BLOCKING=0)  # the backend blocks all the same


@pytest.fixture(scope="module")
def output():
    return torchrun(RANKS, HERE / "torch_ranks.py")


def by_hand(ranks, script, **variables):
    """torchrun would end the survivors of a failure before they could tell of it."""
    where = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks}
    rank = f"RANK=$rank {sys.executable} {HERE}/{script}; echo rank $rank ended $?"
    return run(f"for rank in {{0..{ranks - 1}}}; do ({rank}) & done; wait", PYTHONPATH=SITE, **where, **variables)


def assert_passed(output, check, ranks):
    assert output.count(f"passed {check}\n") == ranks, output[max(output.find(f"failed {check}"), 0) :][:5000]


@pytest.mark.parametrize("check", checks_in("torch_overlaps.py") + checks_in("torch_ranks.py"))
def test_on_all_ranks(output, check):
    assert_passed(output, check, RANKS)


def test_a_dead_peer_is_named(output):
    text = by_hand(3, "torch_death.py")
    assert text.count("named the rank") == text.count("ended 0") == 2, text


def test_no_clean_ending_fails_a_peer(output):
    text = run(f"{sys.executable} {HERE}/torch_endings.py", PYTHONPATH=SITE)
    assert text.splitlines() == [f"{ending} [0, 0, 0]" for ending in ("destroy", "abort", "return")]


@pytest.fixture(scope="module")
def on_gpu(output, tmp_path_factory):
    """Runs torch_gpu_ranks.py, whose last step is to read a failed call's tensor, or to exit."""
    if not SIMULATOR.exists():
        pytest.skip("the simulated GPU was not built")
    library, torch = tmp_path_factory.mktemp("gpu") / "libtorch_hip.so", f"{sysconfig.get_path('platlib')}/torch"
    headers = [f"{torch}/include", f"{sys.base_prefix}/include", sysconfig.get_path("include")]
    run(
        f"c++ -std=c++20 -shared -fPIC -D__HIP_PLATFORM_AMD__ -isystem{' -isystem'.join(headers)} "
        f"{HERE}/torch_simulated_gpu.cpp -Wl,-soname,{library.name} {SIMULATOR} -L{torch}/lib -lc10 -ltorch_python "
        f"-o {library}"
    )
    return lambda last: by_hand(2, f"torch_gpu_ranks.py {library} {last}", LD_LIBRARY_PATH=SIMULATOR.parent)


@pytest.fixture(scope="module")
def gpu_output(on_gpu):
    return on_gpu("read")


@pytest.mark.parametrize("check", checks_in("torch_gpu_ranks.py"))
def test_on_the_simulated_gpu(gpu_output, check):
    assert_passed(gpu_output, check, 2)


def test_a_program_that_is_blocked_behind_a_failed_call_is_ended(gpu_output):
    assert "went on" not in gpu_output
    assert "ending the process" in gpu_output and "rank 0 ended 1" in gpu_output and "rank 1 ended 0" in gpu_output


def test_a_program_that_never_learns_of_a_failed_call_does_not_exit_well(on_gpu):
    text = on_gpu("exit")
    assert "ending the process" in text and "rank 0 ended 1" in text, text


def test_the_manuals_example(output):
    assert torchrun(2, ROOT / "docs/examples/train.py").count("the ranks agree") == 2
