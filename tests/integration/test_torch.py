import functools
import sys
import sysconfig
from pathlib import Path

import pytest
from support import BUILD, HERE, PYTHON_OF_TORCH, ROOT, SITE, TORCHRUN, checks_in, free_port, run

SIMULATOR = BUILD / "tests/sim/hip6/libamdhip64.so.6"
# A job's script, its ranks, and the files that have its checks. The last job forks ranks of its own.
JOBS = [
    ("torch_ranks.py", 3, ["torch_overlaps.py", "torch_ranks.py"]),
    ("torch_extras.py", 4, ["torch_extras.py"]),
    ("torch_groups.py", 4, ["torch_groups.py"]),
    ("torch_recovery.py", 1, ["torch_recovery.py"]),
]
CHECKS = {check: (script, ranks) for script, ranks, files in JOBS for file in files for check in checks_in(file)}
in_each_version = pytest.mark.parametrize("version", PYTHON_OF_TORCH)


def python(version, command, **variables):
    """The first run of each version compiles the extension. The backend blocks, whatever NCCL_COMM_BLOCKING says."""
    command = f"{PYTHON_OF_TORCH[version]} -B {command}"
    return run(command, seconds=400, PYTHONPATH=SITE, NCCL_COMM_BLOCKING=0, **variables)


@functools.cache
def fork(version, ranks, script, **variables):
    try:
        return python(version, f"{HERE}/torch_fork.py {ranks} {HERE}/{script}", **variables)
    except AssertionError as error:  # kept, so that a job that hangs is not run again for each of its checks
        return str(error)


def assert_passed(output, check, ranks):
    assert output.count(f"passed {check}\n") == ranks, output[max(output.find(f"failed {check}"), 0) :][:5000]


@pytest.mark.parametrize("check", CHECKS)
@in_each_version
def test_on_all_ranks(version, check):
    script, ranks = CHECKS[check]
    output = fork(version, ranks, script)
    assert_passed(output, check, ranks)
    assert output.count("ended 0") == ranks, output[-5000:]


@in_each_version
def test_a_dead_peer_is_named(version):
    text = fork(version, 3, "torch_death.py")
    assert text.count("named the rank") == text.count("ended 0") == 2, text


@in_each_version
def test_no_clean_ending_fails_a_peer(version):
    text = python(version, HERE / "torch_endings.py")
    assert text.splitlines() == [f"{ending} [0, 0, 0]" for ending in ("destroy", "abort", "return")]


@in_each_version
def test_training_outlives_a_rank(version):
    text = python(version, ROOT / "docs/examples/survive.py")
    course = [f"step {step}: training on {ranks} ranks" for step, ranks in [(0, 3), (10, 2), (20, 3)]]
    lines = [line.replace("step 9:", "step 10:") for line in text.splitlines() if line.startswith(("step", "all"))]
    assert lines == [*course, "all 3 ranks have the weights that one process gets"], text


@in_each_version
def test_the_backend_needs_no_import_and_leaves_other_programs_alone(version):
    Path("program.py").write_text("""
import sys, torch, torch.distributed as dist
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
assert "tutti.torch" not in sys.modules
print(dist.group.WORLD.name(), dist.new_group(backend="tutti")._get_backend(torch.device("cpu")).name())
""")
    assert "gloo tutti" in python(version, "program.py")


def test_a_programs_own_module_named_tutti_is_left_alone():
    Path("tutti.py").write_text("raise SystemExit('imported')")
    Path("program.py").write_text("import torch; print('went on')")
    assert "went on" in python("2.10", "program.py")


def test_a_rank_that_exits_first_finishes_its_calls_in_several_steps():
    """The peer comes later than other work is waited for at exit."""
    Path("program.py").write_text("""
import time, torch, torch.distributed as dist
dist.init_process_group("tutti")
time.sleep(6 * dist.get_rank())
work = dist.all_reduce(bits := torch.full([100000], 1 << dist.get_rank()), dist.ReduceOp.BOR, async_op=True)
if dist.get_rank():
    work.wait()
    print("bits", bits.unique().tolist())
""")
    assert "bits [3]" in python("2.10", f"{HERE}/torch_fork.py 2 program.py")


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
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
    return lambda last: fork("2.10", 2, f"torch_gpu_ranks.py {library} {last}", LD_LIBRARY_PATH=SIMULATOR.parent)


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


def test_the_manuals_example():
    where = f"--master-addr 127.0.0.1 --master-port {free_port()}"
    command = f"{TORCHRUN} --nproc-per-node 2 {where} {ROOT}/docs/examples/train.py"
    assert run(command, seconds=400, PYTHONPATH=SITE).count("the ranks agree") == 2
