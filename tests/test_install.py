"""What the README's commands would install, and what the wheel holds."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from fnmatch import fnmatch

import pytest
from packaging.utils import canonicalize_name

from drillyard.engine.kernels.build import instruction_sets
from scripts.uv_pins import ROOT, pinned

CONSTRAINTS = (ROOT / "constraints.txt").read_text()


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    shutil.copytree(ROOT / "examples", folder / "examples")
    return folder


def uv(folder, *arguments, **variables):
    command = [sys.executable, "-m", "uv", *arguments]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def versions(text):
    return {canonicalize_name(name): version for name, version in re.findall(r"([\w.-]+)==([\w.*]+)", text)}


def test_uv_is_given_the_versions_of_the_constraints_file():
    pyproject = (ROOT / "pyproject.toml").read_text()
    assert pinned(pyproject, CONSTRAINTS) == pyproject, "run scripts/uv_pins.py"


@pytest.mark.slow
@pytest.mark.parametrize("system", ["linux", "windows", "macos"])
@pytest.mark.parametrize("extra", [[], ["--extra", "dev"]])
def test_uv_run_installs_the_tested_versions_in_a_fresh_clone(clone, system, extra):
    """`uv run` starts with this `uv sync`. The first one resolves every extra, for every system."""
    uv(clone, "lock")
    plan = uv(clone, "sync", "--dry-run", "--python-platform", system, *extra, MACOSX_DEPLOYMENT_TARGET="14.0")
    found, tested = versions(plan), versions(CONSTRAINTS)
    assert {"torch", "transformers"} < found.keys()
    assert {name: found[name] for name in found if not fnmatch(found[name], tested.get(name, "*"))} == {}
    assert ("reasoning-gym" in found) == (bool(extra) and system != "windows")  # It needs a C compiler.


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not instruction_sets(), reason="the stand-in compiler is a shell script")
def test_the_wheel_is_built_with_cc_and_suits_every_python_of_its_platform(clone, tmp_path):
    def wheel(compiler):
        uv(clone, "build", "--wheel", "--out-dir", out := tmp_path / str(len(compiler)), CC=compiler)
        (file,) = out.glob("*.whl")
        with zipfile.ZipFile(file) as opened:
            return file.stem.split("-", 2)[2], [opened.read(name) for name in opened.namelist() if name.endswith(".so")]

    (script := tmp_path / "my cc").write_text('while [ "$1" != -o ]; do shift; done; printf compiled > "$2"')
    assert wheel("no-such-compiler") == ("py3-none-any", [])
    platform = sysconfig.get_platform().replace("-", "_")
    assert wheel(f"sh '{script}'") == (f"py3-none-{platform}", [b"compiled"] * len(instruction_sets()))


@pytest.mark.slow
def test_the_examples_run_from_an_installed_package(clone, tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    uv(clone, "pip", "install", "--python", sys.executable, "--no-deps", "--target", site, ".", CC="no-such-compiler")
    work.mkdir()

    def python(*arguments):
        variables = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *arguments], cwd=work, env=variables, text=True)

    assert python("-c", "import drillyard; print(drillyard.__file__)").startswith(str(site))
    python("-c", re.search(r'\$ python -c "(.*)"', (ROOT / "docs/environments.md").read_text(encoding="utf-8"))[1])
    assert {file.name for file in (work / "examples").rglob("*.*")} == {
        file.name for file in (ROOT / "examples").rglob("*.*") if file.suffix != ".pyc"
    }
    assert "reward:" in python("-m", "drillyard", "play", "examples/chains.toml", "--policy", "random")


@pytest.mark.slow
def test_an_editable_install_only_points_at_the_source(clone, tmp_path):
    uv(clone, "pip", "install", "--python", sys.executable, "--no-deps", "--target", tmp_path, "-e", ".", CC="none")
    assert [file.read_text().strip() for file in tmp_path.glob("*.pth")] == [str(clone / "src")]
    assert not (tmp_path / "drillyard").exists()
