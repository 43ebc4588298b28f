"""The package's copy of the library: ctypes for joining, and compiled functions for the calls."""

import ctypes
import threading
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_size_t, c_ulong, c_void_p, py_object
from pathlib import Path
from types import SimpleNamespace

PACKAGE = Path(__file__).resolve().parent
ID_BYTES = 128
LONGEST_TIMEOUT = 2**31 - 1


class Error(RuntimeError):
    """What the library reports."""

    __module__ = "tutti"


class Id(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * ID_BYTES),)


class Options(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("timeout", c_int), ("host_only", c_int), ("blocking", c_int))


class _Api(ctypes.Structure):
    """The first rows of struct tutti_api."""

    _fields_ = (
        ("last_error", CFUNCTYPE(c_char_p, c_void_p)),
        ("unique_id", CFUNCTYPE(c_int, POINTER(Id))),
        ("init_rank", CFUNCTYPE(c_int, POINTER(c_void_p), c_int, Id, c_int, POINTER(Options))),
        ("init_from_env", CFUNCTYPE(c_int, POINTER(c_void_p), POINTER(Options))),
        ("rank", CFUNCTYPE(c_int, c_void_p, POINTER(c_int))),
        ("count", CFUNCTYPE(c_int, c_void_p, POINTER(c_int))),
        ("destroy", CFUNCTYPE(c_int, c_void_p)),
    )


try:
    _library = ctypes.PyDLL(str(PACKAGE / "lib/libtutti-python.so"))
except OSError as error:
    raise ImportError(f"Tutti's library does not load. Was the package installed with pip? {error}") from error
api = _Api.in_dll(_library, "tutti_python_api")
API_ADDRESS = ctypes.addressof(api)
VERSION = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(_library, "tutti_python_version"))).decode()

native = SimpleNamespace()  # what native/functions.h lists
_library.tutti_python_set_up(py_object(vars(native)), py_object(Error), c_ulong(threading.main_thread().ident or 0))


def check(result: int) -> None:
    if result:
        raise Error(api.last_error(None).decode(errors="replace"))


def unique_id() -> bytes:
    """Makes the id of one new communicator. Hand it to all its ranks, and keep this process until they have joined."""
    made = Id()
    check(api.unique_id(byref(made)))
    return bytes(made)
