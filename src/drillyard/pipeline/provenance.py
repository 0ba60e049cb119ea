"""What a run began with, kept in `RUN/inputs.json`: for a resume to compare with, and for a run that starts from it."""

import json
import tomllib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from drillyard.core.episode import Message
from drillyard.core.errors import InputError
from drillyard.core.textfile import read_text, stamp
from drillyard.envs.logs import read_log
from drillyard.evaluation.fingerprints import prompt_of
from drillyard.interop.sources import Source
from drillyard.pipeline.changes import changed_settings
from drillyard.pipeline.digests import file_digest, named_files
from drillyard.pipeline.held_out_data import answered, pair_messages
from drillyard.pipeline.load import load_recipe, stored_recipe
from drillyard.pipeline.recipe import Recipe
from drillyard.pipeline.tables import DpoPhase
from drillyard.runs.files import replace_file, to_json
from drillyard.runs.folder import RunFolder
from drillyard.training.pairs import read_pairs


@dataclass(kw_only=True)
class Provenance:
    """`recipe` is the text of recipe.toml as the run wrote it, and `files` has the hash of each that `env_args` name.

    `digests` are the hashes of the recipe's code, data and weights, and `chosen` the keys that it left to the run.
    Those are unknown in a run that began without this file.
    `held_out` names, for each environment whose held-out tasks an earlier run had trained on, those held out instead.
    `trained` has the fingerprints of the prompts in the run's data, and all that `trained_by` gave for the run before.
    """

    recipe: str = ""
    files: dict[str, str] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    chosen: list[str] | None = None
    held_out: dict[str, list[str]] = field(default_factory=dict)
    trained: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._stamps = {name: stamp(Path(name)) for name in self.files}

    @classmethod
    def read(cls, run: RunFolder) -> "Provenance | None":
        """None until the run has got somewhere, since it may be replaced until then."""
        path = run.inputs_file
        if not (path.is_file() and has_begun(run)):
            return None
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged. Restore it, or delete it to go on without it.") from error

    def write(self, run: RunFolder) -> None:
        self.recipe = read_text(run.recipe_file)
        replace_file(run.inputs_file, to_json(asdict(self)) + "\n")

    def add_chosen(self, keys: Iterable[str]) -> None:
        if self.chosen is not None:
            self.chosen = sorted({*self.chosen, *keys})

    def restore_held_out(self, source: Source) -> None:
        for name, member in source.members().items():
            if ids := self.held_out.get(name):
                member.hold_out_only(set(ids))

    def forget_outputs(self, run: RunFolder) -> None:
        """A file that changes while the run goes on is one that the environment writes to, and may change again."""
        if written := [name for name in self.files if stamp(Path(name)) != self._stamps[name]]:
            self.files = {name: found for name, found in self.files.items() if name not in written}
            replace_file(run.inputs_file, to_json(asdict(self)) + "\n")


def has_begun(run: RunFolder | None) -> bool:
    return run is not None and run.has_begun()


def checked_provenance(recipe: Recipe, run: RunFolder | None) -> Provenance:
    """A new run's, or the stored one if nothing in it has been edited. No environment may have been built yet."""
    if run is None or (kept := Provenance.read(run)) is None:
        tables = (recipe, *recipe.envs, *recipe.phases)
        files = named_files([table.env_args for table in tables])
        own = (file for file in files if run is None or not file.is_relative_to(run.path.absolute()))
        hashes = {str(file): file_digest(file) for file in own}
        return Provenance(files=hashes, chosen=None if has_begun(run) else [])
    # A file that is gone may have moved with the run. If it is needed, the environment says so.
    edits = [f"the content of {name}" for name, was in kept.files.items() if file_digest(Path(name)) not in (was, "")]
    if changed_settings(recipe, stored := stored_recipe(run)):
        edits += [f"in {run.recipe_file}, {change}" for change in changed_settings(begun_with(run), stored).values()]
    if edits:
        raise InputError(
            f"{run.path} holds a run whose inputs have changed ({'; '.join(edits[:5])}). "
            "Restore those to resume it, or give another --out."
        )
    return kept


def trained_by(model: str) -> set[str]:
    """If `model` is a run: the fingerprints of the prompts that it trained on, and the ids of the tasks."""
    if not has_begun(run := RunFolder(Path(model))):
        return set()
    kept = Provenance.read(run)
    found = set(kept.trained) if kept else _named_by(stored_recipe(run))
    for stage in dict.fromkeys(row["stage"] for row in run.metrics()):
        for record in run.episodes(stage, "train"):
            prompt = prompt_of(record["opening"])
            found |= {prompt.text, prompt.with_system, record["task"].removeprefix(f"{record.get('env')}/")}
    return found


def fingerprints_in(conversations: Iterable[Sequence[Message]]) -> set[str]:
    prompts = (prompt for messages in conversations for prompt in answered(messages))
    return {fingerprint for prompt in prompts for fingerprint in (prompt.text, prompt.with_system)}


def _named_by(recipe: Recipe) -> set[str]:
    """For a run with no inputs.json: what its data files hold now, if they can still be read."""
    found = trained_by(recipe.model)
    with suppress(InputError):
        if recipe.warmup.data and recipe.warmup.steps:
            found |= fingerprints_in(row.messages for row in read_log(Path(recipe.warmup.data)))
        for phase in recipe.training_phases():
            if isinstance(phase, DpoPhase) and phase.data is not None:
                found |= fingerprints_in(map(pair_messages, read_pairs("dpo.data", phase.data, ())))
    return found


def begun_with(run: RunFolder) -> Recipe:
    """The run's recipe, whatever has been done to its recipe.toml since."""
    kept = Provenance.read(run)
    return load_recipe(tomllib.loads(kept.recipe), run=run) if kept else stored_recipe(run)


def stored_digests(run: RunFolder) -> dict[str, str]:
    kept = Provenance.read(run)
    return kept.digests if kept and kept.digests else run.former_digests()
