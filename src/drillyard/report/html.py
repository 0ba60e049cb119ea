"""report.html: one file that works offline, made from the run folder alone."""

from base64 import b64encode

from jinja2 import Environment, PackageLoader

from drillyard.report import wording
from drillyard.report.plots import reward_plot
from drillyard.runs.files import replace_file
from drillyard.runs.folder import RunFolder
from drillyard.textfile import read_text


def write_report(folder: RunFolder) -> None:
    stages, plot = folder.stages(), reward_plot(folder.metrics())
    template = Environment(loader=PackageLoader("drillyard.report", "."), autoescape=True).get_template("report.jinja")
    page = template.render(
        name=folder.path.resolve().name,
        stages=stages,
        plot=plot and b64encode(plot).decode(),
        recipe=read_text(folder.recipe_file),
        wording=wording,
    )
    replace_file(folder.report_file, page)
