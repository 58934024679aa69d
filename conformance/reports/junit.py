"""A report as JUnit XML, for CI systems."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from .files import PathLike, write_text
from .report import Report
from .text import printable


def write_junit(path: PathLike, report: Report) -> None:
    environment = report.environment
    root = Element("testsuites")
    name = printable(f"{report.backend} on {environment.device_name} ({report.evidence})")
    suite = SubElement(root, "testsuite", name=name, timestamp=report.created)
    facts = {"format_version": "1", "backend": report.backend, "evidence": report.evidence, "level": report.level}
    facts |= {"device": environment.device, "device_name": environment.device_name, "system": environment.system}
    facts |= {"driver": environment.driver or "", **environment.libraries}
    facts |= {"tokens": "not portable"} if report.own_stream else {}
    properties = SubElement(suite, "properties")
    for fact, value in facts.items():
        SubElement(properties, "property", name=printable(fact), value=printable(value))

    def add(group: str, name: str, tag: str | None, message: str, seconds: float | None = None) -> None:
        element = SubElement(suite, "testcase", classname=printable(group), name=printable(name))
        element.set("time", str(seconds or 0))
        if tag is not None:
            SubElement(element, tag, message=printable(message.partition("\n")[0])).text = printable(message)

    for case in report.cases:
        tag, message = None, f"{case.outcome}: {case.message}" + (f"\nRepeat: {case.repeat}" if case.repeat else "")
        if case.unexpected:
            tag = "failure" if case.outcome == "failed" else "error"
        elif case.outcome != "passed":
            tag, message = "skipped", message if case.known is None else f"known failure: {case.known}\n{message}"
        add(case.op, case.id, tag, message, case.seconds)
    for result in report.compiled:
        tag = None if result.outcome == "passed" else "failure"
        add(f"compiled for {result.chip}", f"{result.kernel} {result.variant}", tag, result.message)
    for number, problem in enumerate(report.problems, start=1):
        add("run", f"problem {number}", "failure", problem)
    if not report.ok and suite.find("testcase/failure") is None and suite.find("testcase/error") is None:
        add("run", "something passed", "failure", "nothing passed")

    suite.set("tests", str(len(suite.findall("testcase"))))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    indent(root)
    write_text(path, '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, encoding="unicode") + "\n")
