"""Runs cmocka programs side by side, each under a time limit, and adds up their results."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from verdict import Verdict, judge

BUSY_AT_ONCE = 2
ASLEEP_AT_ONCE = 2
POLL_SECONDS = 0.02
GRACE_SECONDS = 2
# These start first, or they would be left running alone at the end.
SLOW = ("test_exhaustion", "test_plans", "test_rdma_guest")
# These spend most of their time waiting for deadlines, so they run beside the others.
MOSTLY_ASLEEP = (
    "test_command_run",
    "test_deadlines",
    "test_diagnosis",
    "test_exhaustion",
    "test_failures",
    "test_gpu_endings",
    "test_one_job",
    "test_recovery",
    "test_watchdog",
)

interrupted = threading.Event()


@dataclass
class Run:
    program: Path
    verdict: Verdict
    output: str = ""
    seconds: float = 0


def environment(reports: Path) -> dict[str, str]:
    """Sends sanitizer reports to files, so that one from a child whose stderr a test swallows is seen too."""
    variables = {**os.environ, "CMOCKA_MESSAGE_OUTPUT": "TAP", "TEST_REPORTS": str(reports)}
    for name in ("ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS"):
        variables[name] = f"print_stacktrace=1:{os.environ.get(name, '')}:log_path='{reports}'"
    # By default a process that exits with threads left first sleeps for a second, and tests start thousands of them.
    variables["TSAN_OPTIONS"] = f"atexit_sleep_ms=20:{variables['TSAN_OPTIONS']}"
    return variables


def wait_or_end(process: subprocess.Popen[bytes], deadline: float) -> int | None:
    """Gives the status, or None at the deadline. Either way, nothing in the program's process group is left."""
    while (status := process.poll()) is None and time.monotonic() < deadline and not interrupted.wait(POLL_SECONDS):
        pass
    if status is None:
        process.send_signal(signal.SIGALRM)  # on which the harness kills the groups that it started
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    return status


def run(program: Path, limit: float) -> Run:
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="tutti-runner-") as name:
        folder = Path(name)
        # A file, since a pipe would stay open for as long as any descendant lives.
        with (folder / "output").open("ab") as log:
            try:
                process = subprocess.Popen(
                    [program.absolute()],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=environment(folder / "report"),
                    start_new_session=True,
                )
            except OSError as error:
                return Run(program, Verdict(failed=1, problems=[f"cannot be started: {error.strerror}"]))
            status = wait_or_end(process, start + limit)
        output = "\n".join(file.read_text(errors="replace") for file in sorted(folder.iterdir()))
    verdict = judge(output, status, allow_skips=not os.environ.get("CI"))
    return Run(program, verdict, output, time.monotonic() - start)


def show(finished: Run) -> None:
    verdict = finished.verdict
    word = "FAIL" if verdict.failed else "ok"
    lines = [f"{word:4} {finished.program.name:24} {verdict.passed:4} passed in {finished.seconds:5.1f} s"]
    if verdict.failed:
        lines += [f"     | {line}" for line in finished.output.splitlines()]
    lines += [f"     skipped: {name}" for name in verdict.skipped]
    lines += [f"     {finished.program.name}: {problem}" for problem in verdict.problems]
    print("\n".join(lines), flush=True)


def run_all(programs: list[Path], limit: float) -> list[Run]:
    busy, asleep = ThreadPoolExecutor(BUSY_AT_ONCE), ThreadPoolExecutor(ASLEEP_AT_ONCE)
    try:
        futures = [
            (asleep if program.name in MOSTLY_ASLEEP else busy).submit(run, program, limit)
            for program in sorted(programs, key=lambda each: each.name not in SLOW)
        ]
        for future in as_completed(futures):
            show(future.result())
    finally:
        interrupted.set()
        for pool in (busy, asleep):
            pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="each program's time limit (default: %(default)s)")
    parser.add_argument("programs", type=Path, nargs="+")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        runs = run_all(arguments.programs, arguments.seconds)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT

    if failing := [each.program.name for each in runs if each.verdict.failed]:
        print("Failures in:", *failing)
    if skipped := sum(len(each.verdict.skipped) for each in runs):
        print(f"{skipped} skipped")
    passed, failed = sum(each.verdict.passed for each in runs), sum(each.verdict.failed for each in runs)
    if not passed and not failed:
        print("Every test was skipped, which counts as a failure.")
        failed = 1
    print(f"{passed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
