"""Copies the versions of constraints.txt into pyproject.toml, which is the only place where `uv run` looks for them.

uv resolves every extra at once, and a constraint binds them all. So the packages that vLLM needs in other versions
cannot be constraints: they go in the group `tested`, which is never installed beside vLLM.
"""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
IN_GROUP = {"fastapi", "llguidance", "numpy", "protobuf", "setuptools", "torch"}
LEFT_FREE = {"mcp", "triton"}  # openenv and torch choose their versions.


def pinned(pyproject: str, constraints: str) -> str:
    """The text of pyproject.toml, with both lists written again."""
    pins = {line.partition("==")[0]: line for line in constraints.splitlines() if "==" in line}
    for key, names in {"tested": IN_GROUP, "constraint-dependencies": pins.keys() - IN_GROUP - LEFT_FREE}.items():
        listed = " ".join(f'"{pin}",' for name, pin in pins.items() if name in names)
        lines = textwrap.indent(textwrap.fill(listed, 116, break_on_hyphens=False), "    ")
        pyproject = re.sub(rf"(?m)^{key} = \[[^]]*]", f"{key} = [\n{lines}\n]", pyproject)
    return pyproject


if __name__ == "__main__":
    file = ROOT / "pyproject.toml"
    file.write_text(pinned(file.read_text(), (ROOT / "constraints.txt").read_text()))
