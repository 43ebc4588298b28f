"""Collectives between processes, for JAX's arrays on the CPU.

They run in program order, also under `jit`, and all but the maximum, minimum and product can be differentiated.
"""

import ctypes
import enum
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core, dispatch, distributed, effects
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tutti import _library
from tutti._communicator import Communicator, Op, framework_barriers
from tutti._extensions import jax_recipe, obtain

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter", "world"]

# In the order of ncclRedOp_t and ncclDataType_t.
_OPS = ("sum", "prod", "max", "min", "mean")
_TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16")
_ID_WAIT_MILLISECONDS = 30 * 60 * 1000


class _Collective(enum.IntEnum):
    """As in jax_handler.c."""

    ALL_REDUCE = 0
    ALL_GATHER = 1
    REDUCE_SCATTER = 2
    BROADCAST = 3
    ALL_TO_ALL = 4


@functools.cache
def world() -> Communicator:
    """All processes: those of `jax.distributed` if that has been initialized, and otherwise the launcher's."""
    state = distributed.global_state
    if state.client is None:
        return Communicator()
    if state.process_id == 0:
        state.client.key_value_set("tutti/id", _library.unique_id().hex())
    known = bytes.fromhex(state.client.blocking_key_value_get("tutti/id", _ID_WAIT_MILLISECONDS))
    return Communicator(known, state.process_id, state.num_processes)


def all_reduce(x: jax.typing.ArrayLike, op: Op = "sum", *, comm: Communicator | None = None) -> jax.Array:
    """Combines all ranks' arrays, like `lax.psum`, `pmax`, `pmin` and `pmean`."""
    return _reduce(_Collective.ALL_REDUCE, jnp.asarray(x), op, comm or world())


def reduce_scatter(x: jax.typing.ArrayLike, op: Op = "sum", *, comm: Communicator | None = None) -> jax.Array:
    """Gives rank r the combination of all ranks' `x[r]`, like `lax.psum_scatter`."""
    return _reduce(_Collective.REDUCE_SCATTER, jnp.asarray(x), op, comm or world())


def all_gather(x: jax.typing.ArrayLike, *, comm: Communicator | None = None) -> jax.Array:
    """Stacks all ranks' arrays, like `lax.all_gather`."""
    return _bind(_Collective.ALL_GATHER, jnp.asarray(x), comm or world())


def broadcast(x: jax.typing.ArrayLike, root: int = 0, *, comm: Communicator | None = None) -> jax.Array:
    """Gives every rank the root's array. The others pass one of the same shape and type."""
    comm = comm or world()
    if not 0 <= root < comm.size:
        raise ValueError(f"root {root} is not one of the {comm.size} ranks")
    return _bind(_Collective.BROADCAST, jnp.asarray(x), comm, root=root)


def all_to_all(x: jax.typing.ArrayLike, *, comm: Communicator | None = None) -> jax.Array:
    """Sends `x[r]` to rank r, and stacks what arrives, like `lax.all_to_all` on axis 0."""
    return _bind(_Collective.ALL_TO_ALL, jnp.asarray(x), comm or world())


def _bind(collective: _Collective, x: jax.Array, comm: Communicator, op: Op = "sum", root: int = 0) -> jax.Array:
    return _primitive.bind(x, collective=collective, comm=comm, op=op, root=root)


def _reduce(collective: _Collective, x: jax.Array, op: Op, comm: Communicator) -> jax.Array:
    """Gives the types that `lax` does, and works in a wider one where the library lacks x's."""
    is_complex, is_inexact = (jnp.issubdtype(x.dtype, kind) for kind in (jnp.complexfloating, jnp.inexact))
    if op not in _OPS or (is_complex and op not in ("sum", "mean")):
        raise ValueError(f"tutti does not support op={op!r} on {x.dtype}")
    if op == "mean" and not is_inexact:
        return _reduce(collective, x, "sum", comm) / comm.size
    if x.dtype == jnp.bool_ and op == "sum":
        x = x.astype(jnp.int32)
    if is_complex or x.dtype.name in _TYPES:
        return _bind(collective, x, comm, op)
    return _bind(collective, x.astype(jnp.float32 if is_inexact else jnp.int32), comm, op).astype(x.dtype)


class _Communication(effects.Effect):  # type: ignore[misc]
    """An ordered effect, for which JAX threads a token through all calls."""


_EFFECT = _Communication()


def _shape(x: Any, *, collective: _Collective, comm: Communicator, op: Op, root: int) -> tuple[Any, set[Any]]:
    splits = collective in (_Collective.REDUCE_SCATTER, _Collective.ALL_TO_ALL)
    if splits and x.shape[:1] != (comm.size,):
        raise ValueError(f"{collective.name.lower()} needs a first axis of {comm.size}, and not the shape {x.shape}")
    if collective == _Collective.ALL_GATHER:
        return core.ShapedArray((comm.size, *x.shape), x.dtype), {_EFFECT}
    return core.ShapedArray(x.shape[1:] if collective == _Collective.REDUCE_SCATTER else x.shape, x.dtype), {_EFFECT}


def _lower(context: Any, x: Any, *, collective: _Collective, comm: Communicator, op: Op, root: int) -> list[Any]:
    (given,), (wanted,) = context.avals_in, context.avals_out
    if jax.dtypes.itemsize_bits(given.dtype) < 8:
        raise ValueError(f"tutti does not support {given.dtype}, which is packed")
    unit = np.dtype(jnp.finfo(given.dtype).dtype if given.dtype.kind == "c" else given.dtype)
    unit = unit if unit.name in _TYPES else np.dtype("uint8")
    splits = collective in (_Collective.REDUCE_SCATTER, _Collective.ALL_TO_ALL)
    count = math.prod(given.shape[splits:]) * given.dtype.itemsize // unit.itemsize
    numbers = {"collective": collective, "comm": comm.address, "count": count, "type": _TYPES.index(unit.name)}
    numbers |= {"op": _OPS.index(op), "root": root}
    result, token = jax.ffi.ffi_lowering("tutti", has_side_effect=True)(
        context.replace(avals_in=[given, core.abstract_token], avals_out=[wanted, core.abstract_token]),
        x,
        context.tokens_in.get(_EFFECT),
        **{name: np.int64(number) for name, number in numbers.items()},
    )
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_EFFECT: token})))
    return [result]


def _differentiate(tangent: jax.Array, x: jax.Array, *, op: Op, **others: Any) -> jax.Array:
    if op not in ("sum", "mean"):
        raise NotImplementedError(f"tutti cannot differentiate op={op!r}")
    return _primitive.bind(tangent, op=op, **others)


def _transpose(
    cotangent: Any, x: Any, *, collective: _Collective, comm: Communicator, op: Op, root: int
) -> list[jax.Array]:
    """For the sum of all ranks' losses. A zero takes part too, since it may be one on this rank alone."""
    cotangent = ad.instantiate_zeros(cotangent)
    if collective == _Collective.ALL_GATHER:
        return [_bind(_Collective.REDUCE_SCATTER, cotangent, comm)]
    if collective == _Collective.REDUCE_SCATTER:
        return [_bind(_Collective.ALL_GATHER, cotangent / comm.size if op == "mean" else cotangent, comm)]
    if collective == _Collective.BROADCAST:
        total = _reduce(_Collective.ALL_REDUCE, cotangent, "sum", comm)
        # Not a branch in Python: ranks must trace the same program, or their higher derivatives would differ in calls.
        return [jnp.where(comm.rank == root, total, 0)]
    return [_bind(collective, cotangent, comm, op)]


def _batch(arguments: Sequence[jax.Array], axes: Sequence[int], **parameters: Any) -> tuple[jax.Array, int]:
    result = _primitive.bind(jnp.moveaxis(arguments[0], axes[0], -1), **parameters)
    return result, result.ndim - 1


_handler = ctypes.CDLL(str(obtain(jax_recipe())))
ctypes.c_void_p.in_dll(_handler, "tutti_jax_api").value = _library.API_ADDRESS
jax.ffi.register_ffi_target("tutti", jax.ffi.pycapsule(_handler.tutti_jax_handler), platform="cpu")
framework_barriers.append(jax.effects_barrier)

for _allowed in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
):
    _allowed.add_type(_Communication)

_primitive = Primitive("tutti")
_primitive.def_impl(functools.partial(dispatch.apply_primitive, _primitive))
_primitive.def_effectful_abstract_eval(_shape)
mlir.register_lowering(_primitive, _lower, platform="cpu")
ad.defjvp(_primitive, _differentiate)
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
