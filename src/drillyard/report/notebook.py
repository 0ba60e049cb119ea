"""What a notebook shows."""

from html import escape

from drillyard.report.wording import verdicts
from drillyard.runs.folder import RunFolder


def run_html(folder: RunFolder) -> str:
    return "".join(f"<p>{escape(line)}</p>" for line in verdicts(folder.stages()))
