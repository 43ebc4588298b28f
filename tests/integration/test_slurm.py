"""srun and sbatch on nodes n1 and n2, each of which has a /dev/shm of its own, as the head has."""

import os
import re
import shutil
from pathlib import Path

import pytest
from support import BUILD, EXAMPLE, ROOT, TORCHRUN, assert_summed, from_manual, needs_cluster, run

pytestmark = needs_cluster
CHANNELS = ["none", "pmi2", "pmix"]
ON_HEAD = Path("/dev/shm/head")


@pytest.fixture(autouse=True)
def leave_no_job():
    """One that is stuck would fail later tests too."""
    yield
    run("squeue -h -o %A | xargs -r scancel")


def step_of_components(channel, *components):
    """A command that runs the example with each of these sets of options.

    Before Slurm 24.05.4, such an `srun --mpi=pmix` can hang after its tasks have ended, whatever they ran. So it is
    killed then, and a rank's output counts only once the rank has exited well.
    """
    task = f"""sh -c 'output=$({EXAMPLE}) && echo "$output"'"""
    srun = f"srun --mpi={channel} " + " : ".join(f"{options} {task}" for options in components)
    return f"timeout --foreground -s KILL 15 {srun} || [ $? = 137 ]" if channel == "pmix" else srun


def batch(script, requests=""):
    """`sbatch --wait` is slow to notice the end."""
    Path("job.sh").write_text(script if script.startswith("#!") else f"#!/bin/bash\nset -e\n{script}\n")
    wait = 'while [ -n "$(squeue -h -j $id)" ] && ((SECONDS < 90)); do sleep 0.05; done'
    output = run(f"id=$(sbatch --parsable -o job.log {requests} job.sh) && {wait}; cat job.log; scontrol show job $id")
    assert set(re.findall(r"JobState=(\w+)", output)) == {"COMPLETED"}, output
    return output


def on_nodes(command):
    return run(f"srun -N2 sh -c '{command}'").split()


@pytest.mark.parametrize("channel", CHANNELS)
def test_steps_of_any_shape(channel):
    srun = f"srun --mpi={channel}"
    assert_summed(run(f"{srun} -N2 -n5 -m cyclic {EXAMPLE}"), 5)
    assert_summed(run(f"{srun} -w n2 -n2 {EXAMPLE}"), 2)
    assert_summed(run(step_of_components(channel, "-w n1 -n1", "-w n2 -n2")), 3)
    # Rank 0 is not on the first node.
    assert_summed(run(step_of_components(channel, "-w n2 -n1", "-w n1 -n2")), 3)


@pytest.mark.parametrize("channel", ["pmi2", "pmix"])
def test_the_id_travels_on_the_channel(channel):
    """Keys that differ would keep the ranks apart at the step's port."""
    assert_summed(run(f"srun --mpi={channel} -N2 sh -c 'TUTTI_JOB_KEY=$SLURM_PROCID {EXAMPLE}'"), 2)


def test_without_a_channel_the_key_is_the_secret():
    output = run(f"srun -N2 sh -c 'TUTTI_TIMEOUT=2 TUTTI_JOB_KEY=$SLURM_PROCID {EXAMPLE}'", status=1)
    assert "(SLURM_STEP_NODELIST) did not let this rank in" in output


def test_heterogeneous_groups_inside_sbatch():
    steps = [step_of_components(channel, f"--het-group={groups}") for channel in CHANNELS for groups in (0, 1, "0,1")]
    assert_summed(batch("\n".join(steps), "-w n2 -n2 : -w n1 -n3"), *[2, 3, 5] * len(CHANNELS))


def test_two_steps_at_once_on_the_same_nodes():
    """The last rank of each comes late, so that both meetings are open together."""
    late = f"sh -c '[ $((SLURM_PROCID + 1)) = $SLURM_STEP_NUM_TASKS ] && sleep 0.5; {EXAMPLE}'"
    both = [
        f"srun --mpi={each} --overlap -n2 {late} & srun --mpi={each} --overlap -n3 {late}; wait" for each in CHANNELS
    ]
    assert_summed(batch("\n".join([*both, str(EXAMPLE)]), "-N2 -n8"), *[2, 3] * len(CHANNELS), 1)


def test_a_node_whose_own_name_leads_to_loopback():
    Path("hosts").write_text("127.0.0.1 localhost\n127.0.1.1 n1\n")
    Path("rank").write_text(f"[ $SLURMD_NODENAME = n1 ] && mount --bind hosts /etc/hosts; {EXAMPLE}")
    assert_summed(run("srun -N2 -n4 unshare --mount sh rank"), 4)


def test_the_file_that_pals_leaves_is_enough():
    """Slurm writes the same file for Cray's MPI. Its own variables are taken away."""
    Path("rank").write_text(f'unset "${{!SLURM@}}"; {EXAMPLE}')
    assert_summed(run("srun --mpi=cray_shasta -N2 -n5 -m cyclic bash rank"), 5)
    assert_summed(run("srun --mpi=cray_shasta -w n2 -n2 bash rank"), 2)


def test_steps_for_crays_mpi():
    assert_summed(run(step_of_components("cray_shasta", "-w n2 -n1", "-w n1 -n2")), 3)
    inner = f"srun --mpi=none --overlap -N2 -n3 {EXAMPLE}"
    assert_summed(batch(f"srun --mpi=cray_shasta -N1 -n1 {inner}", "-N2 -n4"), 3)


def test_only_the_ranks_of_one_job_meet_at_an_address():
    Path("rank").write_text(f"MASTER_ADDR=n1 MASTER_PORT=29500 WORLD_SIZE=2 RANK=$1 {EXAMPLE}")
    steps = "srun --het-group=0 sh rank 0 & srun --het-group=1 sh rank 1 && wait $!"
    assert_summed(batch(steps, "-w n1 -n1 : -w n2 -n1"), 2)
    output = run("srun -w n1 sh rank 0 & srun -w n2 sh rank 1", status=1)
    assert "is another job's, with SLURM_JOB_ID=" in output


def test_other_launchers_inside_an_allocation():
    mpirun = "mpirun.openmpi --allow-run-as-root --bind-to none"
    torchrun = f"{TORCHRUN} --nnodes 2 --nproc-per-node 2 --node-rank \\$SLURM_NODEID --master-addr n1 --no-python"
    script = [f"{mpirun} {EXAMPLE}", f"{BUILD}/mpich5/bin/mpiexec {EXAMPLE}", f'srun -n2 sh -c "{torchrun} {EXAMPLE}"']
    assert_summed(batch("\n".join(script), "-N2 --ntasks-per-node=3"), 6, 6, 4)


def test_the_manuals_batch_scripts():
    shutil.copy(EXAMPLE, "program")
    assert_summed(batch(from_manual("docs/launchers.md", "#!/bin/bash")), 8)
    Path("checkpoint").mkdir()
    Path("checkpoint/weights").write_text("1 2 3")
    assert_summed(batch(from_manual("docs/broadcast.md", "#!/bin/bash")), 8)
    assert on_nodes("cat /dev/shm/job-*/checkpoint/weights && echo") == ["1", "2", "3"] * 2


@pytest.fixture(scope="module")
def programs():
    """An installation, and programs made from it, that the nodes cannot see."""
    ON_HEAD.mkdir()
    run(f"cp -a {BUILD}/lib {BUILD}/include {ON_HEAD}")
    shutil.copy(ROOT / "docs/examples/all_reduce.c", ON_HEAD / "program.c")
    link = from_manual("docs/launchers.md", "cc program.c").splitlines()[0].replace("tutti-net-ib", "tutti-net-ofi")
    plain = "cc program.c $(pkg-config --cflags --libs tutti) -o plain && cp plain other"
    run(f"cd {ON_HEAD} && {link} && {plain}", PKG_CONFIG_PATH=ON_HEAD / "lib/pkgconfig")
    assert on_nodes(f"mkdir -p /dev/shm/a /dev/shm/b; ls {ON_HEAD} 2>/dev/null | wc -l") == ["0", "0"]


@pytest.mark.parametrize(
    "arguments",
    [
        "-N2 -n3 --chdir=/dev/shm --bcast {0}/plain",
        "-N2 -n3 --bcast=/dev/shm/named {0}/plain",
        "-N2 -n3 --bcast=/dev/shm/a/ {0}/plain",
        "-w n1 -n1 --chdir=/dev/shm/a --bcast {0}/plain : -w n2 -n2 --chdir=/dev/shm/b --bcast {0}/other",
        "-w n2 -n1 --chdir=/dev/shm/a --bcast : -w n1 -n2 --chdir=/dev/shm/b --bcast {0}/plain",
        "-N2 -n3 --chdir=/dev/shm --bcast --send-libs {0}/plain",
    ],
    ids=["no destination", "a file", "a directory", "a chdir each", "one program for both", "with libraries"],
)
def test_a_broadcast_program_runs_on_bare_nodes(programs, arguments):
    output = run(f"srun {arguments.format(ON_HEAD)}", NCCL_DEBUG="INFO")
    assert_summed(output, 3)
    assert output.count("uses the network Socket (built in)") == 3


def test_a_broadcast_program_runs_in_heterogeneous_groups(programs):
    steps = [f"srun --het-group={groups} --bcast=/dev/shm/group{groups} {ON_HEAD}/plain" for groups in (0, 1, "0,1")]
    assert_summed(run(f"salloc -w n1 -n2 : -w n2 -n1 sh -ec '{'; '.join(steps)}'"), 2, 1, 3)


def test_send_libs_carries_a_linked_plugin(programs):
    settings = {"NCCL_DEBUG": "INFO", "NCCL_NET_PLUGIN": "ofi", "NCCL_NET": "OFI", "FI_PROVIDER": "tcp;ofi_rxm"}
    srun = "srun -N2 --chdir=/dev/shm --bcast --send-libs"
    output = run(f"{srun} {ON_HEAD}/program", **settings)
    assert_summed(output, 2)
    assert len(re.findall(r"uses the network OFI \(/dev/shm/slurm_bcast\S*_libs/librccl-net-ofi.so\)", output)) == 2
    assert "which no plugin provides" in run(f"{srun} {ON_HEAD}/plain", status=1, **settings)


@pytest.mark.parametrize("plugin", ["none", "ofi"])
def test_tutti_bcast_reaches_nodes_that_share_no_files(plugin):
    Path("data").write_bytes(os.urandom(20_000_003))
    run("srun -w n2 install -m 640 data /dev/shm/source")
    command = f"srun -N2 -n4 -m block tutti bcast --root 3 /dev/shm/source /dev/shm/{plugin}/"
    run(command, NCCL_NET_PLUGIN=plugin, NCCL_NET=plugin.replace("none", "socket"), FI_PROVIDER="tcp;ofi_rxm")
    assert on_nodes(f"cmp data /dev/shm/{plugin}/source && stat -c %a /dev/shm/{plugin}/*") == ["640", "640"]


def test_a_node_that_runs_out_of_room_keeps_the_old_file_everywhere():
    Path("data").write_bytes(bytes(5_000_000))
    Path("rank").write_text(
        "mkdir -p /dev/shm/small && mount -t tmpfs -o size=$((9 - 7 * SLURM_PROCID))M tmpfs /dev/shm/small\n"
        "echo old >/dev/shm/small/data; tutti bcast data /dev/shm/small/\n"
        "echo $? $(ls -A /dev/shm/small; cat /dev/shm/small/*)"
    )
    output = run("srun -N2 unshare --mount sh rank")
    assert "cannot write /dev/shm/small/data on n2: No space left on device" in output
    assert output.count("1 data old") == 2
