"""Prints each way in which an output folder's headers or drop-in differ from an installation of NCCL.

usage: compare_nccl.py headers|symbols OUT NCCL
"""

import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from abi import list_declarations, run

# NCCL's headers need no more of CUDA's than this.
CUDA_RUNTIME = """
#include <stdbool.h>
#include <stddef.h>
#define cudaStream_t hipStream_t
#define cudaEvent_t hipEvent_t
#define NCCL_OS_LINUX 1
typedef struct ihipStream_t *hipStream_t;
typedef struct ihipEvent_t *hipEvent_t;
typedef int CUmemLocationType;
"""
SYNONYMS = {"const ncclComm_t": "ncclComm_t", "_Bool": "bool", "(void)": "()"}
VERSION_MACROS = ("NCCL_MINOR", "NCCL_PATCH", "NCCL_VERSION_CODE")
# Of the device API's types, Tutti defines these. It only names the others.
DEVICE_TYPES = ("ncclCommProperties_t", "ncclGinType_t", "ncclGinConnectionType_t", "ncclCftTeamMode_t", "ncclCftLeId")
INITIALIZED_TYPES = {
    "NCCL_CONFIG_INITIALIZER": "ncclConfig_t",
    "NCCL_COLLCONFIG_INITIALIZER": "ncclCollConfig_t",
    "NCCL_SIM_INFO_INITIALIZER": "ncclSimInfo_t",
    "NCCL_ENCRYPTION_CONFIG_INITIALIZER": "ncclEncryptionConfig_t",
    "NCCL_COMM_PROPERTIES_INITIALIZER": "ncclCommProperties_t",
}


def list_functions(library: Path) -> set[str]:
    return set(run("nm", "-D", "--defined-only", "--format=just-symbols", library).split())


def read_declarations(*flags: str) -> dict[str, str]:
    text = "\n".join(list_declarations(*flags))
    for spelling, same in SYNONYMS.items():
        text = text.replace(spelling, same)
    return dict(line.split(": ", 1) for line in text.splitlines())


def evaluate(macros: list[str], folder: Path, *flags: str) -> dict[str, str]:
    """Gives the macros' values, and the bytes of each initializer's struct without its version."""
    program = ["#include <stdio.h>", "int main(void) {"]
    program += [f'printf("{macro} %g\\n", (double)(size_t)({macro}));' for macro in macros if macro.endswith("_PTR")]
    program += [f'printf("{macro} %f\\n", (double)({macro}));' for macro in macros if not macro.endswith("_PTR")]
    for macro, struct in INITIALIZED_TYPES.items():
        program += [
            f'{{ static {struct} s = {macro}; s.version = 0; printf("{macro} ");',
            'for (size_t i = 0; i < sizeof s; i++) printf("%02x", ((unsigned char *)&s)[i]); puts(""); }',
        ]
    program += ['printf("ncclTeam_t %zu,%zu,%zu\\n", offsetof(ncclTeam_t, rank), offsetof(ncclTeam_t, stride),']
    program += ["sizeof(ncclTeam_t)); }"]
    (folder / "values.c").write_text("\n".join(program))
    run("cc", "-w", *flags, folder / "values.c", "-o", folder / "values")
    return dict(line.split() for line in run(folder / "values").splitlines())


def compare(theirs: dict[str, str], ours: dict[str, str]) -> Iterator[str]:
    for name, wanted in theirs.items():
        if ours.get(name) != wanted:
            yield f"{name} differs\n  NCCL:  {wanted}\n  Tutti: {ours.get(name, 'missing')}"


def compare_headers(out: Path, nccl: Path, folder: Path) -> Iterator[str]:
    (folder / "cuda_runtime.h").write_text(CUDA_RUNTIME)
    (folder / "cuda_fp16.h").touch()
    (folder / "cuda.h").touch()
    their_core = [f"-I{folder}", f"-I{nccl}/include", "-includenccl.h"]
    their_all = [*their_core, "-includenccl_device/host.h"]
    our_all = [f"-I{out}/include", "-includenccl_device.h"]

    exported = list_functions(nccl / "lib/libnccl.so.2")
    theirs, ours = read_declarations(*their_core), read_declarations(*our_all)
    theirs |= {name: text for name, text in read_declarations(*their_all).items() if name in (*exported, *DEVICE_TYPES)}
    del theirs["ncclRedOp_dummy_t"]  # NCCL's header uses it only to find the size of an enum
    # RCCL has two older names for the 8-bit floats.
    ours["ncclDataType_t"] = re.sub(r" ncclFp8\w+=\d+", "", ours["ncclDataType_t"])
    yield from compare(theirs, ours)

    macros = re.findall(r"^#define (NCCL_\w+) [^{\"\n]+$", (nccl / "include/nccl.h").read_text(), re.MULTILINE)
    macros = [macro for macro in macros if macro not in VERSION_MACROS and "NULL" not in macro]
    yield from compare(evaluate(macros, folder, *their_all), evaluate(macros, folder, *our_all))
    print(f"compared {len(theirs)} declarations and {len(macros)} macros")


def compare_symbols(out: Path, nccl: Path) -> Iterator[str]:
    theirs = list_functions(nccl / "lib/libnccl.so.2")
    yield from (f"{name} is missing" for name in sorted(theirs - list_functions(out / "lib/tutti/rccl/librccl.so.1")))
    print(f"compared {len(theirs)} symbols")


if __name__ == "__main__":
    subject, out, nccl = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    with tempfile.TemporaryDirectory() as scratch:
        found = compare_symbols(out, nccl) if subject == "symbols" else compare_headers(out, nccl, Path(scratch))
        sys.exit("\n".join(found) or None)
