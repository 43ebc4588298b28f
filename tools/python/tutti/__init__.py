"""Collective communication on arrays and buffers. Import `tutti.torch` or `tutti.jax` for a framework."""

from tutti._communicator import Communicator, Op
from tutti._library import VERSION as __version__  # noqa: N811
from tutti._library import Error, unique_id

__all__ = ["Communicator", "Error", "Op", "__version__", "unique_id"]
