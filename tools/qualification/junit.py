"""Reads and writes JUnit XML. A file that is missing, damaged, empty or incomplete is a failure."""

from __future__ import annotations

import re
import xml.etree.ElementTree as ET
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

# As in JUnit. Of several in one case, the first here counts.
OUTCOMES = ("error", "failure", "skipped", "passed")
COUNTED = {"error": "errors", "failure": "failures", "skipped": "skipped"}
# What tools call each outcome: in an element's name, in a count, or as a `status` or a `result`.
SPELLINGS = {
    "error": "error errors errored rerunerror aborted broken cancelled canceled crashed interrupted timeout timedout",
    "failure": "failure failures fail failed rerunfailure xpass",
    "skipped": "skipped skip skips disabled filtered ignored notrun pending suppressed todo xfail",
    "passed": "passed pass completed ok run success successful",
}
MEANINGS = {word: outcome for outcome, words in SPELLINGS.items() for word in words.split()}
SUITES = ("testsuite", "testsuites")
LISTS = ("errors", "failures", "skips")
# Whatever these hold is the test's own, or the record of a try that was repeated.
REMARKS = ("properties", "systemout", "systemerr", "flakyfailure", "flakyerror")
# Surefire counts each of these as a test.
REPEATS = ("flakyfailure", "flakyerror", "rerunfailure", "rerunerror")
# CTest writes that it skipped these, though it fails them.
NOT_STARTED = ("Unable to find executable", "Required Files Missing", "Fixture dependency failed", "Failed to ")


@dataclass(frozen=True)
class Case:
    suite: str
    name: str
    outcome: str = "passed"
    message: str = ""  # of a case that passed: what it measured
    detail: str = ""

    @property
    def is_bad(self) -> bool:
        return self.outcome in ("error", "failure")


def count(cases: Iterable[Case]) -> Counter[str]:
    return Counter(case.outcome for case in cases)


def _word(text: str) -> str:
    """Without its namespace, its capitals, or what parts its words."""
    return re.sub(r"[\s_-]", "", text.rpartition("}")[2]).lower()


def _attributes(element: ET.Element) -> dict[str, str]:
    return {_word(name): value for name, value in element.attrib.items()}


def _number(text: str) -> int | None:
    match = re.fullmatch(r"(\d*)(\.0*)?", text.strip())
    return int(match[1] or 0) if match else None


def _contents(element: ET.Element) -> Iterator[ET.Element]:
    """The suites, cases and outcomes in it, through any other elements that wrap them."""
    for child in element:
        tag = _word(child.tag)
        if tag in (*SUITES, "testcase") or (MEANINGS.get(tag, "passed") != "passed" and tag not in LISTS):
            yield child
        elif tag not in REMARKS:
            yield from _contents(child)


def _read_marks(element: ET.Element, suite: str, name: str) -> Iterator[Case]:
    """What a case or a suite says of itself, by its children and its status."""
    attributes = _attributes(element)
    for child in _contents(element):
        if outcome := MEANINGS.get(_word(child.tag)):
            detail = "".join(child.itertext()).strip()
            message = _attributes(child).get("message") or detail.partition("\n")[0]
            is_unstarted = attributes.get("status") == "notrun" and message.startswith(NOT_STARTED)
            yield Case(suite, name, "error" if is_unstarted else outcome, message, detail)
    for attribute in ("status", "result", "outcome"):
        word = _word(attributes.get(attribute, ""))
        if word and word not in MEANINGS:
            yield Case(suite, name, "error", f"its {attribute}, {attributes[attribute]!r}, is not known as a pass")
        elif word and MEANINGS[word] != "passed":
            yield Case(suite, name, MEANINGS[word], f"its {attribute} is {word}" if MEANINGS[word] != "skipped" else "")


def _read_counts(element: ET.Element, suite: str, name: str, shown: list[Case]) -> Iterator[Case]:
    """Tools differ in how they count, but none declares trouble where there is none."""
    for attribute, text in _attributes(element).items():
        outcome = MEANINGS.get(attribute, "passed")
        is_declared = outcome != "passed" and attribute != "timeout" and _number(text) != 0 and _word(text) != "false"
        if is_declared and not any(case.is_bad or case.outcome == outcome for case in shown):
            yield Case(suite, name, outcome, f"it declares {attribute}={text!r}, and shows none")


def _read_case(element: ET.Element, suite: str) -> Case:
    attributes = _attributes(element)
    name = ".".join(filter(None, (attributes.get("classname"), attributes.get("name"))))
    marks = list(_read_marks(element, suite, name or "(no name)"))
    marks += list(_read_counts(element, suite, name or "(no name)", marks))
    if marks:
        return min(marks, key=lambda case: OUTCOMES.index(case.outcome))
    if not name:
        return Case(suite, "(no name)", "error", "it has no name, as when pytest is stopped in a test")
    figures = [each.get("value", "") for each in element.iter("property") if each.get("name") == "measured"]
    return Case(suite, name, message=", ".join(figures))


def _counts_checks(root: ET.Element) -> bool:
    """In `tests`, pytest counts subtests too, and Catch2 and doctest count assertions."""
    marked = any(each.get("hostname") == "tbd" or each.get("doctest_version") for each in root)
    return marked or root.get("name") == "pytest tests"


def _find_missing(element: ET.Element, suite: str) -> Iterator[Case]:
    text = _attributes(element).get("tests", "")
    declared, shown = _number(text), sum(_word(each.tag) in ("testcase", *REPEATS) for each in element.iter())
    if declared is None or declared > shown:
        yield Case(suite, "(the suite)", "error", f"it declares {text} tests, and shows {shown}")


def _read_suite(element: ET.Element, outer: str, counts_cases: bool) -> list[Case]:
    suite = _attributes(element).get("name") or outer
    cases = list(_read_members(element, suite, counts_cases))
    cases += _read_marks(element, suite, "(the suite)")
    cases += list(_read_counts(element, suite, "(the suite)", cases))
    if counts_cases and not any(case.is_bad for case in cases):
        cases += _find_missing(element, suite)
    return cases


def _read_members(element: ET.Element, suite: str, counts_cases: bool) -> Iterator[Case]:
    for child in _contents(element):
        if _word(child.tag) in SUITES:
            yield from _read_suite(child, suite, counts_cases)
        elif _word(child.tag) == "testcase":
            yield _read_case(child, suite)
            yield from _read_members(child, suite, counts_cases)


def _parse(data: bytes) -> ET.Element:
    # cmocka appends a root element for each group of tests.
    data = data.replace(b"</testsuites>\n<testsuites>\n", b"")
    # A shell's redirection may have changed the encoding and left the declaration.
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return ET.fromstring(data.decode("utf-16").lstrip())
    return ET.fromstring(data.removeprefix(b"\xef\xbb\xbf").lstrip())


def read(path: Path) -> list[Case]:
    try:
        root = _parse(path.read_bytes())
        cases = _read_suite(root, path.stem, not _counts_checks(root)) if _word(root.tag) in SUITES else []
        problem = "" if cases else "it has no test case"
    except OSError as error:
        problem = f"it cannot be read: {error.strerror}"
    except (ET.ParseError, ValueError, LookupError, RecursionError) as error:
        problem = f"it is cut off, or is not XML: {error}"
    return [Case(path.stem, str(path), "failure", problem)] if problem else cases


def _legal(text: str) -> str:
    return re.sub("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]", "\ufffd", text)


def by_suite(cases: Iterable[Case]) -> dict[str, list[Case]]:
    suites: dict[str, list[Case]] = {}
    for case in cases:
        suites.setdefault(case.suite, []).append(case)
    return suites


def write(path: Path, cases: list[Case]) -> None:
    root = ET.Element("testsuites")
    for suite, members in by_suite(cases).items():
        totals = {attribute: str(count(members)[outcome]) for outcome, attribute in COUNTED.items()}
        element = ET.SubElement(root, "testsuite", {"name": _legal(suite), "tests": str(len(members)), **totals})
        for case in members:
            entry = ET.SubElement(element, "testcase", name=_legal(case.name))
            if case.outcome != "passed":
                ET.SubElement(entry, case.outcome, message=_legal(case.message)).text = _legal(case.detail)
            elif case.message:
                figures = ET.SubElement(entry, "properties")
                ET.SubElement(figures, "property", {"name": "measured", "value": _legal(case.message)})
    ET.indent(root)
    ET.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
