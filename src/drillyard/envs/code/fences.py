"""Fenced blocks of Python in Markdown."""

import re
import textwrap

_OPENING = re.compile(r"(?<![`~])(`{3,}+|~{3,}+)[ \t]*+([\w+#-]*+)[ \t]*+$")
_PYTHON = ("", "py", "python", "python3", "pycon")


def python_blocks(text: str) -> list[str]:
    """The blocks marked as Python, or not marked. The last need not be closed."""
    blocks: list[tuple[str, list[str]]] = []
    fence = ""
    for line in text.replace("\r\n", "\n").split("\n"):
        if not fence:
            if opening := _OPENING.search(line):
                fence = opening[1]
                blocks.append((opening[2].lower(), []))
        elif line.strip().startswith(fence) and not line.strip().strip(fence[0]):
            fence = ""
        else:
            blocks[-1][1].append(line)
    return [textwrap.dedent("\n".join(lines)) for language, lines in blocks if language in _PYTHON]


def fenced(code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}python\n{code.rstrip()}\n{fence}"
