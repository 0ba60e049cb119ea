"""Whether a folder holds the run that a recipe describes, and what that run has already chosen."""

from drillyard.core.errors import InputError
from drillyard.core.textfile import user_path
from drillyard.pipeline.changes import changes
from drillyard.pipeline.defaults import NO_WARMUP, Choices, stored_choices, uncounted, with_choices, with_schedule
from drillyard.pipeline.load import stored_recipe
from drillyard.pipeline.provenance import Provenance, begun_with, stored_digests
from drillyard.pipeline.recipe import Recipe
from drillyard.runs.folder import RunFolder


def choices_of(run: RunFolder, asked: Recipe) -> Choices:
    """What a run that has begun chose, for the keys that `asked` leaves to it again."""
    if not run.has_begun():
        return uncounted(asked)
    stored, kept = stored_recipe(run), Provenance.read(run)
    found_nothing = run.demonstrations_file.exists() and not stored.warmup.steps
    chosen = stored_choices(asked, stored, kept.chosen if kept else None)
    return {**chosen, **uncounted(asked, stored), **(NO_WARMUP if found_nothing else {})}


def check_folders(folder: RunFolder, asked: Recipe) -> None:
    """Refuse a run's folder, or its `checkpoint.copy_to`, if training would overwrite another run or a later state."""

    def holds_it(run: RunFolder) -> bool:
        return check_folder(run, with_schedule(with_choices(asked, choices_of(run, asked))))

    holds_it(folder)
    copy = RunFolder(user_path(asked.checkpoint.copy_to or folder.path))
    if copy.path.resolve() == folder.path.resolve():
        return  # There is no copy, or it is the copy that is being resumed.
    if copy.exists() and not folder.checkpoints.all():  # The run would start over, and so would its copy.
        copy.check_resumable()
    if holds_it(copy) and copy.is_ahead_of(folder):
        raise InputError(
            f"checkpoint.copy_to, {copy.path}, holds this run already, and is ahead of {folder.path}. "
            f"Resume it there, with --out {copy.path}."
        )


def check_folder(folder: RunFolder, recipe: Recipe) -> bool:
    """Whether the folder holds this recipe's run already. A run that never got anywhere may be replaced."""
    if not folder.exists():
        folder.check_free()
    if not folder.has_begun():
        return False
    earlier = begun_with(folder)
    finished = len(folder.stages()) == bool(earlier.eval.episodes) + len(earlier.stages())
    if found := changes(earlier, stored_digests(folder), recipe, finished=finished):
        raise InputError(
            f"{folder.path} holds a run of another recipe ({'; '.join(found[:5])}). "
            "Restore those to resume it, or give another --out."
        )
    return True
