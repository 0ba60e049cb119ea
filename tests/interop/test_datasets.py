"""A table is read as it was saved."""

import gzip

import pytest

from drillyard.core.errors import InputError
from drillyard.envs.wordle.wordfile import read_words
from drillyard.interop.datasets import load_rows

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
    ],
)
def test_cells_are_kept(tmp_path, name, text, meant):
    assert rows(tmp_path, name, text) == meant


@pytest.mark.parametrize(
    ("name", "text", "why"),
    [
        ("a.tsv", 'prompt\ta\n"x\t1\ny\t2\nz"\t3', "line 2: a double quote here joins"),
        ("a.csv", "prompt,a\nx,1\ny,2\nTotal: 2 rows", "line 4: 1 cells"),
        ("a.csv", "prompt\n[{'role': array(1)}]", "line 2: 'prompt' looks like messages"),
    ],
)
def test_a_doubtful_row_is_named(tmp_path, name, text, why):
    with pytest.raises(InputError, match=why):
        rows(tmp_path, name, text)


@pytest.mark.parametrize(("word", "read"), [("किताब", "किताब"), ("น้ำดี", "น้ำดี"), ("İZMİR", "izmir")])
def test_words_may_be_in_any_script(tmp_path, word, read):
    (tmp_path / "words.txt").write_text(word, encoding="utf-8")
    assert read_words(tmp_path / "words.txt", 5) == {read}
