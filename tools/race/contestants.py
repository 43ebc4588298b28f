"""The libraries in the race. To add a peer, give it a class like OpenMpi and a place in PEERS."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from course import RANKS, Setting

SOURCES = Path("tools/race")


@dataclass(frozen=True)
class Launch:
    """A way to start the timing loop on all ranks. Settings that come to the same launch share its times."""

    command: tuple[str, ...]
    allocator: str = "malloc"


class Contestant(Protocol):
    name: str

    def build(self) -> None: ...

    def version(self) -> str: ...

    def launch(self, setting: Setting) -> Launch | None:
        """Gives None for a setting that the library does not have."""


def compile_loop(compiler: str, adapter: str, program: Path, *flags: str | Path) -> None:
    program.parent.mkdir(parents=True, exist_ok=True)
    sources = [SOURCES / name for name in ("loop.c", "team.c", adapter)]
    subprocess.run([compiler, "-std=c11", "-O3", "-D_GNU_SOURCE", "-I.", *sources, *flags, "-o", program], check=True)


class Tutti:
    name = "Tutti"

    def __init__(self, out: Path) -> None:
        self.out = out
        self.program = out / "race/tutti"

    def build(self) -> None:
        subprocess.run(["scons", "-s", f"out={self.out}"], stdout=sys.stderr, check=True)
        libraries = [str(self.out / "lib/libtutti.a"), "-lm", "-ldl", "-pthread"]
        compile_loop("cc", "with_tutti.c", self.program, "-Iinclude", *libraries)

    def version(self) -> str:
        version: str = re.findall(r'TUTTI_VERSION "(.*)"', Path("include/tutti.h").read_text())[0]
        status, commit = subprocess.getstatusoutput("git describe --always --dirty")
        return version if status else f"{version} ({commit})"

    def launch(self, setting: Setting) -> Launch:
        variables = ["NCCL_SOCKET_IFNAME=lo"]
        if setting.transport == "tcp":
            variables += ["NCCL_SHM_DISABLE=1", "NCCL_P2P_DISABLE=1"]
        command = ("env", *variables, str(self.out / "bin/tutti"), "run", "-n", str(RANKS), "--", str(self.program))
        return Launch(command, "library" if setting.mapped_buffers else "malloc")


class OpenMpi:
    name = "Open MPI"

    def __init__(self, out: Path) -> None:
        self.program = out / "race/open-mpi"
        # On Debian the plain names may belong to another MPI.
        self.mpicc, self.mpirun = (shutil.which(f"{tool}.openmpi") or tool for tool in ("mpicc", "mpirun"))

    def build(self) -> None:
        compile_loop(self.mpicc, "with_mpi.c", self.program)

    def version(self) -> str:
        return subprocess.check_output([self.mpirun, "--version"], text=True).splitlines()[0].split()[-1]

    def launch(self, setting: Setting) -> Launch:
        parameters = {"pml": "ob1", "oob_tcp_if_include": "lo"}
        if setting.transport == "tcp":
            parameters |= {"btl": "self,tcp", "btl_tcp_if_include": "lo"}
        else:
            parameters["btl"] = "self,vader" if self.version().startswith("4.") else "self,sm"
        # The loop pins itself. Naming the slots lets two hardware threads of one core count as two.
        command = [self.mpirun, "-n", str(RANKS), "--host", f"localhost:{RANKS}", "--bind-to", "none"]
        if os.geteuid() == 0:
            command.append("--allow-run-as-root")
        for name, value in parameters.items():
            command += ["--mca", name, value]
        return Launch((*command, str(self.program)))


PEERS = (OpenMpi,)
