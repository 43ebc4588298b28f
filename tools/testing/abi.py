"""Prints what programs depend on in the librccl.so.1 and the public headers of an output folder."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PUBLIC = ("nccl", "NCCL_", "tutti")
HEADERS = ("tutti.h", "nccl_device.h", "tutti/net.h", "tutti/ipc_socket.h")


def run(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def list_symbols(library: Path) -> Iterator[str]:
    yield "soname " + re.findall(r"\[(librccl[^]]*)\]", run("readelf", "-d", library))[0]
    symbols = set(run("nm", "-D", "--defined-only", "--format=just-symbols", library).split())
    for symbol in sorted(symbols):
        if not (symbol.startswith(("pnccl", "prccl", "pmsccl")) and symbol[1:] in symbols):
            yield f"symbol {symbol}" + (" and its twin" if f"p{symbol}" in symbols else "")


def list_constants(members: list[dict[str, Any]]) -> Iterator[str]:
    value = -1
    for member in members:
        given = member.get("inner", [{}])[0]
        while "value" not in given and "inner" in given:
            given = given["inner"][0]
        value = int(given.get("value", value + 1))
        yield f"{member['name']}={value}"


def list_declarations(*flags: str) -> Iterator[str]:
    """Lists what the headers that the flags include declare. A struct's fields, in order and with their types, fix its
    layout."""
    tree = run("clang-22", "-fsyntax-only", "-Xclang", "-ast-dump=json", *flags, "-xc", "/dev/null")
    body = ""  # of the struct or enum that the next typedef names
    for node in json.loads(tree)["inner"]:
        name, kind = node.get("name", ""), node["kind"]
        members = [each for each in node.get("inner", []) if each.get("kind") in ("FieldDecl", "EnumConstantDecl")]
        if kind == "RecordDecl":
            body = "; ".join(f"{field['name']}: {field['type']['qualType']}" for field in members)
            body = re.sub(r"\(unnamed [^)]*\)", "(unnamed)", body)  # clang gives the file and the line
        elif kind == "EnumDecl":
            body = " ".join(list_constants(members))
        else:
            if name.startswith(PUBLIC):
                yield f"{name}: {body or node['type']['qualType']}"
            body = ""


if __name__ == "__main__":
    out = Path(sys.argv[1])
    declarations = list_declarations(f"-I{out}/include", *(f"-include{name}" for name in HEADERS))
    print(*list_symbols(out / "lib/tutti/rccl/librccl.so.1"), *declarations, sep="\n")
