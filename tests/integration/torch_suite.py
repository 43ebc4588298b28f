"""Runs PyTorch's own tests of a backend on 4 ranks, and prints each outcome as a line of JSON.

usage: torch_suite.py {gloo,tutti} [TEST ...]

The tests are written for Gloo. For Tutti, their source is loaded with the backend's name changed and nothing else, so
that the same tests run with the same assertions. TEST+wording also expects Tutti's messages in place of Gloo's.
"""

import importlib.util
import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
import types
import unittest
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

BACKEND, RANKS, SECONDS = sys.argv[1], 4, 200
TESTS_AT_ONCE = 4  # most of their time is spent asleep
FORK = multiprocessing.get_context("fork")
# For a message of Gloo's that a test expects, one of Tutti's that names the same ranks.
WORDING = [
    (r"Rank (\d+) failed to pass.*", r"\\b\1\\b.* did not reach the monitored barrier"),
    (r"Rank \d+ successfully.*", "did not reach the monitored barrier"),
    (r"Rank 0 timed out.*", "ranks 1, 2, 3 did not reach the monitored barrier .* within 0 ms"),
]


def load_suite():
    os.environ.update(BACKEND=BACKEND, WORLD_SIZE=str(RANKS), INIT_METHOD="file://")
    # conda-forge has no expecttest. PyTorch's TestCase derives from its class, of which these tests use nothing.
    sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
    from torch.testing._internal.common_distributed import DistTestCases

    for backends in (*DistTestCases.backend_feature.values(), *DistTestCases.skip_collective.values()):
        if "gloo" in backends:
            backends.add(BACKEND)
    spec = importlib.util.find_spec("torch.testing._internal.distributed.distributed_test")
    source = Path(spec.origin).read_text()
    source = source.replace('"gloo"', f'"{BACKEND}"').replace("Backend.GLOO", f"Backend.{BACKEND.upper()}")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    exec(compile(source, spec.origin, "exec"), vars(module))
    return module


def allow_only_the_backend():
    """A test must not pass on a group of another backend. The debug level DETAIL has its own Gloo, beside the group."""
    register = dist.ProcessGroup._register_backend

    def checked(group, device, kind, backend):
        assert getattr(backend, "wrapped_pg", backend).name() == BACKEND, f"the test made a group of {backend.name()}"
        register(group, device, kind, backend)

    dist.ProcessGroup._register_backend = checked


def reword(pattern):
    return next(found.expand(ours) for theirs, ours in WORDING if (found := re.fullmatch(theirs, pattern)))


def run_rank(rank, test, folder):
    name, _, is_reworded = test.partition("+")
    log = os.open(f"{folder}/log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    signal.alarm(SECONDS)
    os.environ["TEMP_DIR"] = folder
    suite.INIT_METHOD = f"file://{folder}/second_store"
    if is_reworded:
        Case.assertRaisesRegex = lambda self, kind, text: unittest.TestCase.assertRaisesRegex(self, kind, reword(text))
    _kept_open, pipe = FORK.Pipe()
    Case._run(rank, name, f"{folder}/store", pipe)


class Run:
    def __init__(self, test):
        self.test, self.folder, self.start = test, tempfile.TemporaryDirectory(), time.monotonic()
        for name in ("barrier", "test_dir"):
            Path(self.folder.name, name).mkdir()
        self.ranks = [FORK.Process(target=run_rank, args=(rank, test, self.folder.name)) for rank in range(RANKS)]
        for process in self.ranks:
            process.start()

    def has_ended(self):
        statuses = [process.exitcode for process in self.ranks]
        if None in statuses and not any(statuses):
            return False
        for process in self.ranks:
            process.kill()
            process.join()
        skips = [skip.message for skip in suite.TEST_SKIPS.values() if skip.exit_code in statuses]
        outcome = "skipped" if skips else "failed" if any(statuses) else "passed"
        log = Path(self.folder.name, "log").read_text(errors="replace")
        report(self.test, outcome, skips[0] if skips else f"{statuses}\n{log}", time.monotonic() - self.start)
        self.folder.cleanup()
        return True


def report(test, outcome, details, seconds=0):
    print(json.dumps({"test": test, "outcome": outcome, "seconds": round(seconds, 1), "details": details}), flush=True)


def run_all(tests):
    running = []
    while tests or running:
        while tests and len(running) < TESTS_AT_ONCE:
            test = tests.pop(0)
            method = getattr(Case, test.partition("+")[0])
            if getattr(method, "__unittest_skip__", False):
                report(test, "skipped", method.__unittest_skip_why__)
            else:
                running.append(Run(test))
        if running:
            wait([process.sentinel for run in running for process in run.ranks if process.exitcode is None], 0.1)
        running = [run for run in running if not run.has_ended()]


if BACKEND == "tutti":
    import tutti.torch  # noqa: F401
suite = load_suite()


class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


allow_only_the_backend()
print(f"PyTorch {torch.__version__}", file=sys.stderr)
chosen = sys.argv[2:] or unittest.TestLoader().getTestCaseNames(Case)
# These have timeouts of a second or two, so they must not share the CPUs with tests that compute.
timed = [test for test in chosen if "timeout" in test or "monitored" in test]
run_all(timed.copy())
run_all([test for test in chosen if test not in timed])
