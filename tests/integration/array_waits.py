"""One rank of a job of two, which checks what signals, threads and forks do to a wait. It has no NumPy."""

import array
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from ranks import raises, run_checks

import tutti

control = tutti.Communicator(timeout=20)
RANK, PEER = control.rank, 1 - control.rank
LARGE = 8 << 20
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored


def new_communicator():
    return tutti.Communicator(timeout=20)


def wait_for_ever(comm, out=None):
    """The peer learns from the first message that the wait has begun, and never sends the second."""
    comm.exchange([(b"!", PEER)], [(out or bytearray(1), PEER)])


def signal_the_wait(comm, number):
    """Rank 1 sends rank 0 a signal once that is waiting. Both call it."""
    pid = control.broadcast(array.array("i", [os.getpid()]))[0]
    if RANK == 1:
        comm.recv(bytearray(1), PEER)
        os.kill(pid, number)


@contextmanager
def handling(handler):
    earlier = signal.signal(signal.SIGUSR1, lambda *_: handler())
    yield
    signal.signal(signal.SIGUSR1, earlier)


def check_ctrl_c_ends_a_wait_on_all_ranks_and_frees_the_buffer():
    with new_communicator() as comm:
        signal_the_wait(comm, signal.SIGINT)
        out = bytearray(LARGE)
        if RANK == 0:
            with raises(KeyboardInterrupt):
                wait_for_ever(comm, out)
            with raises(tutti.Error, "barrier: an earlier call was interrupted"):
                comm.barrier()
        else:
            with raises(tutti.Error, "rank 0", "revoked"):
                comm.barrier()
            with raises(tutti.Error):
                comm.send(b"x" * LARGE, PEER)
        control.barrier()
        assert out == bytes(LARGE)
        out.clear()  # it cannot be resized while it is exported


def check_ctrl_c_comes_before_the_failure_that_it_causes():
    with new_communicator() as comm:
        signal_the_wait(comm, signal.SIGINT)
        if RANK == 0:
            try:
                wait_for_ever(comm)
            except KeyboardInterrupt:
                return
            raise AssertionError("the wait ended with no interrupt")


def check_a_handler_that_returns_lets_the_wait_go_on():
    with new_communicator() as comm, handling(lambda: comm.send(b"handled", PEER)):
        signal_the_wait(comm, signal.SIGUSR1)
        if RANK == 0:
            wait_for_ever(comm, out := bytearray(7))
            assert out == b"HANDLED"
        else:
            comm.recv(out := bytearray(7), PEER)
            comm.send(out.upper(), PEER)


def check_a_handler_may_close():
    with new_communicator() as comm, handling(comm.close):
        signal_the_wait(comm, signal.SIGUSR1)
        with raises(tutti.Error, "aborted the communicator" if RANK else "closed during the call"):
            comm.barrier() if RANK else wait_for_ever(comm)


def check_ctrl_c_ends_a_join_and_the_late_peer_does_not_hang():
    def interrupt_the_join():
        while not any(thread.name == "tutti-join" and thread.is_alive() for thread in threading.enumerate()):
            os.sched_yield()
        os.kill(os.getpid(), signal.SIGINT)

    known = bytes(control.broadcast(bytearray(tutti.unique_id())))
    if RANK == 0:
        with raises(KeyboardInterrupt):
            threading.Thread(target=interrupt_the_join).start()
            tutti.Communicator(known, 0, 2, timeout=20)
    control.barrier()
    if RANK == 1:
        with raises(tutti.Error, "rank 0"), tutti.Communicator(known, 1, 2, timeout=20) as comm:
            comm.barrier()
    control.barrier()


def check_a_wait_holds_its_buffer_but_not_the_gil_and_close_ends_it():
    comm, out = new_communicator(), bytearray(1)
    if RANK == 1:
        comm.recv(out, PEER)
        control.barrier()
        with raises(tutti.Error, "aborted the communicator"), comm:
            comm.barrier()
        return
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(wait_for_ever, comm, out)
        control.barrier()
        with raises(BufferError):
            out.clear()
        comm.close()
        with raises(tutti.Error, "exchange: the communicator was closed during the call"):
            waiting.result()
    with raises(tutti.Error, "send: the communicator is closed"):
        comm.send(out, PEER)
    comm.close()


def check_threads_share_a_communicator():
    def play(tag):
        ball = array.array("i", [tag] * 10 ** (tag + 1))
        for turn in range(100):
            if turn % 2 == RANK:
                ball[-1] += 1
                comm.send(ball, PEER, tag=tag)
            else:
                comm.recv(ball, PEER, tag=tag)
        return ball[0], ball[-1]

    with new_communicator() as comm, ThreadPoolExecutor(4) as pool:
        games = [pool.submit(play, tag) for tag in range(4)]
        for turn in range(200):
            assert comm.all_reduce(array.array("i", [turn]))[0] == 2 * turn
        assert [game.result() for game in games] == [(tag, tag + 100) for tag in range(4)]


def check_close_may_race_with_calls():
    def keep_calling(comm, has_begun):
        with raises(tutti.Error):
            while True:
                comm.barrier()
                has_begun.set()

    for _ in range(10):
        comm, has_begun = new_communicator(), threading.Event()
        with ThreadPoolExecutor(5) as pool:
            callers = [pool.submit(keep_calling, comm, has_begun) for _ in range(3)]
            assert has_begun.wait(60)
            control.barrier()
            for future in [pool.submit(comm.close), pool.submit(comm.close), *callers]:
                future.result()


def check_a_forked_child_leaves_the_communicator_alone():
    if not (child := os.fork()):
        try:
            with raises(tutti.Error, "before a fork"), control:
                control.barrier()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    control.barrier()


def check_no_other_package_is_imported():
    assert control.all_gather(bytes([RANK])) == b"\0\1"
    assert not {"numpy", "torch", "jax"} & set(sys.modules)


def check_the_process_can_exit_while_a_daemon_thread_waits():
    def wait_unheeded():
        with raises(tutti.Error):
            wait_for_ever(comm)

    comm = new_communicator()
    if RANK == 0:
        threading.Thread(target=wait_unheeded, daemon=True).start()
    else:
        comm.recv(bytearray(1), PEER)
    control.barrier()


run_checks(globals())
