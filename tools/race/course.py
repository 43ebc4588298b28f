"""What is raced: collectives, sizes and settings."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

RANKS = 2
FLOAT_BYTES = 4
COLLECTIVES = ("allreduce", "reducescatter", "allgather", "broadcast", "alltoall")
SIZES = (8, 1 << 10, 64 << 10, 1 << 20, 16 << 20)
LARGEST_SIZE = 4 << 30  # MPI counts in int
UNITS = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10}


class Cell(NamedTuple):
    collective: str
    size: int


@dataclass(frozen=True)
class Setting:
    title: str
    transport: Literal["shm", "tcp"]
    mapped_buffers: bool = False


SETTINGS = {
    "shm": Setting("Shared memory, malloc buffers", "shm"),
    "mapped": Setting("Shared memory, tuttiMemAllocHost buffers for Tutti", "shm", mapped_buffers=True),
    "tcp": Setting("TCP on loopback", "tcp"),
}


def parse_size(text: str) -> int | None:
    """Reads a size such as 8, 64K or 16MiB, if it gives every rank whole floats."""
    match = re.fullmatch(r"(\d+)(?:([KMG])I?)?B?", text.upper())
    size = int(match[1]) * UNITS.get(match[2], 1) if match else 0
    return size if 0 < size <= LARGEST_SIZE and size % (FLOAT_BYTES * RANKS) == 0 else None


def format_size(size: int) -> str:
    return next((f"{size // unit} {letter}iB" for letter, unit in UNITS.items() if size % unit == 0), f"{size} B")
