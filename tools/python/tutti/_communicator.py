"""tutti.Communicator. The checks of the arguments and the waits are in native/."""

import array
import sys
from collections.abc import Callable, Iterable, Sequence
from ctypes import byref, c_int
from typing import Any, Literal, NoReturn, TypeVar, overload

from tutti._joining import join
from tutti._library import api, check, native

Op = Literal["sum", "prod", "max", "min", "mean"]

if sys.version_info >= (3, 12):
    from collections.abc import Buffer
else:  # the protocol has no name yet, and NumPy's annotations do not claim it
    Buffer = object

Data = TypeVar("Data", bound=Buffer)
Out = TypeVar("Out", bound=Buffer)
Send = tuple[Buffer, int] | tuple[Buffer, int, int]
Receive = tuple[Buffer, int | None] | tuple[Buffer, int | None, int]

# As in native/collectives.c.
_ALL_REDUCE, _REDUCE, _REDUCE_SCATTER, _BROADCAST, _ALL_GATHER, _GATHER, _SCATTER, _ALL_TO_ALL = range(8)

# Each waits for the calls that a framework has begun, and runs on threads of its own.
framework_barriers: list[Callable[[], None]] = []


def _allocate_like(data: object, times: int, parts: int) -> Any:
    """Makes a buffer of data's kind, whose first axis is `times / parts` as long. Gives None for an unknown kind."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(data, numpy.ndarray | numpy.generic):
        rows, *others = data.shape or (1,)
        return numpy.empty((rows * times // parts, *others), data.dtype)
    if isinstance(data, bytes | bytearray):
        return bytearray(len(data) * times // parts)
    if isinstance(data, array.array):
        return array.array(data.typecode, bytes(len(data) * times // parts * data.itemsize))
    return None


class Communicator:
    """A rank's part in a communicator for host memory.

    With no id, it joins the job that a launcher has started. `timeout` is in seconds, in place of TUTTI_TIMEOUT.
    `name` is what errors and `tutti status` call it.

    The methods take NumPy arrays and any other buffers, and return when the buffers are the program's again. Blocks
    lie one after another along the first axis, in rank order.
    """

    __module__ = "tutti"

    rank: int
    size: int

    def __init__(
        self,
        unique_id: bytes | None = None,
        rank: int | None = None,
        size: int | None = None,
        *,
        timeout: float | None = None,
        name: str | None = None,
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"the name is {name!r}, and must be a string")
        encoded_name = None if name is None else name.encode()
        handle = join(unique_id, rank, size, timeout)
        self._address: int = native.adopt(handle.value, encoded_name)
        self._is_lent = False
        own_rank, count = c_int(), c_int()
        check(api.rank(handle, byref(own_rank)) or api.count(handle, byref(count)))
        self.rank, self.size = own_rank.value, count.value

    @property
    def address(self) -> int:
        """Of its ncclComm_t, which is null once it is closed."""
        self._is_lent = True
        return self._address

    def _take_turn(self) -> int:
        """Keeps this call behind those that JAX has yet to run, which peers could otherwise pair it with."""
        if self._is_lent:
            for wait in framework_barriers:
                wait()
        return self._address

    def _make_output(self, data: object, times: int, parts: int) -> Any:
        try:
            return _allocate_like(data, times, parts)
        except MemoryError:
            native.reject_collective(self._take_turn())
            raise

    @overload
    def all_reduce(self, data: Data, op: Op = ..., *, out: None = ...) -> Data: ...
    @overload
    def all_reduce(self, data: Buffer, op: Op = ..., *, out: Out) -> Out: ...
    def all_reduce(self, data: Buffer, op: Op = "sum", *, out: Buffer | None = None) -> Buffer:
        """Combines all ranks' data, in place or into `out`. Returns the buffer that has the result."""
        native.collective(self._take_turn(), _ALL_REDUCE, data, out, op, 0)
        return data if out is None else out

    def reduce(self, data: Buffer, op: Op = "sum", *, root: int = 0, out: Buffer | None = None) -> Any:
        """Like `all_reduce` on the root. The other ranks write nothing, and get None."""
        native.collective(self._take_turn(), _REDUCE, data, out, op, root)
        return None if root != self.rank else data if out is None else out

    @overload
    def reduce_scatter(self, data: Buffer, op: Op = ..., *, out: None = ...) -> Any: ...
    @overload
    def reduce_scatter(self, data: Buffer, op: Op = ..., *, out: Out) -> Out: ...
    def reduce_scatter(self, data: Buffer, op: Op = "sum", *, out: Buffer | None = None) -> Any:
        """Gives rank r the combination of all ranks' block r, in `out` or in a new buffer."""
        if out is None:
            out = self._make_output(data, 1, self.size)
        native.collective(self._take_turn(), _REDUCE_SCATTER, data, out, op, 0)
        return out

    @overload
    def broadcast(self, data: Data, root: int = ..., *, out: None = ...) -> Data: ...
    @overload
    def broadcast(self, data: Buffer | None, root: int = ..., *, out: Out) -> Out: ...
    def broadcast(self, data: Buffer | None, root: int = 0, *, out: Buffer | None = None) -> Buffer | None:
        """Gives every rank the root's data, in place or in `out`. Returns the buffer that has it."""
        native.collective(self._take_turn(), _BROADCAST, data, out, None, root)
        return data if out is None else out

    @overload
    def all_gather(self, data: Buffer, *, out: None = ...) -> Any: ...
    @overload
    def all_gather(self, data: Buffer, *, out: Out) -> Out: ...
    def all_gather(self, data: Buffer, *, out: Buffer | None = None) -> Any:
        """Concatenates all ranks' data, in `out` or in a new buffer."""
        if out is None:
            out = self._make_output(data, self.size, 1)
        native.collective(self._take_turn(), _ALL_GATHER, data, out, None, 0)
        return out

    def gather(self, data: Buffer, root: int = 0, *, out: Buffer | None = None) -> Any:
        """Like `all_gather` on the root. The other ranks write nothing, and get None."""
        if out is None and root == self.rank:
            out = self._make_output(data, self.size, 1)
        native.collective(self._take_turn(), _GATHER, data, out, None, root)
        return out if root == self.rank else None

    def scatter(self, data: Buffer | None, root: int = 0, *, out: Out) -> Out:
        """Puts block r of the root's data into rank r's `out`. The other ranks' `data` is not used."""
        native.collective(self._take_turn(), _SCATTER, data, out, None, root)
        return out

    @overload
    def all_to_all(self, data: Data, *, out: None = ...) -> Data: ...
    @overload
    def all_to_all(self, data: Buffer, *, out: Out) -> Out: ...
    def all_to_all(self, data: Buffer, *, out: Buffer | None = None) -> Buffer:
        """Sends block r to rank r, and puts what rank r sends into block r, in place or in `out`."""
        native.collective(self._take_turn(), _ALL_TO_ALL, data, out, None, 0)
        return data if out is None else out

    def all_to_all_v(self, data: Buffer, send_counts: Sequence[int], recv_counts: Sequence[int], *, out: Out) -> Out:
        """Like `all_to_all`, with blocks of the given lengths along the first axis."""
        native.all_to_all_v(self._take_turn(), data, send_counts, out, recv_counts)
        return out

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        native.barrier(self._take_turn())

    def send(self, data: Buffer, dest: int, *, tag: int = 0) -> None:
        """May wait for the receive, which must be of as many bytes."""
        native.exchange(self._take_turn(), "send", 1, data, dest, tag)

    def recv(self, out: Buffer, source: int | None = None, *, tag: int = 0) -> int:
        """Receives from `source`, or from any other rank if that is None. Returns the sender's rank."""
        sources: tuple[int] = native.exchange(self._take_turn(), "recv", 0, out, source, tag)
        return sources[0]

    def sendrecv(self, data: Buffer, dest: int, out: Buffer, source: int | None = None, *, tag: int = 0) -> int:
        """Sends and receives at once, so that a ring cannot deadlock. Returns the sender's rank."""
        sources: tuple[int] = native.exchange(self._take_turn(), "sendrecv", 1, data, dest, tag, out, source, tag)
        return sources[0]

    def exchange(self, sends: Iterable[Send] = (), recvs: Iterable[Receive] = ()) -> tuple[int, ...]:
        """Like `sendrecv` for any number of `(buffer, peer)` or `(buffer, peer, tag)`. Returns the senders' ranks."""
        sent, received = _flatten("sends", sends), _flatten("recvs", recvs)
        sources: tuple[int, ...] = native.exchange(self._take_turn(), "exchange", len(sent) // 3, *sent, *received)
        return sources

    def close(self) -> None:
        """Leaves the communicator. The calls that other threads are waiting in raise `Error`."""
        try:
            self._take_turn()
        finally:
            native.close(self._address)

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator cannot be copied or pickled: each process joins with its own")


def _flatten(name: str, messages: Iterable[Sequence[object]]) -> list[object]:
    flat: list[object] = []
    for message in messages:
        if not isinstance(message, tuple | list) or len(message) not in (2, 3):
            raise TypeError(f"exchange: each of {name} must be (buffer, peer) or (buffer, peer, tag)")
        flat += (*message, 0)[:3]
    return flat
