"""Printing the findings of `check` and `doctor`."""

from typing import TYPE_CHECKING, NoReturn, TextIO

import typer

from drillyard.report.terminal import Terminal

if TYPE_CHECKING:
    from drillyard.evaluation.audit.findings import Finding

_STYLES = {"pass": "green", "warning": "yellow", "fail": "red", "skipped": "dim"}


def conclude(findings: list["Finding"], json_output: TextIO | None, **head: str) -> NoReturn:
    """Exit 1 if any failed."""
    from drillyard.runs.files import to_json

    statuses, terminal = [finding.status.value for finding in findings], Terminal(stderr=False)
    if json_output:
        found = head | {"passed": "fail" not in statuses, "findings": [finding.record() for finding in findings]}
        print(to_json(found, indent=2), file=json_output, flush=True)
    else:
        for finding in findings:
            terminal.note(f"{finding.status:8} {finding.check:12} {finding.message}", style=_STYLES[finding.status])
            if finding.advice:
                terminal.note(f"{'':22}{finding.advice}")
        terminal.note(", ".join(f"{status}: {statuses.count(status)}" for status in _STYLES))
    raise typer.Exit(int("fail" in statuses))
