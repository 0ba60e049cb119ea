"""Compiling the C files beside this one. The package's build runs this file alone, before anything is installed."""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).parent
_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC"]
# Either way the kernels find the OpenMP that torch has loaded, and so run on its threads.
_OPENMP = ["-Xpreprocessor", "-fopenmp", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-fopenmp"]
_TARGETS = {
    "avx512": ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma", "-mprefer-vector-width=512"],
    "avx2": ["-mavx2", "-mfma"],
    "neon": [],
}


def instruction_sets() -> list[str]:
    """Those that a processor of this system's kind may have."""
    machines = {"x86_64": ["avx512", "avx2"], "aarch64": ["neon"], "arm64": ["neon"]}
    return [] if sys.platform == "win32" else machines.get(platform.machine(), [])


def library_path(instructions: str, folder: Path = HERE) -> Path:
    """It is named after its sources and system, so that a checkout never loads what was built from or for others."""
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(folder.glob("*.[ch]"))))
    digest.update(repr((sys.platform, _FLAGS, _TARGETS)).encode())
    return folder / f"kernels-{instructions}-{digest.hexdigest()[:12]}.so"


def build(instructions: str, folder: Path = HERE, compiler: Sequence[str] = ()) -> Path:
    """The compiler is by default the one that `CC` names, or else `gcc`, which on macOS is Apple's clang.

    On Linux, clang would bring a second OpenMP, whose threads fight torch's.
    """
    compiler = compiler or shlex.split(os.environ.get("CC", "")) or ["gcc"]
    library, sources = library_path(instructions, folder), sorted(folder.glob("*.c"))
    if not library.exists():
        for old in folder.glob(f"kernels-{instructions}-*.so"):
            old.unlink()
        command = [*compiler, *_FLAGS, *_OPENMP, *_TARGETS[instructions], *sources, "-o", library, "-lm"]
        subprocess.run(list(map(str, command)), check=True)
    return library
