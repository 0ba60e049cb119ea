import json

import pytest

from drillyard.core.errors import InputError
from drillyard.interop.sources import leaked_tasks
from drillyard.pipeline.load import load_recipe
from tests.interop.trl.kit import Lock, length, source_of

ROWS = [
    {"prompt": "café, 日本?", "answer": 4, "zip": "007", "hard": True},
    {"prompt": "12", "answer": -1.5, "zip": "10", "hard": None},
]
CSV = 'prompt,answer,zip,hard\n"café, 日本?",4,007,TRUE\n12,-1.5,10,\n'


def prompts(rows, **keys):
    return source_of(train_dataset=rows, reward_funcs=length, **keys)


def rows_of(data):
    return [task.data for task in prompts(data, eval={"episodes": 0}).tasks("train")]


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


def test_every_format_gives_the_same_rows(tmp_path, datasets):
    texts = {"a.jsonl": "\n".join(map(json.dumps, ROWS)), "a.json": json.dumps(ROWS, indent=2), "a.csv": CSV}
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    table = datasets.Dataset.from_list(ROWS)
    table.to_parquet(tmp_path / "a.parquet")
    for data in (*(tmp_path / name for name in [*texts, "a.parquet"]), table, ROWS):
        assert rows_of(data) == ROWS


def test_a_repository_gives_its_splits(tmp_path, datasets):
    (folder := tmp_path / "sums").mkdir()
    for split in ("train", "test", "validation"):
        (folder / f"{split}.jsonl").write_text(json.dumps({"prompt": split}))
    source = prompts(folder, eval_dataset=folder)
    assert [source.tasks(split)[0].data["prompt"] for split in ("train", "eval")] == ["train", "test"]
    assert rows_of(f"{folder}:validation") == [{"prompt": "validation"}]
    with pytest.raises(InputError, match="dev"):
        rows_of(f"{folder}:dev")


def test_a_hub_name_may_have_a_config(datasets, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, split: [{"prompt": str([*names, split])}])
    assert rows_of("owner/name/main:dev") == [{"prompt": "['owner/name', 'main', 'dev']"}]


@pytest.mark.parametrize(("before", "after", "line"), [("```csv\n", "```\n", 1), ("Here:\n~~~\n", "~~~\nBye", 2)])
def test_a_markdown_fence_is_refused_around_a_csv_and_kept_inside_a_cell(tmp_path, before, after, line):
    (path := tmp_path / "a.csv").write_text(before + CSV + after, encoding="utf-8")
    with pytest.raises(InputError, match=f"line {line}: this is a Markdown fence"):
        rows_of(path)
    path.write_text('prompt\n"```\nx\n```"\n')
    assert rows_of(path) == [{"prompt": "```\nx\n```"}]


def test_a_csv_may_hold_messages_and_a_missing_column_is_none(tmp_path):
    (tmp_path / "a.csv").write_text('prompt\n"[{""role"": ""user"", ""content"": ""Hi""}]"\n')
    assert rows_of(tmp_path / "a.csv") == [{"prompt": [{"role": "user", "content": "Hi"}]}]
    assert rows_of([{"prompt": "a"}, {"prompt": "b", "n": 1}])[0] == {"prompt": "a", "n": None}


def test_a_missing_number_leaves_its_column_numeric_and_text_as_written(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,n,place\na,N/A,NA\nb,2,EU\n")
    assert [(row["n"], row["place"]) for row in rows_of(tmp_path / "a.csv")] == [(None, "NA"), (2, "EU")]


def test_a_phases_csv_has_the_types_of_the_held_out_rows(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,n\nc,3\n")
    keys = {"train_dataset": [{"prompt": p, "n": "1/2"} for p in "ab"], "reward_funcs": length}
    recipe = load_recipe({"model": "m", "phases": [{"train_dataset": str(tmp_path / "a.csv")}]}, keys)
    assert recipe.phase_source(recipe.phases[0], recipe.source()).tasks("train")[0].data["n"] == "3"


def test_a_seeded_tenth_is_held_out_with_repeats_on_one_side():
    rows = [{"prompt": f"q{n % 50}", "id": n} for n in range(150)]

    def side(split, seed=0):
        return [task.data["prompt"] for task in prompts(rows, seed=seed).tasks(split)]

    assert (len(side("train")), len(side("eval"))) == (135, 15)
    assert not set(side("train")) & set(side("eval"))
    assert side("eval") == side("eval") != side("eval", seed=1)


def test_a_row_in_both_data_sets_is_a_leak():
    source = prompts([{"prompt": "a"}, {"prompt": "b"}], eval_dataset=[{"prompt": p} for p in "ccb"])
    (leak,) = leaked_tasks(source.tasks("train"), source.tasks("eval"))
    assert [task.id for task in leak] == ["eval-row-3", "row-2"]


def test_one_prompt_is_split_by_seed_for_a_class_and_cannot_be_split_alone():
    rows = [{"prompt": "Play."}] * 20
    source = source_of(env=Lock, train_dataset=rows)
    assert source.tasks("eval")[0].data == rows[0]
    assert not any(leaked_tasks(source.tasks("train"), source.tasks("eval")))
    with pytest.raises(InputError, match=r"eval\.episodes = 0"):
        prompts(rows).tasks("eval")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "has no rows"),
        ([{"frage": "a"}], "row 1: train_dataset has no column 'prompt'"),
        ([{"prompt": "a"}, {"prompt": " "}], "row 2: 'prompt' must be text"),
        ([{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}], "1 places for an image"),
        ([{"prompt": [{"role": "assistant", "content": "So"}]}], "ends with an assistant"),
        ([{"prompt": "a", "image": "cat.png"}], "row 1: an image cannot be read"),
        (["a"], "row 1: a row must be a dict"),
        ({"train": [{"prompt": "a"}]}, "one split"),
        (iter([{"prompt": "a"}]), "not streamed"),
        ("none.jsonl", "Cannot read none.jsonl"),
        ("none.parquet", "cannot load none.parquet"),
    ],
)
def test_a_bad_data_set_gets_one_clear_message(data, message):
    with pytest.raises(InputError, match=message):
        prompts(data)
