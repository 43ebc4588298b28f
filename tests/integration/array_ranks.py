"""One rank of a job of three, which checks the results and the errors of tutti.Communicator's calls."""

import array
import copy
import ctypes
import mmap
import operator
import pickle
import tempfile
from functools import reduce

import numpy as np
from numpy.testing import assert_array_equal
from ranks import raises, run_checks

import tutti

comm = tutti.Communicator(timeout=20)
RANK, SIZE = comm.rank, comm.size
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE
LARGE = 1 << 19
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
OPS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def values(rank, shape=(6, 4), dtype="float32"):
    return np.random.default_rng(rank).integers(-9, 9, shape).astype(dtype)


def same(got, wanted):
    assert_array_equal(got, wanted, strict=True)


def unaligned(x):
    placed = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), offset=1)
    placed[...] = x
    return placed


LAYOUTS = {
    "plain": np.copy,
    "Fortran": lambda x: x.copy("F"),
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "every other row": lambda x: x.repeat(2, 0)[::2],
    "every other column": lambda x: x.repeat(2, 1)[:, ::2],
    "unaligned": unaligned,
}


def try_every_collective(shape, dtype, lay_out):
    everyone = [values(rank, shape, dtype) for rank in range(SIZE)]
    total, joined = reduce(operator.add, everyone), np.concatenate(everyone)
    turned = np.concatenate([np.split(each, SIZE)[RANK] for each in everyone])
    share, root = np.split(total, SIZE)[RANK], SIZE - 1
    cases = [
        (comm.all_reduce, {}, total),
        (comm.reduce, {"root": root}, total if root == RANK else None),
        (comm.reduce_scatter, {}, share),
        (comm.broadcast, {"root": root}, everyone[root]),
        (comm.all_gather, {}, joined),
        (comm.gather, {"root": root}, joined if root == RANK else None),
        (comm.scatter, {"root": root}, np.split(everyone[root], SIZE)[RANK]),
        (comm.all_to_all, {}, turned),
    ]
    for call, options, wanted in cases:
        data, out = lay_out(everyone[RANK]), None if wanted is None else lay_out(np.zeros_like(wanted))
        assert call(data, out=out, **options) is out
        same(out, wanted)
        same(data, everyone[RANK])
        if call != comm.scatter:
            result = call(data, **options)
            same(result, wanted)
            is_in_place = wanted is not None and call in (comm.all_reduce, comm.reduce, comm.broadcast, comm.all_to_all)
            assert result is data if is_in_place else np.array_equal(data, everyone[RANK])


def check_every_collective_at_every_size():
    for shape in (0, 4), (3,), (6, 4), (3, 2, 5), (3, LARGE // 4):
        try_every_collective(shape, "float32", np.copy)


def check_ranks_may_differ_in_layout():
    layouts = list(LAYOUTS.values())
    for turn in range(len(layouts)):
        for dtype in "int16", "float32", "int64", "complex128":
            try_every_collective((6, 4), dtype, layouts[(turn + RANK) % len(layouts)])


def check_an_output_with_gaps_keeps_them():
    whole = np.full((4, 5, 6), -1.0)
    wanted = whole.copy()
    wanted[::2, 1:4, ::3] = 2 * SIZE
    comm.all_reduce(np.broadcast_to(2.0, (2, 3, 2)), out=whole[::2, 1:4, ::3])
    same(whole, wanted)


def check_reductions_match_numpy():
    for dtype in (*INTEGERS, "bool", "float16", "float32", "float64"):
        everyone = [values(rank, 50, dtype) * np.array(100 if dtype in INTEGERS else 1, dtype) for rank in range(SIZE)]
        for op, combine in OPS.items():
            same(comm.all_reduce(everyone[RANK].copy(), op), reduce(combine, everyone))
    for dtype in "float16", "float64", "complex64":
        unit = np.array([1 + 2j if dtype == "complex64" else 1], dtype)
        np.testing.assert_allclose(comm.all_reduce(unit * 4 * RANK, "mean"), unit * 2 * (SIZE - 1), rtol=1e-6)


def check_scalars():
    same(comm.all_gather(np.float64(RANK)), np.arange(float(SIZE)))
    assert comm.all_reduce(np.array(2)) == 2 * SIZE
    assert comm.all_reduce(ctypes.c_double(RANK), "max").value == SIZE - 1


def check_buffers_of_the_standard_library():
    assert comm.all_gather(b"%d," % RANK) == bytearray(b"0,1,2,")
    assert comm.broadcast(b"root" if RANK == 0 else bytearray(4)) == b"root"
    assert comm.reduce_scatter(array.array("l", range(SIZE))) == array.array("l", [SIZE * RANK])
    assert list(comm.all_reduce((ctypes.c_short * 2)(-1, RANK), "max")) == [-1, SIZE - 1]
    assert comm.all_reduce(((ctypes.c_float * 2) * 2)((1, 2), (3, 4)))[1][1] == 4 * SIZE
    assert list(comm.all_gather(np.array([RANK]), out=(ctypes.c_int64 * SIZE)())) == [0, 1, 2]
    letters = bytearray(b"......")
    comm.all_gather(b"abc"[RANK : RANK + 1], out=memoryview(letters)[::2])
    assert letters == b"a.b.c."
    with mmap.mmap(-1, 4096) as pages:  # it closes only if every export has been released
        with memoryview(pages).cast("d") as doubles:
            doubles[511] = 1.5
            assert comm.all_reduce(doubles)[511] == 1.5 * SIZE
        with raises(ValueError, "out has 4096"):
            comm.all_gather(b"x", out=pages)


def check_a_root_only_reads_what_it_broadcasts():
    with tempfile.TemporaryFile() as file:
        wanted = values(0, LARGE).tobytes()
        file.write(wanted)
        file.flush()
        for size in 8, 40_000, len(wanted):
            data = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) if RANK == 1 else bytearray(size)
            assert comm.broadcast(data, root=1)[:] == wanted[:size]


def check_other_types_move_but_do_not_reduce():
    for dtype in [("a>b", "i8"), ("Omega", "i2")], "U3", "longdouble":
        everyone = np.arange(SIZE).astype(dtype)
        same(comm.all_gather(everyone[RANK : RANK + 1]), everyone)
        with raises(TypeError, "all_reduce: op 'sum' is not defined for elements of the format"):
            comm.all_reduce(everyone)
    assert comm.all_gather(np.float32(1), out=bytearray(4 * SIZE)) == np.ones(SIZE, "float32").tobytes()


def check_buffers_may_overlap():
    for count in 2, LARGE // 4:
        everyone = [values(rank, (SIZE, count)) for rank in range(SIZE)]
        table = everyone[RANK].copy()
        same(comm.all_gather(table[RANK], out=table), np.stack([everyone[rank][rank] for rank in range(SIZE)]))
        table = everyone[RANK].copy()
        same(comm.reduce_scatter(table, out=table[0]), sum(everyone)[RANK])
        line = everyone[RANK].flatten()
        same(comm.all_reduce(line[:-1], out=line[1:]), sum(everyone).flatten()[:-1])
        line = everyone[RANK].flatten()
        same(comm.all_gather(line[1 : count + 1], out=line), np.concatenate([x.flat[1 : count + 1] for x in everyone]))


def check_uneven_all_to_all():
    def block(source, dest):
        return np.full(((source + 2 * dest) % 4, 2), 10 * source + dest, "int16")

    sent, wanted = [block(RANK, peer) for peer in range(SIZE)], [block(peer, RANK) for peer in range(SIZE)]
    for lay_out in LAYOUTS.values():
        data, out = lay_out(np.concatenate(sent)), lay_out(np.zeros_like(np.concatenate(wanted)))
        comm.all_to_all_v(data, [len(each) for each in sent], np.array([len(each) for each in wanted]), out=out)
        same(out, np.concatenate(wanted))


def check_a_barrier_waits_for_all():
    with open("arrivals", "a") as file:
        if RANK:  # these come later than rank 0, by a message's time at least
            comm.recv(bytearray(1), RANK - 1)
        if NEXT:
            comm.send(b"x", NEXT)
        file.write("x")
    comm.barrier()
    with open("arrivals") as file:
        assert file.read() == "x" * SIZE


def check_a_ring_of_large_messages_does_not_deadlock():
    data, out = values(RANK, LARGE), np.zeros(LARGE, "float32")
    assert comm.sendrecv(data, NEXT, out, PREVIOUS) == PREVIOUS
    same(out, values(PREVIOUS, LARGE))
    comm.sendrecv(data, NEXT, data, PREVIOUS)
    same(data, out)
    comm.sendrecv(data[1:], RANK, data[:-1], RANK)
    same(data[:-1], out[1:])


def check_an_exchange_of_columns():
    grid = values(RANK)
    sources = comm.exchange([(grid[:, 1], PREVIOUS), (grid[:, 2], NEXT)], [(grid[:, 0], PREVIOUS), (grid[:, 3], NEXT)])
    assert sources == (PREVIOUS, NEXT)
    same(grid, np.column_stack([values(PREVIOUS)[:, 2], values(RANK)[:, 1:3], values(NEXT)[:, 1]]))
    assert comm.exchange() == ()


def check_tags_and_any_source():
    if RANK:
        comm.exchange([(b"first", 0, 1), (b"rank%d" % RANK, 0, 2), (b"", 0)])
    else:
        out, senders = bytearray(5), set()
        for _ in range(SIZE - 1):
            senders.add(sender := comm.recv(out, tag=2))
            assert out == b"rank%d" % sender
        assert senders == {1, 2}
        assert sorted(comm.exchange(recvs=[(bytearray(), None), (bytearray(), None)])) == [1, 2]
        for sender in senders:
            assert comm.recv(out, sender, tag=1) == sender and out == b"first"
    comm.barrier()


def check_bad_arguments_are_named_and_do_no_harm():
    x, frozen = np.ones(6, "float32"), np.broadcast_to(np.float32(1), 6)
    cases = [
        (ValueError, "all_reduce: data is read-only", lambda: comm.all_reduce(frozen)),
        (ValueError, "all_gather: out is read-only", lambda: comm.all_gather(b"a", out=b"abc")),
        (ValueError, "recv: out is read-only", lambda: comm.recv(b"a", PREVIOUS)),
        (TypeError, "data cannot be used as a buffer", lambda: comm.all_reduce([1, 2])),
        (TypeError, "data cannot be used as a buffer", lambda: comm.all_gather("text")),
        (TypeError, "data cannot be used as a buffer", lambda: comm.all_gather(np.zeros(1, "datetime64[s]"))),
        (TypeError, "all_gather: give `out`", lambda: comm.all_gather(memoryview(x))),
        (ValueError, "out has 5 elements, but needs 6", lambda: comm.all_reduce(x, out=x[1:].copy())),
        (ValueError, "out has 6 elements, but needs 18", lambda: comm.all_gather(x, out=x.copy())),
        (ValueError, "out has 3 bytes, but needs 72", lambda: comm.all_gather(x, out=bytearray(3))),
        (ValueError, "length 2, which 3 ranks cannot", lambda: comm.all_to_all(x.reshape(2, 3))),
        (ValueError, "length 4, which 3 ranks cannot", lambda: comm.reduce_scatter(x[:4])),
        (TypeError, "data holds float32, but out holds int32", lambda: comm.all_to_all(x, out=np.zeros(6, "int32"))),
        (TypeError, "data holds float32, but out holds uint8", lambda: comm.all_reduce(x, out=bytearray(24))),
        (TypeError, "byte order", lambda: comm.broadcast(x.astype(x.dtype.newbyteorder()))),
        (TypeError, "byte order", lambda: comm.send(np.zeros(1, [("a", x.dtype.newbyteorder())]), NEXT)),
        (TypeError, "holds Python objects", lambda: comm.broadcast(np.array([None]))),
        (TypeError, "holds Python objects", lambda: comm.broadcast(np.zeros(1, [("a", "i8"), ("b", "O")]))),
        (TypeError, "holds Python objects", lambda: comm.send(ctypes.py_object(1), NEXT)),
        (ValueError, "op is 'total', but must be 'sum'", lambda: comm.all_reduce(x, "total")),
        (ValueError, "op is 0, but", lambda: comm.reduce(x, 0)),
        (TypeError, "op 'mean' is not defined for int64", lambda: comm.all_reduce(np.arange(2), "mean")),
        (TypeError, "op 'max' is not defined for complex64", lambda: comm.all_reduce(x.view("complex64"), "max")),
        (ValueError, "root is 3, but must be from 0 to 2", lambda: comm.broadcast(x, 3)),
        (ValueError, "root is 4294967296", lambda: comm.gather(x, 1 << 32)),
        (TypeError, "dest is None, but must be an integer", lambda: comm.send(x, None)),
        (ValueError, "source is -1", lambda: comm.recv(x, -1)),
        (ValueError, "tag is -1", lambda: comm.send(x, NEXT, tag=-1)),
        (ValueError, "to receive into overlap", lambda: comm.exchange(recvs=[(x[:3], NEXT), (x[2:], PREVIOUS)])),
        (TypeError, "each of sends must be (buffer, peer)", lambda: comm.exchange([x])),
        (ValueError, "a sequence of 3 counts", lambda: comm.all_to_all_v(x, [3, 3], [2] * 3, out=x)),
        (ValueError, "recv_counts add up to 3", lambda: comm.all_to_all_v(x, [2] * 3, [1] * 3, out=x)),
        (ValueError, "a count in send_counts is -1", lambda: comm.all_to_all_v(x, [-1, 4, 3], [2] * 3, out=x)),
        (ValueError, "sends itself 8 bytes, but expects 4", lambda: comm.all_to_all_v(x, [2] * 3, [1] * 3, out=x[:3])),
        (TypeError, "cannot be copied or pickled", lambda: pickle.dumps(comm)),
        (TypeError, "cannot be copied or pickled", lambda: copy.copy(comm)),
    ]
    for kind, words, call in cases:
        with raises(kind, words):
            call()
    same(comm.all_reduce(x), np.full(6, SIZE, "float32"))


def check_a_call_that_one_rank_rejects_is_not_paired_with_its_next():
    with tutti.Communicator(timeout=20, name="solver") as own, raises(tutti.Error, "solver"):
        comm.barrier()  # or a slow rank could get the error from its constructor
        if RANK == 0:
            with raises(ValueError, "read-only"):
                own.all_reduce(b"a")
        own.all_reduce(bytearray(1))


def check_calls_that_differ_fail():
    for odd in lambda own: own.all_reduce(np.zeros(1, "int8")), lambda own: own.all_gather(b"a"):
        with tutti.Communicator(timeout=20) as own, raises(tutti.Error, "AllReduce"):
            comm.barrier()
            odd(own) if RANK == 1 else own.barrier()


run_checks(globals())
comm.close()
