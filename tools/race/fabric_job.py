"""Runs one job on the model fabric (tests/fabric/model.h), and reads its counters."""

import os
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

MIB = 1 << 20
SIMULATOR = "tests/sim/hip6/libamdhip64.so.6"
PLUGIN = "tests/librccl-net-model.so"
EXCHANGE = "tests/fabric_exchange"
# The layout of struct model_fabric.
DEVICES_BYTES, PROCESSES = 53248, 512
PROCESS = struct.Struct("q8x2q32x")
# Each rank's shell finds its host and its GPU in PLACES, and becomes the command.
ENTER = """place=$(set -- $PLACES && shift "$TUTTI_RANK" && echo "$1")
export NCCL_HOSTID="host${place%:*}" SIM_GPU_VISIBLE="${place#*:}"
LD_PRELOAD=$SIMULATOR exec "$@" """


class JobError(Exception):
    pass


class Process(NamedTuple):
    pid: int
    connections: int
    registered: int


class Outcome(NamedTuple):
    output: str
    processes: list[Process]


@dataclass(frozen=True)
class Machine:
    build: Path
    on_gpu: bool
    limit: int

    @property
    def name(self) -> str:
        return "gpu" if self.on_gpu else "host"

    def run(self, command: list[str], places: list[tuple[int, int]], settings: dict[str, str]) -> Outcome:
        """`places` has each rank's host, and its position on that host."""
        with tempfile.NamedTemporaryFile(dir="/dev/shm") as fabric:
            environment = {
                **{name: value for name, value in os.environ.items() if not name.startswith("MODEL_NET_")},
                "NCCL_SOCKET_IFNAME": "lo",
                "NCCL_NET": "Model",
                "NCCL_NET_PLUGIN": str(self.build / PLUGIN),
                "NCCL_NET_GDR_LEVEL": "LOC",
                "MODEL_NET_FILE": fabric.name,
                "TUTTI_TIMEOUT": "60",
                "TUTTI_GPU": "hip" if self.on_gpu else "none",
                "SIMULATOR": str(self.build / SIMULATOR) if self.on_gpu else "",
                "SIM_GPU_UNITS": "64",
                "PLACES": " ".join(f"{host}:{position}" for host, position in places),
                **settings,
            }
            launcher = ["timeout", str(self.limit), str(self.build / "bin/tutti"), "run", "-n", str(len(places)), "--"]
            words = [*launcher, "sh", "-c", ENTER, "rank", *command]
            job = subprocess.run(words, env=environment, text=True, capture_output=True, check=False)
            if job.returncode == 124:
                raise JobError(f"not done in {self.limit} s")
            if job.returncode:
                raise JobError(f"fails: {(job.stderr.strip().splitlines() or ['no message'])[0][-110:]}")
            fabric.seek(DEVICES_BYTES)
            processes = [Process(*words) for words in PROCESS.iter_unpack(fabric.read(PROCESS.size * PROCESSES))]
        return Outcome(job.stdout, [process for process in processes if process.pid])


def place_ranks(hosts: tuple[int, ...], dealt: bool = False) -> list[tuple[int, int]]:
    """Fills one host after another, or deals the ranks to the hosts in turn."""
    places = [(host, position) for host, ranks in enumerate(hosts) for position in range(ranks)]
    return sorted(places, key=lambda place: place[1]) if dealt else places
