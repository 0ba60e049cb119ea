"""What a run began with, kept in `RUN/inputs.json`: for a resume to compare with, and for a run that starts from it."""

import json
import tomllib
from dataclasses import asdict, dataclass, field

from drillyard.core.errors import InputError
from drillyard.pipeline.load import load_recipe, stored_recipe
from drillyard.pipeline.recipe import Recipe
from drillyard.runs.files import replace_file, to_json
from drillyard.runs.folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """`recipe` is the text of recipe.toml as the run wrote it.

    `held_out` has, for each environment whose held-out tasks an earlier run had partly trained on, the ids of the rest.
    `prompts` are the fingerprints of the prompts in the run's data, and of all that earlier runs trained on.
    """

    recipe: str = ""
    held_out: dict[str, list[str]] = field(default_factory=dict)
    prompts: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, run: RunFolder) -> "Provenance | None":
        """None until the run has got somewhere, since it may be replaced until then."""
        path = run.path / "inputs.json"
        if not (path.is_file() and run.exists() and (run.stages() or run.checkpoints.all())):
            return None
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged. Restore it, or delete it to go on without it.") from error

    def write(self, run: RunFolder) -> None:
        replace_file(run.path / "inputs.json", to_json(asdict(self)) + "\n")


def begun_with(run: RunFolder) -> Recipe:
    """The run's recipe, whatever has been done to its recipe.toml since."""
    if (kept := Provenance.read(run)) is None:
        return stored_recipe(run)
    values = tomllib.loads(kept.recipe)
    digests = values.pop("digests", {})  # Their keys have dots that are no path into a table.
    return load_recipe(values, run=run).model_copy(update={"digests": digests})
