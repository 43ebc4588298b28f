"""Builds the package for pip (PEP 517), with nothing but the standard library, SCons and a C compiler.

`--config-settings prefix=DIR` takes the library from an installation. Any other setting goes to SCons.
"""

import base64
import hashlib
import importlib.util
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# A source distribution has the library inside.
LIBRARY = HERE / "library" if (HERE / "library").is_dir() else HERE.parent.parent
LIBRARY_PARTS = ("SConstruct", "core", "docs", "include", "kernels", "plugins", "tests", "tools")
VERSION = re.findall(r'TUTTI_VERSION "(.*)"', (LIBRARY / "include/tutti.h").read_text())[0]
METADATA = f"""Metadata-Version: 2.1
Name: tutti
Version: {VERSION}
Summary: Tutti's collective communication, for NumPy, PyTorch and JAX
Requires-Python: >=3.10
Provides-Extra: torch
Requires-Dist: torch>=2.10; extra == "torch"
Provides-Extra: jax
Requires-Dist: jax>=0.10; extra == "jax"
"""
ENTRY_POINTS = """[console_scripts]
tutti = tutti._command:main

[torch.backends]
tutti = _tutti_autoload:autoload
"""
TAG = "py3-none-" + sysconfig.get_platform().replace("-", "_")

Settings = dict[str, str] | None


def find_scons() -> list[str] | None:
    if importlib.util.find_spec("SCons"):
        return [sys.executable, "-m", "SCons"]
    return ["scons"] if shutil.which("scons") else None


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [] if "prefix" in (config_settings or {}) or shutil.which("scons") else ["scons"]


def build_library(settings: dict[str, str]) -> Path:
    """Gives a folder with the layout of an installation."""
    if "prefix" in settings:
        prefix = Path(settings["prefix"]).expanduser()
        if not prefix.is_absolute() or not (prefix / "lib/libtutti.a").is_file():
            raise SystemExit(f"prefix={prefix} is not the absolute path of an installation of Tutti")
        return prefix
    scons = find_scons()
    if not scons:
        raise SystemExit("Building Tutti needs SCons: install it, or leave out --no-build-isolation")
    options = {"out": "build/python", **settings}
    # pip hides the system's Python packages through these, and the system's SCons is one of them.
    hidden = ("PYTHONPATH", "PYTHONNOUSERSITE") if scons == ["scons"] else ()
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    words = [f"{name}={value}" for name, value in options.items()]
    subprocess.run([*scons, "-Q", *words], cwd=LIBRARY, env=environment, check=True)
    return LIBRARY / options["out"]


def assemble(package: Path, prefix: Path) -> None:
    shutil.copytree(HERE / "tutti", package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(prefix / "include/rccl", package / "sources/rccl")
    shutil.copy(prefix / "include/tutti.h", package / "sources")
    # The library looks for plugins in the folder "tutti" beside it, and the command in ../lib/tutti.
    (package / "lib/tutti").mkdir(parents=True)
    for plugin in prefix.glob("lib/tutti/librccl-net-*.so"):
        shutil.copy(plugin, package / "lib/tutti")
    (package / "bin").mkdir()
    subprocess.run(["strip", "-o", package / "bin/tutti", prefix / "bin/tutti"], check=True)
    command = [*shlex.split(os.environ.get("CC", "cc")), "-shared", "-fPIC", "-fvisibility=hidden", "-O2", "-s"]
    command += ["-std=gnu11", f"-I{package}/sources"]
    inputs = [*sorted(map(str, HERE.glob("native/*.c"))), str(prefix / "lib/libtutti.a"), "-lm", "-ldl", "-pthread"]
    output = ["-Wl,--exclude-libs,ALL,-z,nodelete", "-o", str(package / "lib/libtutti-python.so")]
    subprocess.run([*command, *inputs, *output], check=True)
    # For the frameworks that this build can see. Any other extension is built at its first import.
    subprocess.run([sys.executable, "-B", "-m", "tutti", "--into", package / "lib"], cwd=package.parent, check=True)


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    name = f"tutti-{VERSION}-{TAG}.whl"
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        assemble(root / "tutti", build_library(config_settings or {}))
        shutil.copy(HERE / "_tutti_autoload.py", root)
        information = prepare_metadata_for_build_wheel(folder)
        (root / information / "WHEEL").write_text(f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {TAG}\n")
        record = []
        with zipfile.ZipFile(Path(wheel_directory) / name, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as wheel:
            for file in sorted(each for each in root.rglob("*") if each.is_file()):
                digest = base64.urlsafe_b64encode(hashlib.sha256(file.read_bytes()).digest()).rstrip(b"=").decode()
                record.append(f"{file.relative_to(root)},sha256={digest},{file.stat().st_size}\n")
                wheel.write(file, file.relative_to(root))
            wheel.writestr(f"{information}/RECORD", "".join(record) + f"{information}/RECORD,,\n")
    return name


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Settings = None) -> str:
    """Without this, pip would build a whole wheel to read it."""
    folder = Path(metadata_directory) / f"tutti-{VERSION}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(METADATA)
    (folder / "entry_points.txt").write_text(ENTRY_POINTS)
    return folder.name


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    def without_caches(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if member.name.endswith("__pycache__") else member

    top = f"tutti-{VERSION}"
    with tarfile.open(Path(sdist_directory) / f"{top}.tar.gz", "w:gz") as archive:
        for name in ("pyproject.toml", "tutti_build.py", "_tutti_autoload.py", "native", "tutti"):
            archive.add(HERE / name, f"{top}/{name}", filter=without_caches)
        for name in LIBRARY_PARTS:
            archive.add(LIBRARY / name, f"{top}/library/{name}", filter=without_caches)
        member = tarfile.TarInfo(f"{top}/PKG-INFO")
        member.size = len(METADATA)
        archive.addfile(member, io.BytesIO(METADATA.encode()))
    return f"{top}.tar.gz"
