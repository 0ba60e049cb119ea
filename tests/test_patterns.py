import re
from pathlib import Path

import drillyard


def test_no_regular_expression_repeats_a_group_possessively():
    """Python before 3.11.5, which is Debian 12's, matches those wrongly. `(?>(?:...)*)` means the same."""
    files = list(Path(drillyard.__file__).parent.rglob("*.py"))
    possessive = re.compile(r"\)(?:[*+?]|\{+[\d,]+\}+)\+")
    assert files and not [file for file in files if possessive.search(file.read_text(encoding="utf-8"))]
