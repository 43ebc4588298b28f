"""Importing this makes "tutti" a backend of torch.distributed. Its functions let a job outlive a rank."""

import json
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tutti import _torch_groups as groups
from tutti import _torch_hooks
from tutti._torch_extension import extension

__all__ = ["failed_ranks", "grow_group", "join_group"]

# A process that wants to join draws a ticket in the store. Either it withdraws the ticket or the job takes it,
# whichever comes first. The job then leaves an invitation for each ticket that it took.
_TICKETS_DRAWN, _TICKETS_SEEN = "tutti/tickets/drawn", "tutti/tickets/seen"
_TAKEN, _WITHDRAWN = b"taken", b"withdrawn"

_torch_hooks.install()


def _backend_of(group: dist.ProcessGroup | None) -> Any:
    if not (backend := groups.find_backend(group)):
        raise ValueError("tutti: this process is not in that group, or the group does not have the backend 'tutti'")
    return backend


def failed_ranks(group: dist.ProcessGroup | None = None) -> list[int]:
    """Gives the ranks that have died or left the group, by their numbers in it, as `shrink_group` takes them.

    All surviving ranks must call it, and all get the same list. It waits for a rank that is only slow or stopped.
    """
    ranks: list[int] = extension.list_failed_ranks(_backend_of(group))
    return ranks


def _decide(store: dist.Store, ticket: int, fate: bytes) -> bool:
    return bool(store.compare_set(f"tutti/ticket/{ticket}", "", fate) == fate)


def _invite(store: dist.Store, most: int) -> tuple[int, int]:
    """Gives the number of processes that were invited, and the last one's ticket."""
    tickets: list[int] = []
    for _ in range(store.add(_TICKETS_DRAWN, 0) - store.add(_TICKETS_SEEN, 0)):
        if len(tickets) < most and _decide(store, ticket := store.add(_TICKETS_SEEN, 1), _TAKEN):
            tickets.append(ticket)
    if not tickets:
        return 0, 0
    backend, size = _backend_of(None), dist.get_world_size()
    terms = {
        "id": extension.invite(backend),
        "size": size + len(tickets),
        "timeout": extension.timeout_of(backend),
        "backend": dist.get_backend(),
        "world": tickets[-1],
    }
    for rank, ticket in enumerate(tickets, size):
        store.set(f"tutti/invitation/{ticket}", json.dumps(terms | {"rank": rank}))
    return len(tickets), tickets[-1]


def _store_of_world(store: dist.Store, ticket: int) -> dist.Store:
    return dist.PrefixStore(f"tutti/world/{ticket}", store)


def grow_group(store: dist.Store, most: int) -> int:
    """Takes up to `most` of the processes that wait in `join_group` into the default group, and gives their number.

    All ranks must call it. If nobody waits, it changes nothing. Otherwise it destroys all groups, and makes a new
    default group in which the old ranks keep their numbers.
    """
    backend = _backend_of(None)
    if most < 0:
        raise ValueError(f"tutti: grow_group was asked for {most} ranks")
    news = torch.tensor(_invite(store, most) if dist.get_rank() == 0 else (0, 0), device="cpu")
    dist.broadcast(news, 0)
    count, ticket = map(int, news)
    if count:
        grown = extension.grow(backend, dist.get_world_size() + count)
        name, device = dist.get_backend(), dist.group.WORLD.bound_device_id
        groups.end_all()
        groups.start_world(grown, name, _store_of_world(store, ticket), device)
    return count


def join_group(
    store: dist.Store, timeout: timedelta = dist.default_pg_timeout, device_id: torch.device | None = None
) -> None:
    """In place of `init_process_group`, waits until a running job calls `grow_group` with the same store.

    `timeout` limits that wait. The group has the job's backend and the job's timeout.
    """
    if dist.is_initialized():
        raise ValueError("tutti: join_group is for a process that has no default group yet")
    ticket = store.add(_TICKETS_DRAWN, 1)
    key = f"tutti/invitation/{ticket}"
    try:
        store.wait([key], timeout)
    except RuntimeError as error:
        if _decide(store, ticket, _WITHDRAWN):
            raise dist.DistStoreError(f"tutti: no job called grow_group for this process within {timeout}") from error
    terms = json.loads(store.get(key))
    grown = extension.accept_invitation(terms["id"], terms["rank"], terms["size"], terms["timeout"])
    groups.start_world(grown, terms["backend"], _store_of_world(store, terms["world"]), device_id)
