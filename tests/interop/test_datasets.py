"""A table is read as it was saved."""

import gzip
import json
from itertools import product

import pytest

from drillyard.core.errors import InputError
from drillyard.envs.wordle.wordfile import read_words
from drillyard.interop.datasets import load_data_sets
from tests.interop.trl.kit import load_rows

MESSAGES = [{"role": "system", "content": "It's"}, {"role": "user", "content": "a\nb"}]


def rows(tmp_path, name, text):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return [list(row.values()) for row in load_rows("train_dataset", str(tmp_path / name), need_prompt=True)]


@pytest.mark.parametrize(
    ("name", "text", "meant"),
    [
        ("a.csv", "prompt,a,b,c\nx,3.10,12e4,2.5\ny,2.5,1,7", [["x", "3.10", "12e4", 2.5], ["y", "2.5", "1", 7]]),
        ("a.csv", "prompt,code\nx,    return 1", [["x", "    return 1"]]),
        ("a.csv", 'prompt, a\nx, "b, c"', [["x", "b, c"]]),
        ("a.csv", "prompt\na;b\nc;d\ne|f", [["a;b"], ["c;d"], ["e|f"]]),
        ("a.csv", "\ufeffprompt,a\nx,1\n\ufeffprompt,a\ny,2", [["x", 1], ["y", 2]]),
        ("a.csv", f'prompt\n"{str(MESSAGES).replace(chr(34), chr(34) * 2)}"', [[MESSAGES]]),
        ("a.csv", f'prompt\n"{str(MESSAGES).replace(chr(34), chr(34) * 2)}"'.replace("}, {", "}\n {"), [[MESSAGES]]),
        pytest.param("a.csv", f'prompt,a\n"{"x" * 140_000}",1', [["x" * 140_000, 1]], id="long"),
        ("a.csv", ",prompt\n0,x\n1,y\n2,z", [["x"], ["y"], ["z"]]),
        ("a.jsonl.gz", '{"prompt": "x"}', [["x"]]),
        ("a.tsv", 'prompt\ta\n5" pipe\t1\n"two\nlines"\t2', [['5" pipe', 1], ["two\nlines", 2]]),
        ("a.tsv", 'prompt\ta\n"x\t1\ny\t2\nz"\t3', [['"x', 1], ["y", 2], ['z"', 3]]),
        ("a.tsv", 'prompt\ta\n"Hi" she said\t1\n"Open\t2', [['"Hi" she said', 1], ['"Open', 2]]),
        ("a.csv", "Prompt,image\nx,python:3.11", [["x", "python:3.11"]]),
    ],
)
def test_cells_are_kept(tmp_path, name, text, meant):
    assert rows(tmp_path, name, text) == meant


@pytest.mark.parametrize(
    ("name", "text", "why"),
    [
        ("a.csv", "prompt,a\nx,1\ny,2\nTotal,3", "line 4: 'Total, 3' sums up the rows"),
        ("a.csv", "id,prompt,a\n1,x,1\n2,y,2\n,Grand total:,3", "line 4: .* sums up the rows"),
        ("a.csv", "prompt,a\nx,1\ny,2\nTotal (2 rows),3\nFrom the shop,", "line 4: .* sums up the rows"),
        ("a.csv", 'prompt,a\nx,1\ny,"1,609"', "line 3: 'a' holds numbers, and '1,609'"),
        ("a.csv", "prompt;a\nx;2,5\ny;1", "line 2: 'a' holds numbers, and '2,5'"),
        ("a.csv", "prompt,a\nx,1\ny,2\nTotal: 2 rows", "line 4: 1 cells"),
        ("a.csv", "prompt\n[{'role': array(1)}]", "line 2: 'prompt' looks like messages"),
    ],
)
def test_a_doubtful_row_is_named(tmp_path, name, text, why):
    with pytest.raises(InputError, match=why):
        rows(tmp_path, name, text)


def test_a_cell_that_makes_its_column_text_is_named(tmp_path, caplog):
    assert rows(tmp_path, "a.csv", "prompt,a\nx,11\ny,Na") == [["x", "11"], ["y", "Na"]]
    assert "line 3: 'Na' is not a plain number" in caplog.text
    for cell in ("4.2E+01", "\uff10\uff0e\uff15"):
        assert rows(tmp_path, "a.csv", f"prompt,a\nx,{cell}") == [["x", cell]] and f"'{cell}' is not" in caplog.text


def test_a_class_gets_an_empty_prompt_as_it_is():
    assert load_rows("train_dataset", [{"prompt": "", "n": 1}], need_prompt=False) == [{"prompt": "", "n": 1}]


def test_a_column_that_two_files_spell_differently_has_one_name_and_one_type(tmp_path):
    (train := tmp_path / "a.csv").write_text("prompt,true_answer,x,X\nHalf?,1/2,a,b")
    (held := tmp_path / "b.csv").write_text("Prompt,True Answer,X\nOne?,1,c")
    found = load_data_sets({"train_dataset": str(train), "eval_dataset": str(held)}, need_prompt=True)
    assert found["eval_dataset"] == [{"prompt": "One?", "true_answer": "1", "X": "c"}]
    assert (
        load_data_sets({"a": str(held)}, need_prompt=True, beside=found["train_dataset"])["a"][0]["True Answer"] == "1"
    )


def test_a_column_has_one_type_in_a_run_or_the_cell_is_named(tmp_path):
    def saved(name, cells):
        lines = [json.dumps({"prompt": "x", "a": cell}) if "json" in name else f"x,{cell}" for cell in cells]
        (tmp_path / name).write_text("\n".join(lines if "json" in name else ["prompt,a", *lines]))
        return str(tmp_path / name)

    columns = [[1, 2], ["1", "1/2"], ["1", "2"], [0.5, 2], ["3", "2.50"], ["1/2"]]
    for first, second, *kinds in product(columns, columns, *[["csv", "jsonl"]] * 2):
        sources = {"train_dataset": saved(f"a.{kinds[0]}", first), "eval_dataset": saved(f"b.{kinds[1]}", second)}
        try:
            found = load_data_sets(sources, need_prompt=True)
        except InputError as error:
            assert "jsonl" in kinds and ": 'a' is the text" in str(error)
        else:
            assert len({isinstance(row["a"], str) for rows in found.values() for row in rows}) == 1, sources


@pytest.mark.parametrize(("word", "read"), [("किताब", "किताब"), ("น้ำดี", "น้ำดี"), ("İZMİR", "izmir")])
def test_words_may_be_in_any_script(tmp_path, word, read):
    (tmp_path / "words.txt").write_text(word, encoding="utf-8")
    assert read_words(tmp_path / "words.txt", 5) == {read}
