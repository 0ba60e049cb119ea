"""Building the C kernels, and choosing between them and torch's."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from drillyard.engine.kernels.build import HERE, build, library_path
from drillyard.engine.kernels.cpu import TRIALS, Kernels, built_library, checked_kernels
from drillyard.engine.kernels.library import Library, usable_instructions
from drillyard.pipeline import doctor
from tests.engine.model.test_passes import assert_passes_agree, random_tree
from tests.tiny import load, save_tiny

needs_kernels = pytest.mark.skipif(not usable_instructions(), reason="no C kernels are built for this system")


@pytest.mark.parametrize("kind", TRIALS)
def test_the_c_kernels_agree_with_torchs(native, kind):
    assert torch.allclose(TRIALS[kind](native), TRIALS[kind](Kernels()), rtol=1e-5, atol=2e-5)


@needs_kernels
@pytest.mark.parametrize(
    ("function", "kind"),
    [(name, "products") for name in ("multiply", "add_product")]
    + [(name, "elementwise") for name in ("norm", "norm_back", "rotate", "gate", "gate_back", "scatter")]
    + [(name, "attention") for name in ("attend", "attend_back")],
)
def test_a_kernel_that_disagrees_turns_off_only_its_own_kind(tiny, monkeypatch, function, kind):
    call = Library.__call__
    monkeypatch.setattr(Library, "__call__", lambda own, name, *given: name == function or call(own, name, *given))
    for module in ("fused.decoder", "frozen_weights"):
        monkeypatch.setattr(f"drillyard.engine.model.{module}.checked_kernels", checked_kernels.__wrapped__)
    with pytest.warns(UserWarning, match=f"without its C kernels for {kind}"):
        model = load(tiny())
    assert model.backend.backward and set(model.backend.decoder(model).kernels.native) == set(TRIALS) - {kind}
    assert_passes_agree(model, random_tree(0))


def test_a_library_that_does_not_load_leaves_torchs_kernels(tmp_path):
    (tmp_path / "kernels.so").write_text("not a library")
    with pytest.warns(UserWarning, match="do not load"):
        assert not checked_kernels(tmp_path / "kernels.so").native


@pytest.mark.filterwarnings("error:This model")
def test_a_head_too_wide_for_the_c_kernel_attends_with_torchs(tmp_path):
    model = load(save_tiny(tmp_path, head_dim=160))
    assert model.backend.backward and "attention" not in model.backend.decoder(model).kernels.native


def test_with_no_library_torchs_kernels_serve_and_the_doctor_says_so(monkeypatch):
    monkeypatch.setattr("drillyard.engine.kernels.cpu.usable_instructions", list)
    found = {finding.check: finding for finding in doctor._model()}
    assert (
        "No C kernels were built" in found["fast_paths"].advice
        and "On: token tree, fused" in found["fast_paths"].message
    )
    assert found["update"].status == found["sampling"].status == "pass"


@needs_kernels
def test_the_widest_vectors_that_the_processor_has_are_chosen_at_run_time(monkeypatch):
    if "avx2" not in usable_instructions():
        pytest.skip("only x86-64 has a choice")
    for capability, wanted in (("AVX512", library_path("avx512")), ("AVX2", library_path("avx2")), ("DEFAULT", None)):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda capability=capability: capability)
        assert built_library() == wanted


def test_a_library_built_from_other_sources_is_not_looked_for(tmp_path):
    folder = shutil.copytree(HERE, tmp_path / "kernels")
    assert library_path("avx2", folder).name == library_path("avx2").name
    (folder / "tile.h").write_text("/* Changed. */")
    assert library_path("avx2", folder).name != library_path("avx2").name


@pytest.mark.slow
@needs_kernels
def test_neon_under_qemu_gives_what_this_processors_kernels_do(tmp_path):
    cross = "aarch64-linux-gnu-gcc"
    if not (shutil.which(cross) and shutil.which("qemu-aarch64")):
        pytest.skip(f"needs {cross} and qemu-user")
    for source in HERE.glob("*.[ch]"):
        shutil.copy(source, tmp_path / f"{source.stem}.h")
    shutil.copy(Path(__file__).with_name("trial.c"), tmp_path)

    def results(instructions, compiler, *emulator):
        subprocess.run([compiler, build(instructions, tmp_path, [compiler]), "-o", tmp_path / "trial"], check=True)
        return np.frombuffer(subprocess.check_output([*emulator, tmp_path / "trial"]), np.float32)

    here = results(usable_instructions()[-1], "gcc")
    neon = results("neon", cross, "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
    assert len(here) > 300_000 and np.isfinite(here).all() and np.allclose(neon, here, rtol=1e-5, atol=1e-5)
