import re
import shutil

import pytest

from drillyard.cli import compare
from drillyard.core.episode import Outcome
from drillyard.report.html import write_report
from tests.report.kit import HOSTILE, SHOWN, add_stage, add_step, disagreeing_run, episode, learned_run, new_run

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
    assert (problems, len({request.url for request in asked})) == ([], 1)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_the_verdict_comes_first_then_results_by_difficulty_and_task(visit, tmp_path):
    page = visit(learned_run(tmp_path))
    assert texts(page, "h2")[0] == "Better after training" and "1 of 20 episodes excluded" in page.inner_text(".tile")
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
    assert texts(page, "#task-reader [data-speaker=model] pre") == ["answer right 0", "answer wrong 0"]
    left, right = (card.bounding_box() for card in page.locator("#task-reader article").all())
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


def test_a_short_unfinished_run_gets_its_plain_facts_and_curves_that_coincide_all_show(visit, tmp_path):
    folder = new_run(tmp_path)
    for step in range(1, 5):
        cut = [episode(n, False, outcome=Outcome.OUT_OF_TOKENS) for n in range(4)]
        add_step(folder, step, cut, flat_groups=1.0, flat_all_failed=1.0)
    page = visit(folder)
    assert texts(page, "#diagnosis strong") == [
        "grpo: All 16 episodes scored 0.1.",
        "grpo: Most episodes were cut off.",
    ]
    widths = [float(line.get_attribute("stroke-width")) for line in page.locator("[data-chart=flat] [stroke]").all()]
    assert "unfinished" in page.inner_text("header") and widths == sorted(set(widths), reverse=True)


def test_a_curve_gives_its_step_and_value_by_mouse_and_keyboard(visit, tmp_path):
    page = visit(learned_run(tmp_path))
    plot, reading = page.locator("[data-chart=solved] .plot"), page.locator("[data-chart=solved] output")
    plot.hover(position={"x": 44 + (plot.bounding_box()["width"] - 52) / 2, "y": 100})
    assert reading.inner_text() == "grpo, step 3: training 50%"
    plot.press("ArrowLeft")
    assert reading.inner_text() == "grpo, step 2: training 38%"


def test_focus_stays_and_a_search_finds_words_that_are_apart(visit, tmp_path):
    page = visit(learned_run(tmp_path))
    page.focus("#episode-list >> text=Next")
    for _ in range(2):
        page.keyboard.press("Enter")
    assert (
        "17 to 20 of 20" in page.inner_text("#episode-list") and page.evaluate("document.activeElement.name") == "Next"
    )
    page.fill("#search", "17 question wrong ")
    assert texts(page, "#episode-list td:first-child") == ["task-17"]


def test_the_controls_and_the_data_agree_after_going_back(visit, tmp_path):
    page = visit(learned_run(tmp_path))
    page.select_option("#before", label="grpo")
    page.goto("about:blank")
    page.go_back()
    assert ("newly solved 11" in texts(page, "#changes button")) == (page.input_value("#before") == "0")


def test_a_phone_shows_the_gain_and_a_dark_theme_is_dark(visit, tmp_path):
    page = visit(learned_run(tmp_path))
    page.set_viewport_size({"width": 390, "height": 740})
    page.emulate_media(color_scheme="dark")
    boxes = [cell.bounding_box() for cell in page.locator("th:text-is('Gain')").all()]
    assert len(boxes) == 2 and all(box["x"] + box["width"] <= 374 for box in boxes)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 21, 26)"


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_whiskers_stand_out_from_what_is_behind_them(visit, tmp_path, scheme):
    page = visit(learned_run(tmp_path))
    page.emulate_media(color_scheme=scheme)

    def brightness(selector, style):
        colours = page.locator(selector).evaluate_all(f"all => all.map(each => getComputedStyle(each).{style})")
        assert colours, selector
        return [sum(map(int, re.findall(r"\d+", colour)[:3])) / 3 for colour in colours]

    whiskers = brightness(".range", "borderLeftColor") + brightness(".range", "backgroundImage")
    whiskers += brightness(".mark line", "stroke")
    behind = brightness(".fill, .track, .card", "backgroundColor")
    assert min(abs(whisker - ground) for whisker in whiskers for ground in behind) > 100


def test_no_word_breaks_in_a_table_on_a_phone(visit, tmp_path):
    page = visit(learned_run(tmp_path))
    page.set_viewport_size({"width": 360, "height": 740})
    lines_of_words = """cells => cells.flatMap(cell => {
        const found = [], texts = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT), range = new Range();
        while (texts.nextNode()) for (const word of texts.currentNode.data.matchAll(/\\w+/g)) {
            range.setStart(texts.currentNode, word.index);
            range.setEnd(texts.currentNode, word.index + word[0].length);
            found.push([word[0], new Set([...range.getClientRects()].map(box => box.top)).size]);
        }
        return found;
    })"""
    words = page.locator("th:visible, td:visible").evaluate_all(lines_of_words)
    assert len(words) > 100 and [word for word, lines in words if lines > 1] == []


def test_where_greedy_and_sampled_disagree_both_pages_lead_with_the_greedy_result(visit, browser, tmp_path):
    page = visit(disagreeing_run(tmp_path / "worse"))
    assert texts(page, "h2")[0] == "Worse after training" and "greedy, no grammar" in page.inner_text("#verdict")
    assert page.locator(".big").first.inner_text().split()[:3] == ["70%", "→", "15%"]
    assert "grpo, sampled at temperature 1, no grammar\t90%" in page.inner_text("#stages")
    assert "no longer solved 22" in texts(page, "#changes button") and "solved 6" in texts(page, "#endings button")
    compare.command([disagreeing_run(tmp_path / "steady", greedy=28).path, tmp_path / "worse"])
    other = browser.new_page(offline=True)
    other.goto((tmp_path / "worse/compare.html").as_uri())
    assert texts(other, "h2")[0].startswith("Worse: ")
    assert other.locator(".big").first.inner_text().split()[:3] == ["70%", "→", "15%"]


def test_a_tap_on_a_chart_gives_the_point_under_the_finger(browser, tmp_path):
    write_report(folder := learned_run(tmp_path), plots=False)
    page = browser.new_page(offline=True, has_touch=True, viewport={"width": 390, "height": 740})
    page.goto(folder.report_file.as_uri())
    plot = page.locator("[data-chart=solved] .plot")
    plot.tap(position={"x": 44 + (plot.bounding_box()["width"] - 52) / 2, "y": 100})
    assert page.inner_text("[data-chart=solved] output") == "grpo, step 3: training 50%"


def test_an_episode_shows_its_tools_and_is_found_as_cut_off_though_it_was_solved(visit, tmp_path):
    folder = new_run(tmp_path)
    add_stage(folder, "baseline", [episode(0, True), episode(1, True, outcome=Outcome.OUT_OF_TOKENS)])
    page = visit(folder)
    assert texts(page, "#endings button") == ["all 2", "solved 2", "out of tokens 1"]
    page.click("#endings >> text=out of tokens")
    assert texts(page, "#episode-list td:first-child") == ["task-1"]
    page.click("#reader [data-speaker=tools] summary")
    assert "look_up" in page.inner_text("#reader [data-speaker=tools]")


def test_a_transcript_opens_in_sight_from_the_foot_of_the_window(visit, tmp_path):
    page = visit(learned_run(tmp_path))
    row = page.locator("#task-list tr[tabindex]").first
    row.evaluate("row => row.scrollIntoView({block: 'end'})")
    row.click()
    said = page.locator("#task-reader [data-speaker=model]").first.bounding_box()
    assert 0 < said["y"] < page.viewport_size["height"] - said["height"]
