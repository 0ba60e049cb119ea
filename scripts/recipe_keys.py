"""Write the tables of docs/recipes.md from the settings' own descriptions. A test holds the page to this."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from drillyard.core.settings import Settings
from drillyard.pipeline.recipe import Phase, Recipe
from drillyard.training.settings import GrpoSettings

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"
HEADING = "## Keys"


def page() -> str:
    fields = Recipe.model_fields
    tables = {name: type(field.default) for name, field in fields.items() if isinstance(field.default, Settings)}
    sections = [_table((name, field) for name, field in fields.items() if name not in (*tables, "phases"))]
    sections += [f"### `[{name}]`\n\n{_table(table.model_fields.items())}" for name, table in tables.items()]
    own = ((name, field) for name, field in Phase.model_fields.items() if name not in GrpoSettings.model_fields)
    sections.append(f"### `[[phases]]`\n\nEvery key of `[grpo]`, and:\n\n{_table(own)}")
    return "\n\n".join([PAGE.read_text(encoding="utf-8").partition(HEADING)[0] + HEADING, *sections]) + "\n"


def _table(fields: Iterable[tuple[str, FieldInfo]]) -> str:
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *(_row(*item) for item in fields)])


def _row(name: str, field: FieldInfo) -> str:
    shown = not field.is_required() and field.default not in (None, (), {})
    default = f"`{json.dumps(field.default)}`" if shown else ""
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
    return f"| `{name}` | {default} | {field.description}{listed} |"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
