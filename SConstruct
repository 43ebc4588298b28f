"""Builds Tutti. The output folder has the layout of an installation; `scons -h` lists the options."""

import os
import re
import shlex
import subprocess

from SCons.Script import (
    ARGUMENTS,
    COMMAND_LINE_TARGETS,
    Action,
    BoolVariable,
    Dir,
    EnumVariable,
    Environment,
    Exit,
    Export,
    File,
    Help,
    SConscript,
    SetOption,
    Split,
    Variables,
)

SANITIZERS = {"none": "", "address": "address,undefined", "thread": "thread"}
FEW_GPUS = "gfx942,gfx1201"  # sanitizers do not look at GPU code

sanitizer = ARGUMENTS.get("sanitize", "none")
options = Variables(None, ARGUMENTS)
options.AddVariables(
    ("prefix", "where `scons install` puts Tutti", "/usr/local"),
    ("DESTDIR", "a folder to put before the prefix, to stage a package", os.environ.get("DESTDIR", "")),
    ("out", "the output folder", "build" if sanitizer == "none" else f"build/{sanitizer}"),
    EnumVariable("sanitize", "the sanitizer; address includes undefined", "none", list(SANITIZERS)),
    BoolVariable("werror", "treat warnings as errors", False),
    (
        "gpu_targets",
        "a comma list of GPUs to build kernels for, all or none",
        "all" if sanitizer == "none" else FEW_GPUS,
    ),
    ("HIPCC", "a clang that builds for AMD's GPUs, if not the first found", ""),
    ("NVCC", "NVIDIA's compiler, if not the first found", ""),
    ("CC", "the C compiler", os.environ.get("CC", "cc")),
    ("cflags", "more compiler flags", os.environ.get("CFLAGS", "")),
    ("ldflags", "more linker flags", os.environ.get("LDFLAGS", "")),
)
env = Environment(variables=options, ENV=os.environ, tools=["gcc", "ar", "gnulink", "textfile", "compilation_db"])
options.Update(env)
Help("Targets: none (library, plugins and command), examples, tests, install, compile-commands.\n")
Help(options.GenerateHelpText(env))
if options.UnknownVariables():
    print(f"Unknown option: {', '.join(options.UnknownVariables())}. `scons -h` lists them.")
    Exit(2)

out = env.Dir(env["out"])
os.makedirs(out.abspath, exist_ok=True)
env.SConsignFile(out.File("signatures").abspath)
SetOption("num_jobs", len(os.sched_getaffinity(0)))

env.Replace(
    OUT=out,
    prefix=os.path.abspath(os.path.expanduser(env["prefix"])),
    VERSION=re.findall(r'TUTTI_VERSION "(.*)"', File("include/tutti.h").get_text_contents())[0],
    CPPPATH=["#", "#include"],
    CPPDEFINES=["_GNU_SOURCE"],
    # A fused multiply-add would give other bits on some CPUs than on others.
    CFLAGS=Split("-std=c11 -O2 -g -fPIC -fvisibility=hidden -ffp-contract=off -pthread"),
    CCFLAGS=Split("-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wno-unused-parameter"),
    LINKFLAGS=["-pthread", *env.Split(env["ldflags"])],
    SYSTEM_LIBS=["m", "dl"],
    SANITIZER_FLAGS=[] if sanitizer == "none" else [f"-fsanitize={SANITIZERS[sanitizer]}", "-fno-sanitize-recover=all"],
    CCCOMSTR="cc $SOURCE",
    SHCCCOMSTR="cc $SOURCE",
    ARCOMSTR="ar $TARGET",
    RANLIBCOMSTR="index $TARGET",
    LINKCOMSTR="link $TARGET",
    SHLINKCOMSTR="link $TARGET",
)
if sanitizer != "none":  # reports need only line numbers, and the rest takes a fifth of the compiler's time
    env.Append(CCFLAGS=["-g1"])
env.Append(CCFLAGS=env.Split(env["cflags"]) + (["-Werror"] if env["werror"] else []))
env.Append(CCFLAGS=env["SANITIZER_FLAGS"], LINKFLAGS=env["SANITIZER_FLAGS"])
Export("env")


def folder(name: str) -> list:
    """Reads a folder's SConscript, and gives what that returns."""
    return SConscript(f"{name}/SConscript", variant_dir=out.Dir(f"objects/{name}"), duplicate=False)


def has_header(name: str) -> bool:
    command = f"{env['CC']} {env['cflags']} -E -x c -include {name} /dev/null"
    return subprocess.run(command, shell=True, capture_output=True, check=False).returncode == 0


def record_options() -> list:
    """Lets a test repeat this build elsewhere, and find its objects up to date."""
    places = ("out", "prefix", "DESTDIR")
    words = [shlex.quote(f"{name}={value}") for name, value in ARGUMENTS.items() if name not in places]
    return env.Textfile("$OUT/tests/options.txt", [env.Value(" ".join(words))])


def make_link(target: list, source: list, env) -> None:
    os.symlink(source[0].name, target[0].abspath)


def link_beside(link, file) -> list:
    """Makes a symbolic link to a file in the same folder. `scons install` keeps it a link."""
    built = env.Command(link, file, Action(make_link, "link $TARGET"))
    built[0].attributes.linked_name = built[0].sources[0].name
    return built


Export("has_header", "link_beside")
socket_objects, plugins = folder("plugins")
common_objects, gpu_objects, host_only_objects = folder("core")
common_objects += folder("kernels") + socket_objects
library = env.StaticLibrary("$OUT/lib/tutti", common_objects + gpu_objects + folder("kernels/hip"))
host_library = env.StaticLibrary("$OUT/lib/tutti-host", common_objects + host_only_objects)
Export("library", "plugins")
product = library + host_library + plugins + folder("include") + folder("tools")
env.Default(product)
examples = env.Alias("examples", [product, folder("docs")])
if has_header("cmocka.h"):
    env.Alias("tests", [examples, record_options(), folder("tests")])
else:
    print("Left out: the tests, since the compiler finds no cmocka.h. `tools/setup test` installs libcmocka-dev.")
    if "tests" in COMMAND_LINE_TARGETS:
        Exit(2)
env.Alias("compile-commands", env.CompilationDatabase("$OUT/compile_commands.json"))
# A package is staged under DESTDIR, and later unpacked at the prefix. env.Dir would expand a $ in the name.
destination = Dir("#").Dir(os.path.abspath(os.path.expanduser(env["DESTDIR"]) + env["prefix"]))
for built in product:
    installed = destination.File(out.rel_path(built))
    linked_name = getattr(built.attributes, "linked_name", None)
    if installed == built:  # the output folder is the prefix
        env.Alias("install", built)
    elif linked_name:
        env.Alias("install", link_beside(installed, installed.dir.File(linked_name)))
    else:
        env.Alias("install", env.InstallAs(installed, built))
