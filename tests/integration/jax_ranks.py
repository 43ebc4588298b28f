"""The checks of test_jax.py, on each of two processes."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from ranks import raises, run_checks

RANK = int(sys.argv[2])
jax.distributed.initialize(f"127.0.0.1:{sys.argv[1]}", 2, RANK, cluster_detection_method="deactivate",
                           coordinator_bind_address=f"127.0.0.1:{sys.argv[1]}")  # fmt: skip

import tutti  # noqa: E402
import tutti.jax as tj  # noqa: E402

PAIRS = {
    "sum": (tj.all_reduce, lambda x: lax.psum(x, "i")),
    "mean": (lambda x: tj.all_reduce(x, "mean"), lambda x: lax.pmean(x, "i")),
    "all_gather": (tj.all_gather, lambda x: lax.all_gather(x, "i")),
    "reduce_scatter": (tj.reduce_scatter, lambda x: lax.psum_scatter(x, "i")),
    "reduce_scatter's mean": (lambda x: tj.reduce_scatter(x, "mean"), lambda x: lax.psum_scatter(x, "i") / 2),
    "broadcast": (lambda x: tj.broadcast(x, 1), lambda x: lax.all_gather(x, "i")[1]),
    "all_to_all": (tj.all_to_all, lambda x: lax.all_to_all(x, "i", 0, 0)),
}
EXTREMES = {
    "max": (lambda x: tj.all_reduce(x, "max"), lambda x: lax.pmax(x, "i")),
    "min": (lambda x: tj.all_reduce(x, "min"), lambda x: lax.pmin(x, "i")),
}


def data(dtype=jnp.float32, shape=(2, 3, 5), rank=RANK):
    values = np.random.default_rng(rank).normal(size=shape) * 20
    return jnp.asarray(
        values * (1 + 2j) if dtype == jnp.complex64 else values > 0 if dtype == jnp.bool_ else values
    ).astype(dtype)


def compare(pairs, x, transform=lambda function: function, tolerance=0):
    """JAX's own collectives run across the same two processes, over Gloo."""
    ours = jax.jit(lambda x: {name: transform(pair[0])(x) for name, pair in pairs.items()})(x)
    jax.block_until_ready(ours)
    theirs = jax.pmap(lambda x: {name: transform(pair[1])(x) for name, pair in pairs.items()}, "i")(x[None])
    for name, got in ours.items():
        expected = np.asarray(theirs[name])[0]
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), (name, got, expected)
        np.testing.assert_allclose(
            np.asarray(got, complex), expected.astype(complex), atol=tolerance, rtol=0, err_msg=name
        )


def check_results_match_lax():
    for dtype in (jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32, jnp.int16):
        compare(PAIRS | EXTREMES, data(dtype))
    compare(PAIRS, data(jnp.complex64))
    compare({name: PAIRS[name] for name in ("sum", "all_gather", "all_to_all")}, data(jnp.bool_))
    compare(PAIRS, data(shape=(2, 300_001)))


def check_gradients_match_lax():
    def gradient(function):
        return jax.grad(lambda x: (jnp.sin(function(x * x)) * (1 + RANK)).sum())

    compare(PAIRS, data() / 20, gradient, 1e-5)
    compare(PAIRS, data() / 20, lambda function: gradient(jax.checkpoint(gradient(function))), 1e-2)
    compare(PAIRS, data() / 20, lambda function: lambda x: jax.jvp(function, (x,), (x * x,))[1], 1e-5)


def check_vmap_scan_and_eager_calls():
    for name, (function, _) in PAIRS.items():
        x = data(shape=(4, 2, 3))
        expected = jnp.stack([function(row) for row in x])
        np.testing.assert_array_equal(jax.vmap(function)(x), expected, name)
        np.testing.assert_array_equal(lax.map(function, x), expected, name)
    assert tj.all_reduce(RANK + 2, "prod") == 6


def check_independent_calls_keep_their_order():
    """Each rank has the inputs ready in the opposite order to the other's, and one result is unused."""

    def after_work(value, steps):
        return lax.fori_loop(0, steps, lambda _, m: m @ jnp.eye(200), jnp.full((200, 200), value))

    @jax.jit
    def program(steps):
        tj.all_gather(after_work(1.0, steps[0])[0])
        return [tj.all_reduce(after_work(float(i), steps[i])) for i in range(1, 5)]

    later = jax.jit(lambda: tj.all_reduce(jnp.full((200, 200), 5.0)))
    for _ in range(5):
        results = [*program(jnp.arange(0, 50, 10)[:: 1 if RANK else -1]), later()]
        assert [float(each.max()) for each in results] == [2, 4, 6, 8, 10]
    if RANK:
        jax.jit(lambda x: (tj.all_reduce(x), x)[1])(1.0)
    else:
        assert tj.all_reduce(1.0) == 2


def check_an_array_may_be_used_twice_or_donated():
    def twice(function):
        return lambda x: jnp.stack([function(x), function(x), function(x[::-1][::-1])])

    compare(PAIRS, data(), twice)
    for name, (function, _) in PAIRS.items():
        expected = function(x := data(shape=(2, 70_000)))
        np.testing.assert_array_equal(x, data(shape=x.shape), name)
        if expected.shape == x.shape:
            np.testing.assert_array_equal(jax.jit(function, donate_argnums=0)(x), expected, name)


def check_a_call_on_a_buffer_does_not_overtake():
    """Rank 0's first call is still behind its products when it makes the second."""

    def late(x):
        return tj.all_reduce(lax.fori_loop(0, 100, lambda _, y: y @ x, x)[0, :1])

    first = tj.all_reduce(jnp.ones(1)).block_until_ready() if RANK else jax.jit(late)(jnp.eye(300))
    assert tj.world().all_reduce(np.full(1, 10, np.float32)) == 20
    assert first == 2


def check_errors_name_their_cause():
    with raises(ValueError, "needs a first axis of 2"):
        tj.reduce_scatter(jnp.ones(3))
    with raises(ValueError, "op='xor'"):
        tj.all_reduce(1, "xor")
    with raises(ValueError, "root 2"):
        tj.broadcast(1, 2)
    with raises(NotImplementedError, "op='max'"):
        jax.grad(lambda x: tj.all_reduce(x, "max"))(1.0)


def check_a_failure_of_the_library_is_an_exception():
    known = np.asarray(tj.broadcast(np.frombuffer(tutti.unique_id() if RANK == 0 else bytes(128), np.uint8))).tobytes()
    other = tutti.Communicator(known, RANK, 2)
    with raises(Exception, "calls differ"):
        tj.all_reduce(jnp.ones(3 + RANK), comm=other).block_until_ready()
    jax._src.dispatch.runtime_tokens.clear()
    other.close()
    with raises(Exception, "the communicator is closed"):
        tj.all_reduce(jnp.ones(3 + RANK), comm=other).block_until_ready()
    jax._src.dispatch.runtime_tokens.clear()


run_checks(globals())
