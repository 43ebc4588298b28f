"""Runs a clang command for an AMD GPU, and fails if the code may have met a known fault of LLVM 22.

The pass StructurizeCFG hoists a free instruction, such as a cast, out of an "else" block, and then rewires the phi that
takes its value. That is right only for a plain if-else. Elsewhere some lanes can get another path's value, or none
(LLVM's pull request 183792). No option turns it off, so this compares the blocks before and after the pass.
"""

import re
import subprocess
import sys
from dataclasses import dataclass, field

DUMP_OPTIONS = ["-fno-discard-value-names", "-mllvm", "-print-after=unify-loop-exits,amdgpu-annotate-uniform"]
DUMP = re.compile(r"^(?:; )?\*\*\* IR Dump After .*?^define [^@]*@(\w+)(.*?)^}\n", re.MULTILINE | re.DOTALL)


@dataclass
class Block:
    predecessors: list[str]
    successors: list[str] = field(default_factory=list)
    instructions: int = 0  # apart from the kinds that the pass adds and removes


def read_blocks(function: str) -> dict[str, Block]:
    blocks = {}
    block = Block([])
    for line in function.splitlines():
        if label := re.match(r"([\w.$-]+):(.*)", line):
            block = blocks[label[1]] = Block(re.findall(r"%([\w.$-]+)", label[2]))
        elif line.startswith("  br "):
            block.successors = re.findall(r"label %([\w.$-]+)", line)
        elif line.startswith("  ") and not re.search(r"= (phi|xor i1) ", line):
            block.instructions += 1
    return blocks


def is_in_plain_if_else(name: str, blocks: dict[str, Block]) -> bool:
    block = blocks[name]
    sides = {side for branch in block.predecessors for side in blocks[branch].successors}
    return all(set(blocks[join].predecessors) == sides for join in block.successors) and all(
        blocks[side].successors == block.successors for side in sides
    )


def find_unsafe_hoists(diagnostics: str) -> list[str]:
    dumps = DUMP.findall(diagnostics)
    found = []
    for first in range(0, len(dumps), 2):
        before, after = (read_blocks(function) for _, function in dumps[first : first + 2])
        for name, block in before.items():
            # Only the compiler's own blocks have numbers, which change.
            has_lost = not name.isdigit() and after.get(name, block).instructions < block.instructions
            if has_lost and not is_in_plain_if_else(name, before):
                found.append(f"the block {name} of {dumps[first][0]}")
    return found


def main(command: list[str]) -> int:
    compiled = subprocess.run(command + DUMP_OPTIONS, stderr=subprocess.PIPE, text=True, errors="replace", check=False)
    sys.stderr.write(DUMP.sub("", compiled.stderr))
    hoists = [] if compiled.returncode else find_unsafe_hoists(compiled.stderr)
    for place in hoists:
        print(
            f"error: {command[0]} may have miscompiled {place} (see {sys.argv[0]}). "
            "Set HIPCC to another clang, such as 20 or 23, or change the source so that the block needs no cast.",
            file=sys.stderr,
        )
    return int(bool(compiled.returncode or hoists))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
