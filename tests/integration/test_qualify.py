"""tools/qualify on a cluster of three nodes. No ROCm can be had here, so a tarball with Debian's clang stands in."""

import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import BUILD, EXAMPLE, ROOT, from_manual, needs_cluster, run

pytestmark = needs_cluster
QUALIFY = f"{ROOT}/tools/qualify"
# The ranks share two cores, so only a gross difference in speed means anything.
SMALL = "--device host --largest 256K --slow-below 0"
PASSING = "echo '<testsuite><testcase name=\"a\"/></testsuite>' >$QUALIFY_JUNIT"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two runs start together, and one builds. Gives the options that find that build, and their output."""
    folder = tmp_path_factory.mktemp("site") / "it's 100% shared"
    tree = folder / "rocm-7.9.0"
    (tree / "lib/llvm/bin").mkdir(parents=True)
    (tree / "lib/llvm/bin/clang").write_text(
        f'#!/bin/sh\necho "the stand-in compiles"\nexec {shutil.which("clang-22")} "$@"'
    )
    (tree / "lib/llvm/bin/clang").chmod(0o755)
    run(f'cd "{folder}" && mkdir nightly && tar -czf nightly/dist-gfx90a-7.9.0a1.tar.gz {tree.name}')
    run("scontrol create reservation=ours start=now duration=60 users=root nodes=n3 flags=flex")
    options = f'--cache "{folder}/cache" --nightly "{folder}/nightly" --rocm-version 7.9 --gpu-family gfx90a'
    options += " --build-option 'cflags=-O1 -g0'"
    provision = f"{QUALIFY} provision {options} --partition all --reservation ours"
    output = run(f"{provision} & {provision} && wait $!", seconds=400)
    run("scontrol delete reservation=ours")
    return options, output, folder / "cache"


def qualify(site, options, status=0, **variables):
    return run(f"{QUALIFY} run {site[0]} {SMALL} {options}", status, **variables)


def test_concurrent_runs_share_one_build_from_a_compute_node(site):
    _, output, cache = site
    assert output.count("the build job is") == output.count("reusing the build") == 1
    assert output.count("/prefix\n") == 2
    (log,) = (each.read_text() for each in cache.glob("*/ready/build.log"))
    assert "building on n3" in log and "the stand-in compiles" in log and "gfx90a" in log and "gfx942" not in log


def test_a_good_cluster_passes_with_the_manuals_script(site):
    Path("tutti").symlink_to(ROOT)
    script = from_manual("docs/qualify.md", "#!/bin/bash").rstrip()
    Path("accept").write_text(script)
    suite = f"srun -n2 ./all_reduce; {PASSING}"
    folders = '-I"$QUALIFY_PREFIX/include" -L"$QUALIFY_PREFIX/lib/tutti/rccl"'
    build = f"cc {ROOT}/docs/examples/all_reduce.c {folders} -lrccl -o all_reduce"
    more = f'{site[0]} {SMALL} --nodes 2 --plugin socket --least-bandwidth 0.001 --suite "mine=$SUITE"'
    output = run(f"bash accept {more}", SUITE=f"{build}; {suite}", GITHUB_OUTPUT="outputs", SQUEUE_PARTITION="other")
    assert "Suite correctness: 120 passed, 0 failed, 0 errors, 0 skipped" in output
    assert "Suite check-net: 42 passed, 0 failed, 0 errors, 6 skipped" in output
    assert "Suite mine: 2 passed, 0 failed" in output
    assert "Measured bandwidth: all-reduce of 262144 bytes: " in output
    assert "Measured pairs: n1 with n2: " in output
    assert "verdict=passed" in Path("outputs").read_text()


def test_the_manuals_workflow_has_only_real_options():
    words = from_manual("docs/qualify.md", "name:").split()
    options = {word.partition("=")[0] for word in words if word.startswith("--")}
    assert options and options <= set(run(f"{QUALIFY} run --help").split())


def test_a_slow_node_is_named(site):
    run("tc qdisc add dev v2 root tbf rate 20mbit burst 64k latency 1s")
    try:
        output = qualify(site, "--nodes 3 --only pairs --largest 1M --slow-below 0.15", status=1)
    finally:
        run("tc qdisc delete dev v2 root")
    assert "Failed pairs: node n2: slow: " in output
    # On its own any node may look slow, since all three share the cores.
    assert not re.search(r"node n[13]: .*with every partner", output)


def test_a_broken_node_is_named_even_of_two(site):
    run("srun -N3 sh -c 'echo NCCL_SOCKET_IFNAME=$([ $SLURMD_NODENAME = n2 ] && echo gone) >/dev/shm/rccl.conf'")
    output = qualify(site, "--nodelist n[1-2] --only pairs", status=1, NCCL_CONF_FILE="/dev/shm/rccl.conf")
    assert "Failed pairs: node n2: broken" in output
    assert output.count("Failed pairs: node") == 1
    assert re.search("node n2: broken.*NCCL_SOCKET_IFNAME=gone", output)


def test_wrong_data_and_too_little_bandwidth_fail(site):
    sources = f"{ROOT}/tests/fixtures/plugin_corrupt.c {BUILD}/lib/libtutti.a"
    run(f"cc -shared -fPIC -I{ROOT} -I{ROOT}/include {sources} -o corrupt.so")
    assert " wrong elements" in qualify(site, "--only correctness --ranks-per-node 1 --plugin ./corrupt.so", status=1)
    assert "absent.so is not used" in qualify(site, "--only bandwidth --plugin ./absent.so", status=1)
    assert "of 1e+06 required" in qualify(site, "--only bandwidth --least-bandwidth 1e6", status=1)


def test_extra_suites_must_report_and_load_the_library_under_test(site):
    suites = {
        "OTHER": f"{EXAMPLE}; {PASSING}",
        "IDLE": PASSING,
        "SILENT": "tutti perf all_reduce -e 8",
        "CRASH": f"tutti perf all_reduce -e 8; {PASSING}; exit 3",
        "SKIPS": f"tutti perf all_reduce -e 8; {PASSING.replace('/>', '><skipped/></testcase>')}",
        "HANG": "sleep 100",
    }
    options = " ".join(f'--suite "{name}=${name}"' for name in suites)
    output = qualify(site, f"--nodes 1 --suite-minutes 0.05 {options} --only", status=1, **suites)
    assert "Failed OTHER: loaded the library under test: it loaded Tutti 0." in output
    assert "Failed IDLE: loaded the library under test: no process made a communicator" in output
    assert "SILENT.junit.xml: it cannot be read" in output
    assert "Error CRASH: the command: it ended with status 3" in output
    assert "Error SKIPS: the command: it skipped every test" in output
    assert "Error HANG: the command: it took over 0.05 minutes" in output


def test_a_failed_job_shows_its_log_and_is_reported(site):
    output = qualify(site, "--build-option nonsense=1 --clean", status=1, GITHUB_OUTPUT="outputs")
    assert "  | Unknown option: nonsense" in output and "Error provision: the build: the build job" in output
    assert "verdict=failed" in Path("outputs").read_text()
    assert "invalid partition" in qualify(site, "--partition nowhere", status=1).lower()
    output = qualify(site, "--sbatch=--hold --queue-minutes 0.005", status=1)
    assert "did not start in time: PENDING, JobHeld" in output
    assert run("squeue -h") == ""


def test_only_the_last_run_cleans(site):
    waits = f"tutti perf all_reduce -e 8; {PASSING}; touch started; until [ -e go ]; do sleep 0.1; done"
    command = f'{QUALIFY} run {site[0]} --nodes 1 --clean --suite "waits=$0" --only'
    with subprocess.Popen(["bash", "-c", command, waits], stdout=sys.stdout) as first:
        while not Path("started").exists() and first.poll() is None:
            time.sleep(0.1)
        try:
            assert "which another run is using" in qualify(site, "--nodes 1 --only bandwidth --clean")
            assert "which another run is using" in run(f'{QUALIFY} clean --cache "{site[2]}"')
        finally:
            Path("go").touch()
    assert first.returncode == 0
    assert not [each for each in site[2].iterdir() if each.is_dir()]
