"""Every example in the README and the manual, page by page, in an empty folder.

A tiny model stands in for SmolLM2, and runs are cut to a step or two. A `console` block needs a GPU, a server or much
time, so its commands are only parsed.
"""

import re
import runpy
import shlex
import subprocess
import time
import tomllib
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
from typer.main import get_command
from typer.testing import CliRunner

from drillyard.cli.main import app
from drillyard.core.overrides import parse_assignments
from drillyard.evaluation.audit.tasks import splits
from drillyard.interop.sources import Source
from drillyard.pipeline.load import load_recipe
from tests.cli.kit import ROOT, command, environment, free_port
from tests.tiny import save_tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    blocks = re.findall(r"^(`{3,})(\w*)\n(.*?)^\1$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [(kind, text) for _, kind, text in blocks if kind in ("python", "toml", "sh", "console")]


def shortened(*arguments):
    recipe = load_recipe(*arguments)

    def cut(table, **limits):
        return table.model_copy(update={key: min(getattr(table, key), most) for key, most in limits.items()})

    small = {"steps": 1, "tasks_per_step": 1, "group_size": 2, "max_turn_tokens": 4}
    warmup = recipe.warmup.model_copy(update={"steps": int(recipe.warms_up), "episodes_per_step": 1})
    changes = {"warmup": warmup, "grpo": cut(recipe.grpo, **small)}
    changes["eval"] = recipe.eval.model_copy(update={"episodes": 2 if recipe.eval.episodes else 0})
    return recipe.model_copy(update=changes | {"phases": tuple(cut(phase, **small) for phase in recipe.phases)})


def serve(arguments, port, cleanup):
    server = cleanup.enter_context(subprocess.Popen(command(*arguments, "--port", port), env=environment()))
    cleanup.callback(server.terminate)
    for _ in range(600):
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).raise_for_status()
        time.sleep(0.1)
    raise TimeoutError(arguments)


def run_line(line, port, cleanup):
    feed, _, last = line.rpartition(" | ")
    program, *arguments = shlex.split(last, comments=True)
    if program == "printf":
        subprocess.run(line, shell=True, check=True)
    elif program == "make":  # CI is itself `make test`, and other pages train the quickstart's recipe.
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)
    elif arguments[0] == "serve":
        serve(arguments, port, cleanup)
    else:
        assert program == "drillyard", f"put this in a console block: {line}"
        result = CliRunner().invoke(app, arguments, input=subprocess.check_output(feed, shell=True))
        assert result.exit_code == 0, (line, result.output, result.exception)


def parse_line(line):
    if found := re.search(r"(?:^\$ |-m |=\S+ )drillyard (.*)", line):
        name, *arguments = shlex.split(found[1], comments=True)
        options = get_command(app).commands[name].make_context(name, arguments).params
        if name == "train":
            load_recipe(options["recipe"], parse_assignments(options["assignments"] or []))
    for script in re.findall(r"\b(?:benchmarks|scripts)/\S+", line):
        assert (ROOT / script).is_file()


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("drillyard.pipeline.setup.load_recipe", shortened)
    save_tiny(Path(MODEL), max_position_embeddings=8192)
    port = free_port()
    with ExitStack() as cleanup:
        for kind, written in examples(page):
            text = written.replace("\\\n", "").replace("127.0.0.1:8000", f"127.0.0.1:{port}")
            if "data=spider" in text:
                Path("spider").symlink_to(request.getfixturevalue("shared_data") / "spider")
            if kind in ("sh", "console"):
                for line in filter(None, text.splitlines()):
                    run_line(line, port, cleanup) if kind == "sh" else parse_line(line)
                continue
            named = re.match(rf"# (\w+\.{'py' if kind == 'python' else 'toml'})\n", text)
            file = Path(named[1] if named else "example")
            file.write_text(text, encoding="utf-8")
            if kind == "python":
                runpy.run_path(str(file), run_name="__main__")
            else:
                load_recipe({"model": MODEL, "env": "ops"} | tomllib.loads(text)).source().tasks("train")


def test_the_tutorial_plays_the_task_that_it_shows_and_passes_its_audit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/environments.md"
    (_, shop), (_, line), *_ = examples(page)
    Path("shop.py").write_text(shop, encoding="utf-8")
    moves, arguments = re.fullmatch(r"printf '(.*)' \| drillyard (.*)\n", line).groups()
    played = subprocess.check_output(command(*arguments.split()), input=moves.replace(r"\n", "\n"), text=True)
    assert re.search(r'asks "(.*?)"', page.read_text(encoding="utf-8"))[1] in played and "solved: yes" in played
    assert splits(Source("shop.py:Shop", {})).status == "pass"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    assert page == PAGES[0] or f"docs/{page.name}" in PAGES[0].read_text(encoding="utf-8")
