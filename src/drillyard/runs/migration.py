"""The one module that knows the older forms of a run folder and of a recipe.

An older run is brought up to date as it is read, so it opens on a read-only disk. Only its summary is ever rewritten,
by one rename, when training goes on in it. No episode file is moved, as each result names its own, and no log is
edited, as checkpoints hold their lengths.

In format 1 a stage's figures were played as in training: sampled, and with the grammar if the run had one. `greedy` and
`no_grammar` each changed one of the two. The one that was played as the export is becomes the headline, and the
others stand below it under their true decoding.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from drillyard.runs import logs
from drillyard.runs.records import Record, read_heads, read_record
from drillyard.runs.results import MOST_EXCLUDED, Result, played_as, ranking, stage_result

FORMAT = 2

# By table and key, the defaults of runs that were stored before that key existed.
_FORMER_DEFAULTS: dict[tuple[str, str], dict[str, Any]] = {
    ("grpo", "grammar"): {"grpo.steps": 10, "grpo.grammar": False},
    ("", "response_template"): {"response_template": False},
    ("lora", "decoder_only"): {"lora.decoder_only": False},
}
# What a stage's entry and a mid-stage row have besides their result.
_ABOUT = ("name", "kind", "stage", "step", "steps", "seconds", "checkpoint", "one_task")
_REMOVED_FROM_GRPO = ("exploration", "revisits")
_NO_RESULT = {"reward": None, "solved": None, "gain": None}


def upgrade_summary(summary: Mapping[str, Any], recipe: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """From format 1. `migrated` keeps what the recipe and the mid-stage rows cannot say of themselves."""
    explored = {
        row["stage"]: row for row in reversed(list(logs.read(folder / "metrics.jsonl"))) if row.get("exploration")
    }
    defaults = _exploring_rates(recipe, explored)
    if recipe.get("response_template") is False:
        defaults["response_template"] = False
    for (table, key), former in _FORMER_DEFAULTS.items():
        if key not in (recipe.get(table, {}) if table else recipe):
            defaults |= former
    own = _decoding(_with_defaults(recipe, defaults), summary["stages"], folder)
    temperature = recipe.get("eval", {}).get("temperature")
    if temperature is None:  # Greedy, unless the run's only figures with no grammar are sampled.
        plays = [
            found for stage in summary["stages"] if own and stage["reward"] for found in _plays(stage, own).values()
        ]
        temperature = min((p["decoding"]["temperature"] for p in plays if not p["decoding"]["grammar"]), default=0.0)
        defaults["eval.temperature"] = temperature
    migrated = {
        "from": 1,
        "defaults": defaults,
        "decoding": own,
        "temperature": temperature,
        "explored": bool(explored),
    }
    stages: list[Result] = []
    for stage in summary["stages"]:
        stages.append(_stage(stage, stages, migrated, folder))
    return {"format": FORMAT, "stages": stages, "migrated": migrated}


def upgrade_interim(row: Result, summary: Mapping[str, Any]) -> Result:
    if "decoding" in row or "migrated" not in summary:
        return row
    plays = {
        mode: found | {"episodes_file": None} for mode, found in _plays(row, summary["migrated"]["decoding"]).items()
    }
    return _entry(row, plays, summary["migrated"]) | {"selection": _as_ranked_then(row), "confirmation": None}


def as_begun(recipe: Mapping[str, Any], summary: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's values, with the defaults and meanings that they had when this run began."""
    if "migrated" not in summary:
        return dict(recipe)
    values = _with_defaults(recipe, summary["migrated"]["defaults"])
    return values | {"tool_format": "auto-compact"} if values.get("tool_format", "auto") == "auto" else values


def allows_response_template(summary: Mapping[str, Any]) -> bool:
    """Whether the run may use a call syntax that only its tokenizer reads. If not, it was trained in a fallback."""
    return summary.get("migrated", {}).get("defaults", {}).get("response_template", True)


def former_digests(stored_recipe: Mapping[str, Any]) -> dict[str, str]:
    """The hashes of code, data and weights, from when a run kept them in its recipe."""
    return dict(stored_recipe.get("digests", {}))


def without_removed_keys(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Any recipe's values, a user's too. They have not been validated."""
    values = _without(recipe, "digests", "response_template")
    if "grpo" in values:
        values["grpo"] = _without(values["grpo"], *_REMOVED_FROM_GRPO)
    if isinstance(values.get("phases"), list | tuple):
        values["phases"] = [_without(phase, *_REMOVED_FROM_GRPO) for phase in values["phases"]]
    if _adapts_every_layer(values):
        values["lora"] = values["lora"] | {"target_modules": ["all-linear"]}
    if "lora" in values:
        values["lora"] = _without(values["lora"], "decoder_only")
    return values


def removed_keys_note(recipe: Mapping[str, Any], summary: Mapping[str, Any]) -> str:
    """One line on the removed keys that had an effect, in the recipe or in the run that it resumes. Else empty."""
    phases, notes = recipe.get("phases"), []
    tables = [
        t for t in (recipe.get("grpo"), *(phases if isinstance(phases, list | tuple) else ())) if isinstance(t, dict)
    ]
    if summary.get("migrated", {}).get("explored"):
        notes.append("grpo.exploration and grpo.revisits are gone: this run goes on without them, at the same rate.")
    elif any(table.get(key) for table in tables for key in _REMOVED_FROM_GRPO):
        notes.append("grpo.exploration and grpo.revisits are gone, and are ignored. Leave warmup.steps out to search.")
    if recipe.get("response_template") is False and allows_response_template(summary):
        notes.append(
            'response_template is gone, and is ignored. To keep to a known syntax, set tool_format = "hermes".'
        )
    if _adapts_every_layer(recipe):
        notes.append('lora.decoder_only is gone, and false is read as lora.target_modules = ["all-linear"].')
    return " ".join(notes)


def _without(table: Any, *keys: str) -> Any:
    return {key: value for key, value in table.items() if key not in keys} if isinstance(table, Mapping) else table


def _adapts_every_layer(recipe: Mapping[str, Any]) -> bool:
    lora = recipe.get("lora")
    return isinstance(lora, dict) and lora.get("decoder_only") is False and not lora.get("target_modules")


def _exploring_rates(recipe: Mapping[str, Any], first_steps: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key. A stage that explored had a default learning rate that depended on the model's width.

    Its first step logged that rate, divided by one more than the steps over which it rose.
    """
    phases = {f"phases.{number}": phase for number, phase in enumerate(recipe.get("phases", ()))}
    rates = {}
    for label, table in (phases or {"grpo": recipe.get("grpo", {})}).items():
        if (first := first_steps.get(table.get("name", "grpo"))) and "learning_rate" not in table:
            rates[f"{label}.learning_rate"] = round(first["learning_rate"] * (table["warmup_steps"] + 1), 15)
    return rates


def _with_defaults(recipe: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(recipe)
    for dotted, default in defaults.items():
        values = _with_default(values, dotted.split("."), default)
    return values


def _with_default(value: Any, path: Sequence[str], default: Any) -> Any:
    if not path:
        return default if value is None else value
    key, *rest = path
    if key.isdigit() and isinstance(value, list | tuple):
        return [_with_default(item, rest, default) if number == int(key) else item for number, item in enumerate(value)]
    if key.isdigit() or not isinstance(value, dict | None):
        return value
    found = _with_default((value or {}).get(key), rest, default)
    return value if found is None else (value or {}) | {key: found}


def _decoding(recipe: Mapping[str, Any], stages: list[Result], folder: Path) -> dict[str, Any] | None:
    """Of a stage's own figures. None for preference pairs, which are scored and not played."""
    if not any(recipe.get(key) for key in ("env", "envs", "train_dataset", "reward_funcs")):
        return None
    grpo, trained = recipe.get("grpo", {}), [stage for stage in stages if stage["reward"] and stage["checkpoint"]]
    wanted = not recipe.get("warmup", {}).get("steps") if grpo["grammar"] == "auto" else grpo["grammar"]
    # A grammar needs tools. One that took effect left a `no_grammar` result in each trained stage.
    grammar = wanted and (any("no_grammar" in stage for stage in trained) if trained else _began_a_call(folder))
    return {"temperature": recipe.get("eval", {}).get("temperature", grpo.get("temperature", 1.0)), "grammar": grammar}


def _began_a_call(folder: Path) -> bool:
    """In the baseline, whose records do not list their tools. If its episodes are gone, it may have."""
    file = folder / "episodes" / "baseline.eval.jsonl"
    turns = (turn for place, _ in read_heads(file) for turn in read_record(file, place)["turns"])
    return not file.exists() or any(turn["calls"] or not turn["well_formed"] for turn in turns)


def _plays(row: Result, own: Any) -> dict[str, Result]:
    """The row's results by their names in format 1, each with its decoding. `own` is that of the unnamed one."""
    plays = {"": {key: value for key, value in row.items() if key not in (*_ABOUT, "greedy", "no_grammar")}}
    plays[""]["decoding"] = own
    for mode, change in {"greedy": {"temperature": 0.0}, "no_grammar": {"grammar": False}}.items():
        if mode in row:
            plays[mode] = row[mode] | {"decoding": own | change}
    return plays


def _entry(row: Result, plays: Mapping[str, Result], migrated: Mapping[str, Any]) -> Result:
    exported = migrated["decoding"] and {"temperature": migrated["temperature"], "grammar": False}
    headline = next((found for found in plays.values() if found["decoding"] == exported), _NO_RESULT)
    own_name = "grammar" if plays[""]["decoding"] and plays[""]["decoding"]["grammar"] else "sampled"
    also = {mode or own_name: found for mode, found in plays.items() if found is not headline}
    return {key: row[key] for key in _ABOUT if key in row} | headline | ({"also": also} if also else {})


def _stage(stage: Result, earlier: list[Result], migrated: Mapping[str, Any], folder: Path) -> Result:
    """Intervals and gains are computed again, wherever the episodes are still there."""
    if not stage["reward"]:
        return stage

    def records(found: Result | None) -> list[Record]:
        return [head for _, head in read_heads(folder / found["episodes_file"])] if found else []

    plays = _plays(stage, migrated["decoding"])
    for mode, found in plays.items():
        found["episodes_file"] = f"episodes/{'.'.join(filter(None, [stage['name'], mode]))}.eval.jsonl"
        if own := records(found):
            found |= stage_result(own, {each["name"]: records(played_as(each, found["decoding"])) for each in earlier})
    entry = _entry(stage, plays, migrated)
    # Mid-stage rows kept no episodes, so where there are any, the stages are ranked as those were.
    if (folder / "interim.jsonl").exists() or not (entry["reward"] and records(entry)):
        return entry | {"selection": _as_ranked_then(stage), "confirmation": None}
    return entry | ranking(records(entry))


def _as_ranked_then(row: Result) -> float | None:
    return row["reward"]["mean"] if row["errors"] <= MOST_EXCLUDED * row["episodes"] else None
