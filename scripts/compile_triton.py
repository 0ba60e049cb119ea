"""Compiles the Triton kernels for a T4, an A100 and an H100, with no GPU. They must fit, and spill no register."""

import argparse
import itertools
import re
import subprocess
import sys
from collections.abc import Iterator
from tempfile import NamedTemporaryFile
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from drillyard.engine.kernels.gpu import decode, head

# The most that a block may have, in KiB, and the types that `compute.dtype = "auto"` may choose. A T4 has no bf16.
CARDS = {75: (64, ("fp16", "fp32")), 80: (163, ("bf16",)), 90: (227, ("bf16",))}
# Heads, kv heads, their width, and whether scores are soft-capped: SmolLM2-135M, Qwen3-0.6B and Gemma 2.
SHAPES = ((9, 3, 64, False), (16, 8, 128, False), (8, 4, 256, True))


def variants(kind: str, *, t4: bool, largest_only: bool) -> Iterator[tuple[Any, list[str], dict[str, Any]]]:
    """Each kernel, the types of its arguments, and its options. The largest: the widest heads, the backward pass."""
    size, own = 4 if kind == "fp32" else 2, f"*{kind}"
    for heads, kv_heads, width, capped in SHAPES[-1:] if largest_only else SHAPES:
        types = [own, own, "*i64", "*i64", "*i64", "*fp32", "*fp32", "fp32", "fp32", "i32"]
        yield decode.attend_chain, types, decode.chain_options(heads, kv_heads, width, size, capped=capped, t4=t4)
    yield decode.merge, ["*fp32", "*fp32", "*i64", "*i64", own], decode.merge_options(16, 128)
    if t4:  # There the head stays in torch.
        return
    for back in (True,) if largest_only else (False, True):
        types = [
            own,
            "*u8",
            own,
            "*i64",
            "*i64",
            "*fp32",
            "*fp32",
            own if back else "*fp32",
            "i32",
            "i32",
            *["fp32"] * 3,
        ]
        yield head.head_tile, types, head.options(1024, size, masked=True, capped=True, back=back)


def usage(capability: int, kernel: Any, types: list[str], options: dict[str, Any]) -> tuple[float, int]:
    """The KiB of shared memory that it needs, and the bytes that a thread spills from its registers."""
    constants = {name: value for name, value in options.items() if name in kernel.arg_names}
    signature = dict(itertools.zip_longest(kernel.arg_names, types, fillvalue="constexpr"))
    # A launch finds its tensors aligned, and only then are loads staged through shared memory.
    aligned = {(place,): [["tt.divisibility", 16]] for place, kind in enumerate(types) if kind.startswith("*")}
    launch = {name: value for name, value in options.items() if name not in constants}
    source, target = ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32)
    compiled = triton.compile(source, target, launch)
    with NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(compiled.asm["cubin"])
        said = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return compiled.metadata.shared / 1024, int(re.findall(r"STACK:(\d+)", said)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="*", type=int, default=list(CARDS), help="75, 80 or 90; by default all")
    parser.add_argument("--quick", action="store_true", help="only each kernel's largest variant, but for a T4 in fp16")
    arguments = parser.parse_args()
    for capability in arguments.capabilities:
        limit, kinds = CARDS[capability]
        for kind in kinds:
            largest_only = arguments.quick and kind != "fp16"
            for kernel, types, options in variants(kind, t4=capability == 75, largest_only=largest_only):
                needed, spilled = usage(capability, kernel, types, options)
                print(
                    f"sm_{capability} {kind} {kernel.__name__}: {needed:g} of {limit} KiB, spills {spilled}", flush=True
                )
                if needed > limit or spilled:
                    sys.exit(f"That does not fit, with {options}.")


if __name__ == "__main__":
    main()
