"""Write the reference in docs/recipes.md and docs/commands.md from the code. A test holds the pages to this."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from typer.main import get_command

from drillyard.cli.main import app
from drillyard.core.settings import Settings
from drillyard.interop.judges import JudgeSettings, UserSettings
from drillyard.pipeline.recipe import Recipe
from drillyard.pipeline.tables import EnvTable, Phase
from drillyard.training.settings import GrpoSettings, OptimizerSettings

DOCS = Path(__file__).parents[1] / "docs"
_LISTS = ("phases", "envs", "judges", "user")


def pages() -> dict[Path, str]:
    """Each page keeps its own text above the heading."""
    written = {DOCS / "recipes.md": ("## Keys", _keys()), DOCS / "commands.md": ("## Reference", _commands())}
    return {
        page: "\n\n".join([page.read_text(encoding="utf-8").partition(heading)[0] + heading, *sections]) + "\n"
        for page, (heading, sections) in written.items()
    }


def _commands() -> list[str]:
    sections = []
    for name, command in get_command(app).commands.items():
        arguments = [p.name.upper() for p in command.params if p.param_type_name == "argument"]
        options = [p for p in command.params if p.param_type_name == "option" and p.opts[0] not in ("-e", "--json")]
        lines = [f"- `{p.opts[0]}`{f' ({p.default})' if p.default else ''}: {p.help}" for p in options]
        sections += [f"### `{' '.join([name, *arguments])}`", command.help, *filter(None, ["\n".join(lines)])]
    return sections


def _keys() -> list[str]:
    fields = Recipe.model_fields
    tables = {name: type(field.default) for name, field in fields.items() if isinstance(field.default, Settings)}
    sections = [_table((name, field) for name, field in fields.items() if name not in (*tables, *_LISTS))]
    common = {name: field for name, field in OptimizerSettings.model_fields.items() if name != "steps"}
    sections.append(f"### In every table that trains\n\n{_table(common.items())}")
    for name, table in tables.items():
        sections.append(
            f"### `[{name}]`\n\n{_table(item for item in table.model_fields.items() if item[0] not in common)}"
        )
    own = ((name, field) for name, field in Phase.model_fields.items() if name not in GrpoSettings.model_fields)
    sections.append(f"### `[[phases]]`\n\nEvery key of `[grpo]`, and:\n\n{_table(own)}")
    for title, table in (("[[judges]]", JudgeSettings), ("[user]", UserSettings)):
        sections.append(f"### `{title}`\n\n{_table(table.model_fields.items())}")
    own = ((name, field) for name, field in EnvTable.model_fields.items() if name not in fields)
    shared = ", ".join(f"`{name}`" for name in EnvTable.model_fields if name in fields)
    sections.append(f"### `[[envs]]`\n\n{shared}, and:\n\n{_table(own)}")
    return sections


def _table(fields: Iterable[tuple[str, FieldInfo]]) -> str:
    return "\n".join(_row(*item) for item in fields)


def _row(name: str, field: FieldInfo) -> str:
    shown = not field.is_required() and field.default not in (None, (), {})
    default = f" (`{json.dumps(field.default)}`)" if shown else ""
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices[1:] else ""
    return f"- `{name}`{default}: {field.description}{listed}"


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
