"""Runs inside the job, from the cache's copy of the source: the built-in suites, and then the extra ones.

Each leaves NAME.xml in the working directory.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import junit
import pairs
from junit import Case
from slurm import read_tail

BUILT_IN = ("correctness", "check-net", "bandwidth", "pairs")
STEPS_AT_ONCE = 64
GRACE_SECONDS = 10
ANNOUNCEMENT = re.compile(r"Tutti \S+, with the API of RCCL \S+ built for (.*)|[NR]CCL version.*")


@dataclass(frozen=True)
class Plan:
    prefix: str
    rocm: str | None
    suites: list[str]
    extra_suites: dict[str, str]
    directory: str  # in which the extra suites run
    ranks_per_node: int
    device: str
    plugin: str
    largest: str
    least_bandwidth: float
    slow_below: float
    suite_minutes: float


@dataclass(frozen=True)
class Step:
    problem: str  # empty if it succeeded
    output: Path
    errors: str


def run(plan: Plan, name: str, command: list[str], variables: dict[str, str], directory: str = ".") -> Step:
    output, errors = Path(f"logs/{name}.out"), Path(f"logs/{name}.err")
    with output.open("wb") as out, errors.open("wb") as err:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            env={**os.environ, **variables},
            cwd=directory,
            start_new_session=True,
        )
    try:
        problem = f"it ended with status {process.returncode}" if process.wait(60 * plan.suite_minutes) else ""
    except subprocess.TimeoutExpired:
        problem = f"it took over {plan.suite_minutes:g} minutes (--suite-minutes)"
        os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    step = Step(problem, output, read_tail(errors))
    if problem:
        print(f"{name}: {problem}\n{step.errors}", flush=True)
    return step


def run_tutti(plan: Plan, name: str, nodes: list[str], per_node: int, *arguments: str, **variables: str) -> Step:
    placement = [f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes) * per_node}"]
    flags = [f"--ntasks-per-node={per_node}", "--overlap", "--kill-on-bad-exit=1"]
    variables |= {"NCCL_DEBUG": "WARN", "NCCL_DEBUG_FILE": ""}
    step = run(plan, name, ["srun", *placement, *flags, f"{plan.prefix}/bin/tutti", *arguments], variables)
    # All of the log, since this comes at its start.
    log = step.output.with_suffix(".err").read_text(errors="replace")
    fell_back = re.search("WARN: (the network plugin .* is not used.*)", log)
    return replace(step, problem=step.problem or fell_back[1]) if fell_back else step


def explain(suite: str, name: str, step: Step, finding: str = "") -> Case:
    causes = [line for line in step.errors.splitlines() if line.startswith("tutti ")]
    summary = [finding or step.problem or "its report is cut off", *causes[:1]]
    return Case(suite, name, "failure", "; ".join(summary), step.errors)


def read_rows(step: Step) -> list[dict[str, Any]]:
    try:
        return list(json.loads(step.output.read_bytes())["results"])
    except (ValueError, KeyError):
        return []


def count_wrong(row: dict[str, Any]) -> int:
    return sum(row[way]["wrong"] for way in ("out_of_place", "in_place") if row[way])


def check_correctness(plan: Plan, nodes: list[str]) -> list[Case]:
    sweep = f"perf all -d all -o all -b 8 -e 200K -f 150 -n 1 -w 0 --device {plan.device} --json".split()
    step = run_tutti(plan, "correctness", nodes, plan.ranks_per_node, *sweep)
    wrong: dict[str, int] = {}
    for row in read_rows(step):
        name = f"{row['collective']} of {row['type']}"
        wrong[name] = wrong.get(name, 0) + count_wrong(row)
    cases = [
        Case("correctness", name, "failure", f"{number} wrong elements") if number else Case("correctness", name)
        for name, number in wrong.items()
    ]
    return [*cases, explain("correctness", "tutti perf", step)] if step.problem or not cases else cases


def check_network(plan: Plan, nodes: list[str]) -> list[Case]:
    def check(node: str) -> list[Case]:
        report = Path(f"logs/check-net-{node}.xml").absolute()
        step = run_tutti(plan, report.stem, [node], 1, "check-net", plan.plugin, "--junit", str(report))
        cases = [replace(case, suite="check-net", name=f"{node}: {case.name}") for case in junit.read(report)]
        unexplained = step.problem and (not report.exists() or not any(case.is_bad for case in cases))
        return [*cases, explain("check-net", node, step)] if unexplained else cases

    with ThreadPoolExecutor(STEPS_AT_ONCE) as pool:
        return [case for cases in pool.map(check, nodes) for case in cases]


def sweep_bandwidth(plan: Plan, nodes: list[str]) -> list[Case]:
    sweep = ["perf", "all_reduce", "-b", "1K", "-e", plan.largest, "-f", "4", "--device", plan.device, "--json"]
    step = run_tutti(plan, "bandwidth", nodes, plan.ranks_per_node, *sweep)
    cases, speeds = [], []
    for row in read_rows(step):
        speeds.append(row["out_of_place"]["busbw_gb_s"])
        figures = f"{row['out_of_place']['time_us']:.1f} us, {speeds[-1]:.3g} GB/s on the bus"
        result = ("failure", f"{count_wrong(row)} wrong elements") if count_wrong(row) else ("passed", figures)
        cases.append(Case("bandwidth", f"all-reduce of {row['size']} bytes", *result))
    if step.problem or not cases:
        return [*cases, explain("bandwidth", "tutti perf", step)]
    if plan.least_bandwidth:
        outcome = "passed" if max(speeds) >= plan.least_bandwidth else "failure"
        cases.append(
            Case("bandwidth", "peak", outcome, f"{max(speeds):.3g} GB/s, of {plan.least_bandwidth:g} required")
        )
    return cases


def check_pairs(plan: Plan, nodes: list[str]) -> list[Case]:
    steps: dict[pairs.Pair, Step] = {}

    def measure(pair: pairs.Pair) -> float | None:
        members = list(dict.fromkeys(pair))
        sweep = f"perf sendrecv -b {plan.largest} -e {plan.largest} -n 5 -w 2 --device {plan.device} --json".split()
        over_network = {"NCCL_SHM_DISABLE": "1", "NCCL_P2P_DISABLE": "1"}
        step = run_tutti(plan, f"pair-{'+'.join(members)}", members, 2 // len(members), *sweep, **over_network)
        steps[pair] = step
        rows = [] if step.problem else read_rows(step)
        return float(rows[0]["out_of_place"]["busbw_gb_s"]) if rows else None

    def measure_together(chosen: list[pairs.Pair]) -> pairs.Speeds:
        with ThreadPoolExecutor(STEPS_AT_ONCE) as pool:
            return dict(pool.map(lambda pair: (pair, measure(pair)), chosen))

    alone = measure_together([(node, node) for node in nodes])
    paired = {pair: speed for chosen in pairs.schedule(nodes) for pair, speed in measure_together(chosen).items()}
    faults, bad = pairs.blame(alone, paired, plan.slow_below), pairs.judge(paired, plan.slow_below)
    cases = [
        explain("pairs", f"node {node}", steps[node, node], faults[node])
        if node in faults
        else Case("pairs", f"node {node}")
        for node in nodes
    ]
    for pair, speed in paired.items():
        name = " with ".join(pair)
        if speed is None:
            cases.append(explain("pairs", name, steps[pair]))
        else:
            cases.append(
                Case("pairs", name, "failure" if pair in bad else "passed", bad.get(pair, f"{speed:.3g} GB/s"))
            )
    return cases


def check_loading(plan: Plan, name: str, folder: Path) -> Case:
    """Each process that makes a communicator says in its log which build it is, however it was linked."""
    logs = [file.read_text(errors="replace") for file in folder.iterdir()]
    found = [match for log in logs for match in ANNOUNCEMENT.finditer(log)]
    others = sorted({match[0] for match in found if match[1] != plan.prefix})
    if found and not others:
        return Case(name, "loaded the library under test")
    problem = f"it loaded {others[0]}" if others else "no process made a communicator, or one changed NCCL_DEBUG*"
    return Case(name, "loaded the library under test", "failure", problem)


def run_extra(plan: Plan, name: str, command: str) -> list[Case]:
    folder, report = Path(f"logs/{name}.library").absolute(), Path(f"logs/{name}.junit.xml").absolute()
    folder.mkdir()
    variables = {"QUALIFY_JUNIT": str(report), "NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{folder}/%h.%p"}
    step = run(plan, name, ["sh", "-c", command], variables, plan.directory)
    cases = [replace(case, suite=name) for case in junit.read(report)]
    if step.problem and (not report.exists() or not any(case.is_bad for case in cases)):
        cases.append(replace(explain(name, "the command", step), outcome="error"))
    # Or the next case would be the pass that the verdict needs.
    if all(case.outcome == "skipped" for case in cases):
        cases.append(Case(name, "the command", "error", "it skipped every test"))
    return [*cases, check_loading(plan, name, folder)]


def enter_build(plan: Plan) -> None:
    roots = [plan.prefix, *filter(None, [plan.rocm])]
    paths = {
        "PATH": [f"{root}/bin" for root in roots],
        "LD_LIBRARY_PATH": [f"{plan.prefix}/lib/tutti/rccl", *(f"{root}/lib" for root in roots)],
        "PKG_CONFIG_PATH": [f"{plan.prefix}/lib/pkgconfig"],
    }
    for name, folders in paths.items():
        os.environ[name] = ":".join(filter(None, [*folders, os.environ.get(name)]))
    os.environ.update(QUALIFY_PREFIX=plan.prefix, QUALIFY_ROCM=plan.rocm or "")
    os.environ.setdefault("TUTTI_JOB_KEY", os.urandom(16).hex())
    os.environ.setdefault("TUTTI_TIMEOUT", "120")


def main() -> None:
    plan = Plan(**json.loads(Path(sys.argv[1]).read_text()))
    nodes = subprocess.check_output(["scontrol", "show", "hostnames"], text=True).split()
    print("nodes:", *nodes, flush=True)
    Path("logs").mkdir()
    enter_build(plan)
    os.environ["NCCL_NET_PLUGIN"] = plan.plugin
    # Without the network's name, a plugin that fails would leave the job on the built-in sockets.
    if plan.plugin in ("socket", "ib", "ofi"):
        os.environ["NCCL_NET"] = plan.plugin
    checks = dict(zip(BUILT_IN, (check_correctness, check_network, sweep_bandwidth, check_pairs)))  # noqa: B905
    for name in [*plan.suites, *plan.extra_suites]:
        print(f"running {name}", flush=True)
        cases = checks[name](plan, nodes) if name in checks else run_extra(plan, name, plan.extra_suites[name])
        junit.write(Path(f"{name}.xml"), cases)


if __name__ == "__main__":
    main()
