"""Makes Tutti's groups known to torch.distributed. This is all that depends on how PyTorch keeps its groups."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

NAME = "tutti"
Value = TypeVar("Value")

# What the creator of a backend needs, and PyTorch does not pass to it.
description: ContextVar[str] = ContextVar("description", default="")
ready_backend: ContextVar[Any] = ContextVar("ready_backend", default=None)  # from a shrink or a grow


@contextmanager
def setting(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def unwrap(backend: Any) -> Any:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around each backend."""
    return getattr(backend, "wrapped_pg", backend)


def find_backend(group: dist.ProcessGroup | None) -> Any:
    """Gives Tutti's backend in a group, or None if it has none. No group means the default group."""
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        return None
    backends = (unwrap(group._get_backend(device)) for device in group._device_types)
    return next((backend for backend in backends if backend.name() == NAME), None)


def timeout_of(backend: Any) -> timedelta:
    from tutti._torch_extension import extension  # which is loaded, since there is a backend

    return timedelta(seconds=extension.timeout_of(backend))


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return c10d._world.pg_map[group][1]


def add_group(
    backend: str, store: dist.Store, name: str, group_desc: str, job_ranks: list[int], timeout: timedelta
) -> dist.ProcessGroup:
    """Unlike new_group, it needs only the new group's ranks, and gives the group the same name on all of them."""
    rank = job_ranks.index(dist.get_rank())
    device = dist.group.WORLD.bound_device_id
    group, _ = c10d._new_process_group_helper(
        len(job_ranks), rank, job_ranks, backend, store, name, timeout=timeout, device_id=device, group_desc=group_desc
    )
    c10d._world.pg_group_ranks[group] = {job_rank: rank for rank, job_rank in enumerate(job_ranks)}
    return group


def start_world(ready: Any, backend: str, store: dist.Store, device: torch.device | None) -> dist.ProcessGroup:
    """Makes the default group around a backend that exists already. Any other device's backend starts afresh."""
    with setting(ready_backend, ready):
        dist.init_process_group(
            backend,
            store=store,
            rank=ready.rank(),
            world_size=ready.size(),
            timeout=timeout_of(ready),
            device_id=device,
        )
    return dist.group.WORLD


def end_all() -> None:
    """After a grow, an old group's failure must not keep this rank from the world that its peers have entered."""
    for group in c10d._world.pg_map:
        try:
            if backend := find_backend(group):
                backend.shutdown()
        except dist.DistBackendError as error:
            warnings.warn(f"a call that nobody waited for had failed: {error}", stacklevel=3)
    dist.destroy_process_group()


def replace_shrunk(old: dist.ProcessGroup, excluded: set[int], ready: Any) -> dist.ProcessGroup:
    backend, store, device = dist.get_backend(old), store_of(old), old.bound_device_id
    name, group_desc = f"{old.group_name}:shrunk", old.group_desc
    staying = [job_rank for rank, job_rank in enumerate(dist.get_process_group_ranks(old)) if rank not in excluded]
    is_world = old is dist.group.WORLD
    for group in c10d._world.pg_map if is_world else [old]:
        if own := find_backend(group):
            own.abort()  # DETAIL's wrapper does not pass this on in PyTorch 2.10
    c10d._abort_process_group(old)
    if is_world:
        return start_world(ready, backend, dist.PrefixStore("shrunk", store), device)
    with setting(ready_backend, ready):
        return add_group(backend, store, name, group_desc, staying, timeout_of(ready))
