"""Joins a communicator, in a way that Ctrl-C can interrupt."""

import ctypes
import math
import threading
from concurrent.futures import Future
from ctypes import byref, c_void_p

from tutti._library import ID_BYTES, LONGEST_TIMEOUT, Id, Options, api, check

_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.05


def _leave(abandoned: "Future[c_void_p]") -> None:
    if not abandoned.exception():
        api.destroy(abandoned.result())


def join(unique_id: bytes | None, rank: int | None, size: int | None, timeout: float | None) -> c_void_p:
    """Gives an ncclComm_t. The library's wait runs on another thread, which an interrupt leaves behind."""
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"the timeout is {timeout}, and must be 0 or more")
    seconds = -1 if timeout is None else math.ceil(min(timeout, LONGEST_TIMEOUT))
    options = Options(ctypes.sizeof(Options), seconds, host_only=1, blocking=1)
    joined: Future[c_void_p] = Future()

    def wait_for_peers() -> None:
        handle = c_void_p()
        try:
            if unique_id is None and rank is None and size is None:
                check(api.init_from_env(byref(handle), byref(options)))
            elif unique_id is None or rank is None or size is None or len(unique_id) != ID_BYTES:
                raise ValueError(f"give a unique id of {ID_BYTES} bytes, a rank and a size, or none of them")
            else:
                check(api.init_rank(byref(handle), size, Id.from_buffer_copy(unique_id), rank, byref(options)))
        except Exception as error:
            joined.set_exception(error)
        else:
            joined.set_result(handle)

    thread = threading.Thread(target=wait_for_peers, name="tutti-join", daemon=True)
    try:
        thread.start()
        while thread.is_alive():  # a signal that another thread receives does not end a wait
            thread.join(_SECONDS_BETWEEN_SIGNAL_CHECKS)
    except BaseException:
        joined.add_done_callback(_leave)
        raise
    return joined.result()
