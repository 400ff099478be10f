"""JUnit XML: a test case for each row, and one for each failure that has no row."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from fpqcli.errors import FpqError
from fpqcli.render.text import printable
from fpqcli.render.verdicts import not_checked_text
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import grouped, tensor_name
from fpqcli.results.verdict import Failure
from fpqcli.runtime.drafts import drafted, new_text_file
from fpqcli.workflows.outputs import is_earlier_output


def write_report(stream: TextIO, report: CommandReport) -> None:
    """Writes the verdict of `check` or `lint` as one test suite."""
    command = f"fpq {report.command}"
    suite = Element("testsuite", name=printable(f"{command} {report.source}"))
    by_name = grouped(report.failures, lambda failure: failure.name)
    placed: set[Failure] = set()

    def add(
        name: str | None, fmt: str | None, way: str | None, failures: Sequence[Failure]
    ) -> Element:
        group = ".".join(filter(None, ("fpq", report.command, fmt, way)))
        case = SubElement(
            suite, "testcase", classname=printable(group), name=printable(name or report.source)
        )
        if failures:
            message = printable(" ".join(failure.message for failure in failures))
            lines = dict.fromkeys(line for f in failures for line in (str(f), f.command) if line)
            node = SubElement(case, "failure", type=failures[0].code, message=message)
            node.text = "\n".join(map(printable, lines))
        placed.update(failures)
        return case

    for row in report.rows:
        key = row.get("format"), row.get("orientation")
        about_row = [
            failure
            for failure in by_name.get(tensor_name(row), ())
            if (failure.format, failure.orientation) == key
            or (failure.format is None and not row["passed"])
        ]
        add(tensor_name(row), *key, about_row)
    loose = (f for failures in by_name.values() for f in failures if f not in placed)
    for place, failures in grouped(loose, lambda f: (f.name, f.format, f.orientation)).items():
        add(place[0], place[1], place[2], failures)
    for name, items in grouped(report.skipped, lambda item: item.name).items():
        if name not in by_name:
            SubElement(add(name, None, None, ()), "skipped", message=printable(items[0].reason))
    notes = (f for f in report.findings if f.severity != "error")
    lines = [": ".join(filter(None, (f.severity, f.code, f.name, f.message))) for f in notes]
    lines += filter(None, [not_checked_text(report)])
    SubElement(suite, "system-out").text = "\n".join(map(printable, lines))

    counts = {
        "tests": str(len(suite.findall("testcase"))),
        "failures": str(len(suite.findall("testcase/failure"))),
        "errors": "0",
    }
    suite.attrib |= counts | {"skipped": str(len(suite.findall("testcase/skipped")))}
    _write(stream, command, suite, counts)


def void_earlier_verdicts(outputs: Iterable[Path], command: str, why: str) -> None:
    """Replaces an earlier run's JUnit files with an error, so that CI cannot take them for ours."""
    for path in outputs:
        with suppress(OSError, FpqError):  # The run itself reports what cannot be written.
            if path.suffix.lower() == ".xml" and path.is_file() and is_earlier_output(path):
                counts = {"tests": "1", "failures": "0", "errors": "1"}
                suite = Element("testsuite", counts, name=f"fpq {command}", skipped="0")
                case = SubElement(suite, "testcase", classname=f"fpq.{command}", name="run")
                SubElement(case, "error", message=printable(why))
                with drafted(path) as draft, new_text_file(draft, path) as stream:
                    _write(stream, f"fpq {command}", suite, counts)


def _write(stream: TextIO, command: str, suite: Element, counts: dict[str, str]) -> None:
    root = Element("testsuites", counts, name=command)
    root.append(suite)
    indent(root)
    stream.write('<?xml version="1.0" encoding="utf-8"?>\n')
    ElementTree(root).write(stream, encoding="unicode")
    stream.write("\n")
