import json
from html import escape

import pytest

import drillyard
from drillyard.engine.kernels.cpu import built_library
from drillyard.pipeline.train import Run
from drillyard.report.notebook import Evaluation
from tests.cli.kit import ROOT, environment
from tests.report.kit import HOSTILE, learned_run


@pytest.mark.slow
def test_the_example_goes_from_install_to_report_with_one_view_that_updates_in_place(tiny, tmp_path):
    nbclient, nbformat, _ = map(pytest.importorskip, ("nbclient", "nbformat", "ipykernel"))
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    settings, install, doctor, _, training, rewards, comparison, report = code
    (site := tmp_path / "site").mkdir()
    settings.source += f"\nSOURCE = {str(ROOT)!r}"
    install.source += f" --no-deps --target {site}"
    training.source = f"assert drillyard.__file__.startswith({str(site)!r})\n{training.source}"
    settings.source += f"\nMODEL, WARMUP_STEPS, GRPO_STEPS, EPISODES = {tiny()!r}, 2, 2, 3"
    settings.source += "\nimport asyncio; assert asyncio.get_running_loop()"
    variables = environment(PYTHONPATH=str(site), COLUMNS="300")
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=str(tmp_path), env=variables)
    said = "".join(output.get("text", "") for output in doctor.outputs)
    assert "token tree" in said and ("No C kernels" in said) == (built_library() is None)
    assert "<iframe" in (frame := report.outputs[0]["data"]["text/html"]) and "&lt;svg" in frame
    pages = [output["data"]["text/html"] for output in training.outputs if "data" in output]
    (view,) = [page for page in pages if 'data-chart="reward"' in page]
    assert view.count("<circle") >= 3 and "Sample from step" in view and "<progress" not in view
    assert "grpo against warmup" in pages[-1] and not any("grpo 1/2" in page for page in pages)
    assert len(json.loads(rewards.outputs[0]["data"]["text/plain"])) == 2
    assert "difference" in comparison.outputs[-1]["data"]["text/plain"]


def test_results_display_themselves_with_text_as_text(tmp_path):
    folder = learned_run(tmp_path / "<b>")
    page = Run(folder=folder.path, summary=folder.summary())._repr_html_()
    assert "Better after training" in page and "<b>" not in page and "<script" not in page
    found = Evaluation(drillyard.evaluate("ops", "random", "oracle", episodes=8))
    found["results"][0]["policy"] = HOSTILE
    page = found._repr_html_()
    assert "The second against the first: better" in page and escape("<b>[red]x[/red]\\x1b") in page
    assert "<img" not in page and json.loads(json.dumps(found)) == found


def test_the_example_says_how_to_make_the_zip_file_that_it_lacks(tmp_path):
    cells = json.loads((ROOT / "examples" / "notebook.ipynb").read_text())["cells"]
    check = "".join(cells[2]["source"]).partition("%pip")[0]
    with pytest.raises(FileNotFoundError, match="git archive"):
        exec(check, {"SOURCE": str(tmp_path / "drillyard.zip")})
    exec(check, {"SOURCE": str(tmp_path)})
