"""Builds the C kernels into the package. Without a compiler it is built without them, and torch's kernels serve."""

import runpy
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags


class Kernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        kernels = runpy.run_path(str(Path(self.root, "src/drillyard/engine/kernels/build.py")))
        for instructions in kernels["instruction_sets"]():
            try:
                library = kernels["build"](instructions)
            except (OSError, subprocess.CalledProcessError) as error:
                self.app.display_warning(f"The C kernels for {instructions} are left out: {error}")
                continue
            build_data["artifacts"].append(library.name)
            build_data.update(pure_python=False, tag=f"py3-none-{_platform()}")  # ctypes loads them, in any Python.


def _platform() -> str:
    """This one's tag. A manylinux or musllinux tag would promise that no OpenMP library is needed."""
    return next(tag for tag in platform_tags() if not tag.startswith(("manylinux", "musllinux")))
