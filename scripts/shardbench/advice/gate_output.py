"""A comparison as text for a person, and as JSON and JUnit's XML for a CI system."""

import dataclasses
import json
import math
import re
from collections import Counter
from xml.etree import ElementTree

from shardbench.advice.compare import LEFT_OUT, NOISE_UNKNOWN, Check, Comparison
from shardbench.analysis.labels import number
from shardbench.system import text_table

_HEADINGS = ("configuration", "measure", "A", "B", "B/A", "interval", "verdict")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def _columns(check: Check) -> tuple[str, ...]:
    a, b = (own if isinstance(own, str | None) else number(own) for own in (check.a, check.b))
    ratio = "" if check.ratio is None else f"{check.ratio:.3f}"
    interval = "" if check.low is None else f"{check.low:.3g} to {check.high:.3g}"
    label = f"{check.study}: {check.configuration}"
    return label, check.measure, a or "", b or "", ratio, interval, check.verdict


def _sentence(check: Check) -> str:
    _, measure, a, b, ratio, interval, _ = _columns(check)
    text = f"{measure}: {a or 'none'} in A, {b or 'none'} in B"
    if ratio:
        text += f", {ratio} times as much" + (f" ({interval})" if interval else "")
    return f"{text}; {check.why}" if check.why else text


def as_text(result: Comparison) -> str:
    lines = [*text_table.lines([_HEADINGS, *map(_columns, result.checks)]), ""]
    causes = Counter((check.measure, check.why) for check in result.failures if check.why)
    lines += [
        f"{measure}, in {count:,} failure(s): {why}" for (measure, why), count in causes.items()
    ]
    lines += result.remarks
    lines.append(f"{len(result.failures):,} of {len(result.checks):,} check(s) fail")
    return "\n".join(lines)


def as_json(result: Comparison) -> str:
    checks = []
    for check in result.checks:
        fields = dataclasses.asdict(check) | {"passed": not check.fails}
        for name, value in fields.items():
            if isinstance(value, float) and not math.isfinite(value):  # JSON has no such numbers
                fields[name] = None
        checks.append(fields)
    document = {"passed": not result.failures, "checks": checks, "remarks": result.remarks}
    return json.dumps(document, indent=2) + "\n"


def as_junit(result: Comparison) -> str:
    """A test case for each check. One without a verdict is skipped."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="shardbench compare", errors="0")
    for check in result.checks:
        name = f"{check.configuration}: {check.measure}"
        case = ElementTree.SubElement(suite, "testcase", classname=check.study, name=name)
        if check.fails:
            ElementTree.SubElement(case, "failure", type=check.verdict, message=_sentence(check))
        elif check.verdict in (NOISE_UNKNOWN, LEFT_OUT):
            ElementTree.SubElement(case, "skipped", message=check.verdict)
        ElementTree.SubElement(case, "system-out").text = _sentence(check)
    ElementTree.SubElement(suite, "system-out").text = "\n".join(result.remarks)
    for count, path in (("tests", "testcase"), ("failures", "*/failure"), ("skipped", "*/skipped")):
        suite.set(count, str(len(suite.findall(path))))
    ElementTree.indent(root)
    return _NOT_IN_XML.sub(" ", ElementTree.tostring(root, encoding="unicode")) + "\n"
