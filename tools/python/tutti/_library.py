"""Making and ending communicators, through ctypes."""

import ctypes
import math
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
ID_BYTES = 128
LONGEST_TIMEOUT = 2**31 - 1


class _Id(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * ID_BYTES),)


class _Options(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("timeout", c_int), ("host_only", c_int), ("blocking", c_int))


class _Api(ctypes.Structure):
    """The first rows of struct tutti_api."""

    _fields_ = (
        ("last_error", CFUNCTYPE(c_char_p, c_void_p)),
        ("unique_id", CFUNCTYPE(c_int, POINTER(_Id))),
        ("init_rank", CFUNCTYPE(c_int, POINTER(c_void_p), c_int, _Id, c_int, POINTER(_Options))),
        ("init_from_env", CFUNCTYPE(c_int, POINTER(c_void_p), POINTER(_Options))),
        ("rank", CFUNCTYPE(c_int, c_void_p, POINTER(c_int))),
        ("count", CFUNCTYPE(c_int, c_void_p, POINTER(c_int))),
        ("destroy", CFUNCTYPE(c_int, c_void_p)),
    )


try:
    _library = ctypes.CDLL(str(PACKAGE / "lib/libtutti-python.so"))
except OSError as error:
    raise ImportError(f"Tutti's library does not load. Was the package installed with pip? {error}") from error
_api = _Api.in_dll(_library, "tutti_python_api")
API_ADDRESS = ctypes.addressof(_api)
VERSION = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(_library, "tutti_python_version"))).decode()

# Compiled code holds a handle's address, and may outlive its communicator.
_handles: list[c_void_p] = []
before_closing: list[Callable[[], None]] = []


class Error(RuntimeError):
    """What the library reports."""


def _check(result: int) -> None:
    if result:
        raise Error(_api.last_error(None).decode(errors="replace"))


def unique_id() -> bytes:
    """Makes the id of one new communicator. Hand it to all its ranks, and keep this process until they have joined."""
    made = _Id()
    _check(_api.unique_id(byref(made)))
    return bytes(made)


class Communicator:
    """A rank's part in a communicator for host memory.

    With no id, it joins the job that a launcher has started. `timeout` is in seconds, in place of TUTTI_TIMEOUT.
    """

    rank: int
    size: int

    def __init__(
        self,
        unique_id: bytes | None = None,
        rank: int | None = None,
        size: int | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"the timeout is {timeout}, and must be 0 or more")
        seconds = -1 if timeout is None else math.ceil(min(timeout, LONGEST_TIMEOUT))
        options = _Options(ctypes.sizeof(_Options), seconds, host_only=1, blocking=1)
        self._handle = c_void_p()
        if unique_id is None and rank is None and size is None:
            result = _api.init_from_env(byref(self._handle), byref(options))
        elif unique_id is None or rank is None or size is None or len(unique_id) != ID_BYTES:
            raise ValueError(f"give a unique id of {ID_BYTES} bytes, a rank and a size, or none of them")
        else:
            known = _Id.from_buffer_copy(unique_id)
            result = _api.init_rank(byref(self._handle), size, known, rank, byref(options))
        _check(result)
        _handles.append(self._handle)
        own_rank, count = c_int(), c_int()
        _check(_api.rank(self._handle, byref(own_rank)) or _api.count(self._handle, byref(count)))
        self.rank, self.size = own_rank.value, count.value

    @property
    def address(self) -> int:
        """Of its ncclComm_t, which is null once it is closed."""
        return ctypes.addressof(self._handle)

    def close(self) -> None:
        try:
            for wait in before_closing:
                wait()
        finally:
            # It may give a failure that no call has, and has then freed the communicator all the same.
            handle, self._handle.value = self._handle.value, None
            _check(_api.destroy(handle))

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
