"""Wraps the functions of torch.distributed that serve only PyTorch's own backends.

Each hook gets the function that it replaces, and leaves a group without Tutti to that function. Nothing here loads the
extension before a program asks for the backend.
"""

import functools
import importlib
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tutti import _torch_groups as groups

Original = Callable[..., Any]
_split_numbers: "weakref.WeakKeyDictionary[dist.ProcessGroup, Iterator[int]]" = weakref.WeakKeyDictionary()


def _arguments_of(function: Original, *arguments: Any, **keywords: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*arguments, **keywords)
    bound.apply_defaults()
    return dict(bound.arguments)


def _new_process_group_helper(original: Original, *arguments: Any, **keywords: Any) -> Any:
    given = _arguments_of(original, *arguments, **keywords)
    if groups.NAME not in (pair.rpartition(":")[2] for pair in str(given.get("backend")).lower().split(",")):
        return original(*arguments, **keywords)
    importlib.import_module("tutti.torch")
    with groups.setting(groups.description, given["group_desc"] or ""):
        group, store = original(*arguments, **keywords)
    # PyTorch 2.10 leaves a group such as "cpu:tutti" with no default backend.
    if isinstance(group, dist.ProcessGroup) and group.name() == "undefined":
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    return group, store


def _get_sequence_number_for_group(original: Original, group: dist.ProcessGroup) -> Any:
    backend = groups.find_backend(group) if group.name() == "custom" else None
    return backend._get_sequence_number_for_group() if backend else original(group)


def _set_sequence_number_for_group(original: Original, group: dist.ProcessGroup) -> None:
    if group.name() != "custom" or not groups.find_backend(group):
        original(group)


def monitored_barrier(original: Original, *arguments: Any, **keywords: Any) -> Any:
    given = _arguments_of(original, *arguments, **keywords)
    if not (backend := groups.find_backend(given.get("group"))):
        return original(*arguments, **keywords)
    if (timeout := given["timeout"]) is None:
        timeout = groups.timeout_of(backend) or dist.default_pg_timeout
    elif isinstance(timeout, float):
        timeout = timedelta(seconds=timeout)
    c10d._check_valid_timeout(timeout)
    return (given["group"] or dist.group.WORLD).monitored_barrier(timeout, wait_all_ranks=given["wait_all_ranks"])


def _get_split_source(original: Original, group: dist.ProcessGroup) -> Any:
    """new_group takes any backend that can split for NCCL's, if the group is bound to a device."""
    source = original(group)
    return None if source and groups.unwrap(source).name() == groups.NAME else source


def split_group(original: Original, *arguments: Any, **keywords: Any) -> Any:
    """PyTorch's own starts from the backend of the accelerator to which the default group is bound."""
    given = _arguments_of(original, *arguments, **keywords)
    parent, parts = given.get("parent_pg") or dist.group.WORLD, given.get("split_ranks")
    if not groups.find_backend(parent) or (dist.group.WORLD.bound_device_id and c10d._get_split_source(parent)):
        return original(*arguments, **keywords)
    listed = [rank for part in parts or [] for rank in part]
    if not parts or not all(parts) or len(set(listed)) < len(listed) or not set(listed) <= set(range(parent.size())):
        raise ValueError(
            f"tutti: split_ranks is {parts}, but must be lists of ranks from 0 to {parent.size() - 1}, "
            "with no empty list and no rank twice"
        )
    number = next(_split_numbers.setdefault(parent, itertools.count()))
    is_recent = torch.__version__ >= "2.14"  # which keeps the ranks' order, and answers other ranks as new_group does
    index = next((index for index, part in enumerate(parts) if parent.rank() in part), None)
    if index is None:
        return dist.GroupMember.NON_GROUP_MEMBER if is_recent else None
    job_ranks = dist.get_process_group_ranks(parent)
    return groups.add_group(
        dist.Backend(given.get("backend") or dist.get_backend(parent)),
        groups.store_of(parent),
        f"{parent.group_name}:{number}.{index}",
        given["group_desc"] or f"{parent.group_desc}:split",
        [job_ranks[rank] for rank in (parts[index] if is_recent else sorted(parts[index]))],
        dist.default_pg_timeout if given["timeout"] is None else given["timeout"],
    )


def _validate_shrink_backend_requirements(original: Original, about: dict[str, Any]) -> Any:
    return groups.find_backend(about["process_group"]) or original(about)


def _finalize_shrunk_group(original: Original, about: dict[str, Any], excluded: set[int], backend: Any) -> Any:
    """PyTorch's own keeps only one device, and confuses a rank's number in the group with its number in the job."""
    if not groups.find_backend(about["process_group"]):
        return original(about, excluded, backend)
    return groups.replace_shrunk(about["process_group"], excluded, backend)


def _wrap(hook: Original, *owners: Any) -> None:
    if not hasattr(owners[0], hook.__name__):
        return
    original = getattr(owners[0], hook.__name__)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        # Until the backend is registered, only its creation matters. So a change in PyTorch harms no other program.
        if hook is _new_process_group_helper or groups.NAME in dist.Backend.backend_list:
            return hook(original, *arguments, **keywords)
        return original(*arguments, **keywords)

    for owner in owners:
        setattr(owner, hook.__name__, wrapped)


@functools.cache
def install() -> None:
    _wrap(_new_process_group_helper, c10d)
    _wrap(_get_sequence_number_for_group, dist.ProcessGroup)
    _wrap(_set_sequence_number_for_group, dist.ProcessGroup)
    _wrap(monitored_barrier, c10d, dist)
    _wrap(_get_split_source, c10d)
    _wrap(split_group, c10d, dist)
    _wrap(_validate_shrink_backend_requirements, c10d)
    _wrap(_finalize_shrunk_group, c10d)
