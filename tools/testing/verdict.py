"""Judges a cmocka program by its TAP output and by the way it ended."""

import re
import signal
from dataclasses import dataclass, field

PLAN = re.compile(r"^1\.\.(\d+)$", re.MULTILINE)
# cmocka writes a skip as "not ok" up to 1.1.5, and as "ok" since.
RESULT = re.compile(r"^(ok|not ok) (\d+) (-|# SKIP) (.*)$", re.MULTILINE)
SANITIZER_REPORT = re.compile(r"(?:ERROR|WARNING|FATAL): \w+Sanitizer|\wSanitizer: CHECK failed|: runtime error: ")


@dataclass
class Verdict:
    passed: int = 0
    failed: int = 0
    skipped: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def add_problem(self, problem: str) -> None:
        """Notes a fault of the program as a whole, which counts as a failure unless a test already does."""
        self.problems.append(problem)
        self.failed = max(self.failed, 1)


def judge(output: str, status: int | None, *, allow_skips: bool) -> Verdict:
    """Takes the status as subprocess gives it, or None for a program that ran out of time."""
    verdict = Verdict()
    results = RESULT.findall(output)
    for word, _, mark, name in results:
        if mark != "-":
            verdict.skipped.append(name)
        elif word == "ok":
            verdict.passed += 1
        else:
            verdict.failed += 1
    status_is_explained = verdict.failed > 0

    if verdict.skipped and not allow_skips:
        verdict.failed += len(verdict.skipped)
        verdict.add_problem("a skip is a failure when CI is set")
    numbers = [number for plan in PLAN.findall(output) for number in range(1, int(plan) + 1)]
    planned = len(numbers)
    if len(results) != planned:
        verdict.failed += max(planned - len(results), 0)
        verdict.add_problem(f"reported {len(results)} of {planned} planned results")
    elif not planned:
        verdict.add_problem("ran no test")
    elif [int(result[1]) for result in results] != numbers:
        verdict.add_problem("reported one test twice and another not at all, as when a forked child runs on")
    if SANITIZER_REPORT.search(output):
        verdict.add_problem("a sanitizer made a report")
    if status is None:
        verdict.add_problem("ran out of time")
    elif status < 0:
        verdict.add_problem(f"died of signal {-status} ({signal.strsignal(-status)})")
    elif status and not status_is_explained:
        verdict.add_problem(f"exited with status {status}")
    return verdict
