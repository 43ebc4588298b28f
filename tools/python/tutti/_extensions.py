"""An extension must match its framework's build, so it is compiled where that is installed, and kept."""

import fcntl
import hashlib
import os
import shlex
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from tutti._library import PACKAGE

SOURCES = PACKAGE / "sources"


@dataclass(frozen=True)
class Recipe:
    name: str
    built_for: str
    command: list[str]

    @property
    def file_name(self) -> str:
        sources = b"".join(file.read_bytes() for file in sorted(SOURCES.rglob("*.*")))
        identity = f"{self.built_for} {sysconfig.get_platform()}".encode()
        return f"{self.name}-{hashlib.sha256(identity + sources).hexdigest()[:16]}.so"


def _compile_with(variable: str, default: str, source: str, *flags: str) -> list[str]:
    compiler = shlex.split(os.environ.get(variable, default))
    return [*compiler, "-shared", "-fPIC", "-fvisibility=hidden", "-s", f"-I{SOURCES}", str(SOURCES / source), *flags]


def torch_recipe() -> Recipe:
    import torch

    if not torch.distributed.is_available():
        raise ImportError("this PyTorch was built without torch.distributed")
    root, abi = Path(torch.__file__).parent, int(torch.compiled_with_cxx11_abi())
    # conda keeps the headers in its prefix.
    headers = [root / "include", Path(sys.base_prefix) / "include", Path(sysconfig.get_path("include"))]
    flags = ["-std=c++20" if torch.__version__ >= "2.12" else "-std=c++17", "-O1", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"]
    flags += [f"-isystem{folder}" for folder in headers]
    flags += [f"-L{root}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    built_for = f"{torch.__version__} {torch.version.git_version} {abi} {sysconfig.get_config_var('SOABI')}"
    return Recipe("torch", built_for, _compile_with("CXX", "c++", "torch_backend.cpp", *flags))


def jax_recipe() -> Recipe:
    import jax
    import jaxlib

    flags = ["-O2", f"-isystem{jax.ffi.include_dir()}"]
    return Recipe("jax", jaxlib.__version__, _compile_with("CC", "cc", "jax_handler.c", *flags))


RECIPES = {"torch": torch_recipe, "jax": jax_recipe}


def compile_into(recipe: Recipe, folder: Path) -> Path:
    target = folder / recipe.file_name
    partial = folder / f"{target.name}.{os.urandom(8).hex()}"
    print(f"tutti: compiling the extension for {recipe.name} into {folder}, once", file=sys.stderr, flush=True)
    try:
        subprocess.run([*recipe.command, "-o", partial], capture_output=True, text=True, check=True)
        partial.replace(target)
    except (OSError, subprocess.CalledProcessError) as error:
        detail = error.stderr[:4000] if isinstance(error, subprocess.CalledProcessError) else error
        raise ImportError(
            f"cannot compile Tutti's extension for {recipe.name}. It needs a compiler and Python's headers; "
            f"`python -m tutti` builds it ahead of time on a machine that has them.\n{detail}"
        ) from error
    finally:
        partial.unlink(missing_ok=True)
    return target


def obtain(recipe: Recipe) -> Path:
    """Of ranks that start together, one compiles and the others wait."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tutti"
    name = recipe.file_name
    for folder in (PACKAGE / "lib", cache):
        if (folder / name).is_file():
            return folder / name
    try:
        cache.mkdir(parents=True, exist_ok=True)
        lock = (cache / f"{name}.lock").open("w")
    except OSError as error:
        raise ImportError(f"cannot keep Tutti's extension in {cache}: {error}. Set XDG_CACHE_HOME") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            print(f"tutti: {cache} has no locks, so each rank compiles", file=sys.stderr)
        return cache / name if (cache / name).is_file() else compile_into(recipe, cache)
