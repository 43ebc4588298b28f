"""The libraries in the race. To add a peer, give it a subclass of Contestant and a place in PEER_CLASSES."""

import os
import platform
import re
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from pathlib import Path

from course import COLLECTIVES, Setting
from rounds import Launch

SOURCES = Path("tools/race")
INSTALLED = Path("build").absolute()  # by `tools/setup peers`, whatever the output folder
FLAGS = ("-O3", "-D_GNU_SOURCE", "-I.")


def compile_loop(compiler: str, program: Path, sources: list[str], *flags: str | Path) -> None:
    program.parent.mkdir(parents=True, exist_ok=True)
    paths = [SOURCES / name for name in ("loop.c", "team.c", *sources)]
    subprocess.run([compiler, "-std=c11", *FLAGS, *paths, *flags, "-o", program], check=True)


def compile_with_installed_mpi(prefix: Path, program: Path, headers: Path | None = None) -> None:
    """The prefix's own mpicc wants conda's compiler, and the loop is to be the same code for all."""
    flags = [f"-I{headers or prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
    compile_loop("cc", program, ["with_mpi.c"], *flags)


def version_from(*command: str | Path) -> str:
    return str(re.findall(r"\d+(?:\.\d+)+", subprocess.check_output(command, text=True))[0])


class Contestant(ABC):
    name: str
    collectives: tuple[str, ...] = COLLECTIVES
    setup_group = "peers"
    counts_in_ratio = True

    def __init__(self, out: Path) -> None:
        self.out = out
        self.program = out / "race" / self.name.lower()

    @abstractmethod
    def build(self) -> None: ...

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def launch(self, setting: Setting) -> Launch | None:
        """Gives None for a setting that the library does not have."""


class Tutti(Contestant):
    name = "Tutti"
    setup_group = "bench"

    def build(self) -> None:
        subprocess.run(["scons", "-s", f"out={self.out}"], stdout=sys.stderr, check=True)
        libraries = [str(self.out / "lib/libtutti.a"), "-lm", "-ldl", "-pthread"]
        compile_loop("cc", self.program, ["with_tutti.c"], "-Iinclude", *libraries)

    def version(self) -> str:
        version: str = re.findall(r'TUTTI_VERSION "(.*)"', Path("include/tutti.h").read_text())[0]
        status, commit = subprocess.getstatusoutput("git describe --always --dirty")
        return version if status else f"{version} ({commit})"

    def launch(self, setting: Setting) -> Launch:
        variables = ["NCCL_SOCKET_IFNAME=lo"]
        if setting.transport == "tcp":
            variables += ["NCCL_SHM_DISABLE=1", "NCCL_P2P_DISABLE=1"]
        launcher = (str(self.out / "bin/tutti"), "run", "-n", str(setting.ranks), "--")
        manner = "library" if setting.mapped_buffers else "queued" if setting.queued else "malloc"
        return Launch(("env", *variables, *launcher, str(self.program)), manner)


class OpenMpi(Contestant):
    """The system's own, which on Debian 12 is 4.1."""

    name = "ompi4"
    setup_group = "bench"
    # On Debian the plain names may belong to another MPI.
    mpirun = shutil.which("mpirun.openmpi") or "mpirun"

    def build(self) -> None:
        compile_loop(shutil.which("mpicc.openmpi") or "mpicc", self.program, ["with_mpi.c"])

    def version(self) -> str:
        return f"Open MPI {version_from(self.mpirun, '--version')}"

    def transport(self, setting: Setting) -> dict[str, str]:
        """Gives the variables that choose it. OMPI_MCA_x=y is the same as `--mca x y`."""
        if setting.transport == "tcp":
            return {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
        is_old = version_from(self.mpirun, "--version").startswith("4.")
        return {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader" if is_old else "self,sm"}

    def launch(self, setting: Setting) -> Launch:
        variables = {"OMPI_MCA_oob_tcp_if_include": "lo", **self.transport(setting)}
        # The loop pins itself. Naming the slots lets two hardware threads of one core count as two.
        command = [self.mpirun, "-n", str(setting.ranks), "--host", f"localhost:{setting.ranks}", "--bind-to", "none"]
        if setting.oversubscribed:
            command += ["--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
        if os.geteuid() == 0:
            command.append("--allow-run-as-root")
        return Launch(("env", *(f"{name}={value}" for name, value in variables.items()), *command, str(self.program)))


class OpenMpi5(OpenMpi):
    name = "ompi5"
    setup_group = "peers"
    prefix = INSTALLED / "openmpi5"
    mpirun = str(prefix / "bin/mpirun")

    def build(self) -> None:
        compile_with_installed_mpi(self.prefix, self.program)


class Ucc(OpenMpi5):
    name = "ucc"

    def version(self) -> str:
        ucc, ucx = (version_from(self.prefix / "bin" / tool, "-v") for tool in ("ucc_info", "ucx_info"))
        return f"UCC {ucc} over UCX {ucx}, in {super().version()}"

    def transport(self, setting: Setting) -> dict[str, str]:
        parameters = {
            "pml": "ucx",
            "pml_ucx_tls": "any",
            "pml_ucx_devices": "any",
            "coll_ucc_enable": "1",
            "coll_ucc_priority": "100",
            "btl": "self",  # the others would go unused, yet listen on every interface
        }
        ucx = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"} if setting.transport == "tcp" else {"UCX_TLS": "sm,self"}
        return {f"OMPI_MCA_{name}": value for name, value in parameters.items()} | ucx


class Mpich(Contestant):
    name = "mpich5"
    prefix = INSTALLED / "mpich5"

    def build(self) -> None:
        compile_with_installed_mpi(self.prefix, self.program)

    def version(self) -> str:
        return f"MPICH {version_from(self.prefix / 'bin/mpichversion')}"

    def launch(self, setting: Setting) -> Launch | None:
        if setting.transport != "shm":
            return None
        # It opens a network even where no message needs one.
        variables = ["UCX_TLS=sm,self", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo"]
        if setting.oversubscribed:
            # Its shared-memory collectives never yield, and so take a time slice per piece. Its others can.
            variables += ["MPIR_CVAR_ENABLE_HEAVY_YIELD=1", "MPIR_CVAR_DEVICE_COLLECTIVES=none"]
        mpiexec = (str(self.prefix / "bin/mpiexec"), "-launcher", "fork", "-localhost", "127.0.0.1")
        return Launch(("env", *variables, *mpiexec, "-n", str(setting.ranks), str(self.program)))


class IntelMpi(Contestant):
    """Its package has no headers, and its binary interface is MPICH's."""

    name = "impi"
    prefix = INSTALLED / "impi"
    counts_in_ratio = False

    def build(self) -> None:
        compile_with_installed_mpi(self.prefix, self.program, headers=Mpich.prefix)

    def version(self) -> str:
        return f"Intel MPI {version_from('env', f'I_MPI_ROOT={self.prefix}', self.prefix / 'bin/mpiexec', '-V')}"

    def launch(self, setting: Setting) -> Launch:
        variables = [f"I_MPI_ROOT={self.prefix}", "I_MPI_PIN=0", "I_MPI_HYDRA_IFACE=lo"]
        if setting.transport == "tcp":
            variables += ["I_MPI_FABRICS=ofi", "I_MPI_COLL_INTRANODE=pt2pt", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo"]
            variables.append(f"FI_PROVIDER_PATH={self.prefix}/lib")
        else:
            variables.append("I_MPI_FABRICS=shm")
        if setting.oversubscribed:
            variables += ["I_MPI_THREAD_YIELD=2", "I_MPI_SPIN_COUNT=1"]
        mpiexec = (str(self.prefix / "bin/mpiexec"), "-launcher", "fork", "-localhost", "127.0.0.1")
        return Launch(("env", *variables, *mpiexec, "-n", str(setting.ranks), str(self.program)))


class Gloo(Contestant):
    name = "gloo"
    collectives = tuple(name for name in COLLECTIVES if name != "reducescatter")

    def build(self) -> None:
        adapter = self.program.with_suffix(".o")
        subprocess.run(["c++", "-std=c++17", *FLAGS, "-c", SOURCES / "with_gloo.cpp", "-o", adapter], check=True)
        compile_loop("cc", self.program, ["pair.c"], adapter, "-lgloo", "-lstdc++", "-pthread")

    def version(self) -> str:
        query = "#include <gloo/config.h>\nGLOO_VERSION_MAJOR GLOO_VERSION_MINOR GLOO_VERSION_PATCH"
        numbers = subprocess.check_output(["c++", "-E", "-P", "-x", "c++", "-"], input=query, text=True).split()[-3:]
        return f"Gloo {'.'.join(numbers)}"

    def launch(self, setting: Setting) -> Launch | None:
        return Launch((str(self.program),)) if setting.transport == "tcp" else None


class Floor(Contestant):
    """Not a peer: what two ranks can do with no library."""

    name = "Floor"
    counts_in_ratio = False
    setup_group = "bench"

    def build(self) -> None:
        # Like the libraries, it may work with all that the CPU has. The loop may not: how fast that writes the input
        # decides how much of it stays in the caches.
        for way in ("staged", "mapped", "socket"):
            work = Path(f"{self.program}-{way}.o")
            sources = [SOURCES / "bare.c", SOURCES / f"bare_{way}.c", Path("kernels/cpu/copy.c")]
            subprocess.run(["cc", "-std=c11", *FLAGS, "-march=native", "-r", *sources, "-o", work], check=True)
            compile_loop("cc", work.with_suffix(""), ["pair.c"], work)

    def version(self) -> str:
        return "bare loops"

    def launch(self, setting: Setting) -> Launch | None:
        if setting.oversubscribed:
            return None
        if setting.mapped_buffers:
            return Launch((f"{self.program}-mapped",), "library")
        return Launch((f"{self.program}-{'socket' if setting.transport == 'tcp' else 'staged'}",))


PEER_CLASSES: list[type[Contestant]] = [OpenMpi, OpenMpi5, Ucc, Mpich, Gloo, IntelMpi]
PEERS = {peer.name: peer for peer in PEER_CLASSES if peer is not IntelMpi or platform.machine() == "x86_64"}
