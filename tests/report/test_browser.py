import shutil

import pytest

from drillyard.report.html import write_report
from tests.report.kit import HOSTILE, SHOWN, learned_run, new_run

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a run's report offline. The page may ask for nothing else, and log no error."""
    page, problems, asked = browser.new_page(offline=True), [], []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", asked.append)

    def open_report(folder):
        write_report(folder, plots=False)
        page.goto(folder.report_file.as_uri())
        return page

    yield open_report
    page.close()
    assert (problems, len(asked)) == ([], 1)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_the_verdict_comes_first_then_results_by_difficulty_and_task(visit, tmp_path):
    page = visit(learned_run(tmp_path))
    assert texts(page, "h2")[0] == "Better after training"
    assert page.locator(".big").first.inner_text().split()[:3] == ["25%", "→", "79%"]
    assert [cell.split()[0] for cell in texts(page, "#difficulty tr:nth-child(2) td")[1:]] == ["30%", "70%", "+40%"]
    counts = [
        "all 20",
        "newly solved 11",
        "no longer solved 1",
        "solved in both 4",
        "solved in neither 3",
        "excluded 1",
    ]
    assert texts(page, "#changes button") == counts
    page.click("#changes >> text=no longer solved")
    page.press("#task-list tr[tabindex]", "Enter")
    assert texts(page, "#reader [data-speaker=model] pre") == ["answer right 0", "answer wrong 0"]
    left, right = (card.bounding_box() for card in page.locator("#reader article").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]


def test_episodes_filter_by_outcome_text_and_source(visit, tmp_path):
    page = visit(learned_run(tmp_path))
    assert texts(page, "#endings button") == ["all 20", "solved 15", "not solved 3", "out of tokens 1", "excluded 1"]
    page.click("#episode-list >> text=Next")
    assert "9 to 16 of 20" in page.inner_text("#episode-list")
    page.click("#endings >> text=excluded")
    assert texts(page, "#episode-list td:first-child") == ["task-19"] and "it broke" in page.inner_text("#reader")
    page.click("#endings >> text=all")
    page.fill("#search", "WRONG 17")
    assert texts(page, "#episode-list td:first-child") == ["task-17"]
    page.fill("#search", "")
    page.select_option("#source", label="grpo, training")
    assert texts(page, "#endings button") == ["all 48", "solved 27", "not solved 21"]
    assert [title.split()[:4] for title in texts(page, "#reader h3")] == [["grpo,", "training,", "step", "6"]]


def test_a_runs_text_stays_text_and_a_phone_never_scrolls_sideways(visit, tmp_path):
    page = visit(learned_run(tmp_path, HOSTILE))
    page.click("#endings >> text=excluded")
    speakers = [f"[data-speaker={speaker}]" for speaker in ("user", "model", "environment", "error")]
    for place in ("#difficulty", "[data-chart=parts]", "#task-list", "#episode-list", *speakers):
        assert SHOWN in texts(page, place)[0], place
    assert page.locator("img, b").count() == 0 and page.title().endswith("Drillyard")
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_run_with_nothing_in_it_yet_opens(visit, tmp_path):
    assert visit(new_run(tmp_path)).locator("h2:visible").all_inner_texts() == ["No verdict"]
