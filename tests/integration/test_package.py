"""Installing the Python package in each way, into an environment that has no framework."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from support import BUILD, ROOT, SITE, from_manual, run

PACKAGE = ROOT / "tools/python"
PIP = f"{sys.executable} -m pip --python venv/bin/python --disable-pip-version-check"
BUILT = f"--no-index -C prefix={BUILD}"
JOIN = """
import sys, tutti
with tutti.Communicator() as comm:
    assert not {"torch", "jax"} & set(sys.modules)
    sys.stdout.write(f"{tutti.__version__} has {len(comm.all_gather(b'x'))} ranks\\n")
"""
TYPED = """
import tutti
comm = tutti.Communicator()
name: str = comm.rank
name = comm.all_gather(b"", out=bytearray())
comm.all_reduce(bytearray(), "total")
"""
PLUGIN = "/site-packages/tutti/lib/tutti/librccl-net-socket.so"


@pytest.fixture(autouse=True)
def environment(in_own_folder):
    run(f"{sys.executable} -m venv --without-pip venv")


def assert_works():
    """With nothing on the PATH but the environment."""
    settings = {"JOIN": JOIN, "NCCL_NET_PLUGIN": "socket", "NCCL_DEBUG": "INFO"}
    output = run('PATH=$PWD/venv/bin tutti run -n 2 -- python -c "$JOIN"', **settings)
    assert output.count(f"{run('tutti --version').split()[1]} has 2 ranks") == 2
    assert output.count(f"{PLUGIN})") == 2
    output = run("PATH=$PWD/venv/bin tutti run -n 2 -- tutti perf all_reduce -b 8 -e 8", **settings)
    assert output.count(PLUGIN.replace("/lib/", "/bin/../lib/")) + output.count(f"{PLUGIN})") == 2


def test_from_the_folder():
    run(f"{PIP} install {BUILT} {PACKAGE}")
    assert_works()
    assert "No module named 'torch'" in run("venv/bin/python -c 'import tutti.torch'", status=1)
    run(f"{PIP} uninstall -y tutti && ! ls venv/lib/*/site-packages/tutti* && ! ls venv/bin/tutti")


def test_the_command_passes_on_its_status_and_ignores_no_more_signals_than_the_librarys():
    rank = "run -n 1 -- sh -c 'grep SigIgn /proc/self/status; exit 3'"
    assert run(f"{SITE}/bin/tutti {rank}", 3, PYTHONPATH=SITE).split()[:2] == run(f"tutti {rank}", 3).split()[:2]


def test_from_a_wheel_that_was_made_from_a_source_distribution():
    run(f"""{sys.executable} -B -c 'import tutti_build; tutti_build.build_sdist(".")'""", PYTHONPATH=PACKAGE)
    run(f"{PIP} wheel {BUILT} tutti-*.tar.gz && {PIP} install --no-index tutti-*.whl")
    assert_works()


@pytest.mark.parametrize(
    "options",
    ["--no-index -C gpu_targets=none -C 'cflags=-O1 -g0'", f"--no-build-isolation {BUILT}"],
    ids=["isolated", "not"],
)
def test_from_a_git_url_with_only_a_c_compiler_and_scons(options):
    Path("path").mkdir()
    for tool in "cc", "as", "ld", "ar", "ranlib", "strip", "scons", "git", "sh":
        Path("path", tool).symlink_to(shutil.which(tool))
    files = "git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T -"
    run(f"mkdir copy && (cd {ROOT} && {files}) | tar -x -C copy")
    run("cd copy && git init -q && git add . && git -c user.name=test -c user.email=test@example.org commit -qm all")
    url = f"git+file://{Path.cwd()}/copy#subdirectory=tools/python"
    run(f"PATH=$PWD/path {PIP} install {options} '{url}'", seconds=400)
    assert_works()


def test_a_framework_that_the_build_can_see_needs_no_compiler_later():
    Path("frameworks").mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if package.name.startswith(("jax", "numpy", "scipy", "ml_dtypes", "opt_einsum")):
            Path("frameworks", package.name).symlink_to(package)
    seen = {"PYTHONPATH": Path.cwd() / "frameworks", "XDG_CACHE_HOME": Path.cwd() / "cache"}
    run(f"{PIP} install --no-build-isolation {BUILT} {PACKAGE}", **seen)
    run("venv/bin/python -c 'import tutti.jax'", CC="false", **seen)
    output = run(
        "rm venv/lib/*/site-packages/tutti/lib/jax-*; venv/bin/python -c 'import tutti.jax'", 1, CC="false", **seen
    )
    assert "cannot compile Tutti's extension for jax" in output


def test_the_librarys_symbols_are_hidden():
    symbols = run(f"nm -D --defined-only --format=just-symbols {SITE}/tutti/lib/libtutti-python.so")
    assert symbols.split() == ["tutti_python_api", "tutti_python_set_up", "tutti_python_version"]
    assert "ccl" not in run(f"readelf -d {SITE}/tutti/lib/libtutti-python.so")


def test_it_is_typed():
    Path("user.py").write_text(TYPED)
    run(f"{PIP} install {BUILT} {PACKAGE}")
    # On the path of Python, a package counts as installed, and is read only if it says that it is typed.
    output = run("PYTHONPATH=$(echo $PWD/venv/lib/*.12/site-packages) mypy user.py", status=1)
    for words in 'expression has type "int"', "user.py:5: error: ", 'of "all_reduce"', "Found 3 errors":
        assert words in output


def test_the_manuals_communicator_and_its_errors():
    Path("example.py").write_text(from_manual("docs/python.md", "import tutti\n"))
    assert "of 2" in run(f"tutti run -n 2 -- {sys.executable} example.py", PYTHONPATH=SITE)
    alone = "import tutti; tutti.Communicator(tutti.unique_id(), 0, 2, timeout=0.1)"
    assert "Error: " in (output := run(f"{sys.executable} -c '{alone}'", status=1, PYTHONPATH=SITE))
    assert "these never came: 1" in output
