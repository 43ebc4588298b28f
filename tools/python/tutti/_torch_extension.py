"""Loads the compiled backend, and registers it with torch.distributed."""

import atexit
import importlib.machinery
import importlib.util
import math
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from tutti import _torch_groups as groups
from tutti._extensions import obtain, torch_recipe
from tutti._library import API_ADDRESS, LONGEST_TIMEOUT


def _load() -> ModuleType:
    name, path = "tutti_torch", str(obtain(torch_recipe()))
    loader = importlib.machinery.ExtensionFileLoader(name, path)
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=path))
    loader.exec_module(module)
    return module


def _create_backend(about: Any, _options: object) -> object:
    job_ranks = about.global_ranks_in_group or list(range(about.group_size))
    # PyTorch passes the timeout in single precision, so a whole second may come out a little longer.
    timeout = min(max(math.ceil(about.timeout.total_seconds() * (1 - 2**-23)), 0), LONGEST_TIMEOUT)
    names = (groups.description.get(), about.group_id, job_ranks)
    return extension.create(groups.ready_backend.get(), about.store, about.group_rank, timeout, *names)


extension = _load()
extension.use_library(API_ADDRESS)
atexit.register(extension.finish_notifying)
dist.Backend.register_backend(
    groups.NAME,
    _create_backend,
    extended_api=True,
    devices=["cpu", "cuda"] if torch.version.hip or torch.version.cuda else ["cpu"],
)
