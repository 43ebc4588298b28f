"""What is raced: collectives, sizes and settings."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

CPUS = 2
FLOAT_BYTES = 4
COLLECTIVES = ("allreduce", "reducescatter", "allgather", "broadcast", "alltoall")
SIZES = (8, 1 << 10, 64 << 10, 1 << 20, 16 << 20)
# Powers of two, between sizes that hold an odd number of floats.
SWEEP_SIZES = (
    *(8, 60, 256, 1004, 4 << 10, 12_004, 32 << 10, 100_004),
    *(256 << 10, 500_004, 1 << 20, 2_000_004, 4 << 20, 7_000_004, 20_000_004, 64 << 20),
)
LARGEST_SIZE = 4 << 30  # MPI counts in int
UNITS = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10}


class Cell(NamedTuple):
    collective: str
    size: int


TRIP = Cell("trip", 0)
Times = dict[Cell, float]
Distance = Literal["near", "far"]
DISTANCES: tuple[Distance, ...] = ("near", "far")


@dataclass(frozen=True)
class Setting:
    title: str
    transport: Literal["shm", "tcp"]
    mapped_buffers: bool = False
    ranks: int = CPUS
    queued: bool = False

    @property
    def oversubscribed(self) -> bool:
        return self.ranks > CPUS


SETTINGS = {
    "shm": Setting("Shared memory, malloc buffers", "shm"),
    "mapped": Setting("Shared memory, tuttiMemAllocHost buffers for Tutti", "shm", mapped_buffers=True),
    "tcp": Setting("TCP on loopback", "tcp"),
    "crowded": Setting(f"Shared memory, {2 * CPUS} ranks on {CPUS} cores", "shm", ranks=2 * CPUS),
}


def parse_size(text: str) -> int | None:
    """Reads a size such as 8, 64K or 16MiB, if it holds whole floats."""
    match = re.fullmatch(r"(\d+)(?:([KMG])I?)?B?", text.upper())
    size = int(match[1]) * UNITS.get(match[2], 1) if match else 0
    return size if 0 < size <= LARGEST_SIZE and size % FLOAT_BYTES == 0 else None


def format_size(size: int) -> str:
    return next((f"{size // unit} {letter}iB" for letter, unit in UNITS.items() if size % unit == 0), f"{size} B")
