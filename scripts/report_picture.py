"""A screenshot of the top of a run's report, down to its first row of charts. Needs playwright and chromium."""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

from drillyard.report.html import write_report
from drillyard.runs.folder import RunFolder

WIDTH = 1100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="A run folder. Its report is written again first.")
    parser.add_argument("out", type=Path, help="The PNG file to write.")
    arguments = parser.parse_args()
    if not (chromium := shutil.which("chromium")):
        parser.error("chromium is not on the PATH")
    folder = RunFolder(arguments.run.resolve())
    write_report(folder, plots=False)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page = browser.new_page(viewport={"width": WIDTH, "height": 800}, device_scale_factor=1.5, offline=True)
        page.goto(folder.report_file.as_uri())
        foot = page.evaluate("(document.querySelector('.chart') ?? document.body).getBoundingClientRect().bottom")
        page.screenshot(path=arguments.out, full_page=True, clip={"x": 0, "y": 0, "width": WIDTH, "height": foot + 12})
        browser.close()


if __name__ == "__main__":
    main()
