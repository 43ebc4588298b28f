"""mpirun, mpiexec and torchrun, on one host."""

from pathlib import Path

import pytest
from support import BUILD, EXAMPLE, TORCHRUN, assert_summed, free_port, run

MPIRUN = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -n 3"
LAUNCHERS = {
    "mpirun": MPIRUN,
    "mpiexec": f"{BUILD}/mpich5/bin/mpiexec -launcher fork -localhost 127.0.0.1 -n 3",
    "torchrun": f"{TORCHRUN} --nproc-per-node 3 --master-addr 127.0.0.1 --master-port $PORT --no-python",
}
TWICE = """
#include <stdio.h>
#include <tutti.h>
int main(void) {
    for (int turn = 0, one = 1, sum; turn < 2; turn++) {
        ncclComm_t comm;
        if (tuttiCommInitFromEnv(&comm) || ncclAllReduce(&one, &sum, 1, ncclInt32, ncclSum, comm, NULL))
            return 1;
        printf("ranks: %d\\n", sum);
        ncclCommDestroy(comm);
    }
}
"""


def launch(name, command, **options):
    return run(f"{LAUNCHERS[name]} {command}", PORT=free_port(), **options)


def compile_twice(flags=""):
    Path("twice.c").write_text(TWICE)
    run(f"cc {flags} twice.c -I{BUILD}/include {BUILD}/lib/libtutti.a -lm -o twice")


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_program_joins_twice_with_no_mpi_library(launcher):
    compile_twice()
    assert "mpi" not in run("ldd twice")
    assert launch(launcher, "./twice").count("ranks: 3") == 6


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_nobody_waits_for_a_rank_0_that_cannot_make_an_id(launcher):
    output = launch(launcher, f"sh -c '{EXAMPLE}; true'", NCCL_SOCKET_IFNAME="nosuch", seconds=40)
    assert output.count("WARN: rank 0 could not make an id") == 2
    assert "NCCL_SOCKET_IFNAME=nosuch" in output


def test_perf_runs_under_a_launcher():
    assert '"nranks": 3' in launch("mpirun", "tutti perf all_reduce -e 64 --json")


def test_a_rank_that_never_calls_ends_the_wait_for_pmix():
    script = f"sh -c '[ $PMIX_RANK = 1 ] && exec sleep 50; {EXAMPLE}'"
    assert "for the id to come through PMIx" in launch("mpirun", script, TUTTI_TIMEOUT=1, status=1, seconds=40)


def test_a_static_program_says_what_it_needs_under_mpirun():
    compile_twice("-static")
    assert "the program is fully static" in launch("mpirun", "./twice", status=1)
    assert launch("mpirun", "./twice", NCCL_COMM_ID=f"127.0.0.1:{free_port()}").count("ranks: 3") == 6


def test_a_restart_does_not_use_the_earlier_id():
    """At first rank 1 dies when rank 0 has published its id. Then it comes before rank 0."""
    delays = "case $TORCHELASTIC_RESTART_COUNT$RANK in 01) sleep 0.5; exit 1;; 10) sleep 0.5;; esac"
    Path("rank").write_text(f"{delays}; {EXAMPLE}")
    command = f"{TORCHRUN} --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 1 --no-python sh rank"
    assert_summed(run(command, TUTTI_JOB_KEY="secret"), 2)


def test_two_torchruns_make_one_job():
    node = f"{TORCHRUN} --nnodes 2 --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()} --no-python"
    assert_summed(run(f"{node} --node-rank 1 {EXAMPLE} & {node} --node-rank 0 {EXAMPLE} && wait $!"), 4)


def test_torchruns_of_two_batch_jobs_do_not_join():
    node = f"{TORCHRUN} --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()} --no-python"
    output = run(f"PBS_JOBID=7 {node} --node-rank 0 {EXAMPLE} & PBS_JOBID=8 {node} --node-rank 1 {EXAMPLE}", status=1)
    assert "has PBS_JOBID=8, but the rendezvous" in output


def test_the_store_does_not_give_the_secret_away():
    Path("rank").write_text(f"TUTTI_JOB_KEY=$([ $RANK = 2 ] || echo secret) TUTTI_TIMEOUT=2 {EXAMPLE}; true")
    output = launch("torchrun", "sh rank")
    assert "TUTTI_JOB_KEY may differ" in output
    assert "these never came: 2" in output
