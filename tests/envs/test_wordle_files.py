import unicodedata

import pytest

from drillyard.core.errors import InputError
from drillyard.envs.wordle.env import Wordle
from drillyard.envs.wordle.wordfile import MAX_BYTES

CLEAN = "crane\nslate\nabbey\n"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="list.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.txt", "\ufeff" + CLEAN),
        ("utf16.txt", CLEAN.encode("utf-16")),
        ("crlf.txt", CLEAN.replace("\n", "\r\n")),
        ("semicolons.txt", "crane;slate;abbey"),
        ("trailing.csv", "crane;;\nslate;;\n;;\nabbey;;\n"),
        ("case.txt", "CRANE\nSlate\nabbeY"),
        ("blank.txt", "\n crane \n\n\u00a0\nslate\nabbey\n\n"),
        ("repeats.txt", "# Mine\nabbey\nCrane\ncrane\nslate"),
        ("list.json", '[\n "crane",\n "slate", "abbey"\n]'),
        ("heading.txt", "word\n" + CLEAN),
        ("heading.csv", "Words\n" + CLEAN),
        ("table.csv", 'sep=;\nrank;Word;note\n1;crane;birds\n2;"slate";\n3;abbey;monks'),
        ("quoted.csv", 'note,word\n"birds, waders, giant",crane\n"grey\nstone",slate\n,abbey'),
    ],
)
def test_variants_read_as_the_clean_file(saved, name, content):
    clean, variant = Wordle(words=saved(CLEAN)), Wordle(words=saved(content, name))
    assert variant.lexicon.secrets == ("abbey", "crane", "slate")
    assert variant.tasks("eval") == clean.tasks("eval")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("crane\n\nsl4te\n", "line 3: 'sl4te' is not a word"),
        ("crane\r\nice cream\r\n", "line 2: 'ice cream' is not a word"),
        ("cat\ncrane\nslate\n", "line 1: 'cat' has 3 letters, not 5"),
        ("a\n", "line 1: 'a' has 1 letters, not 2 to 15"),
        ("rank,word\n1,crane\n2\n", "line 3: '' is not a word"),
        (b"crane\ncr\xe8me\n", "line 2: this is not UTF-8"),
        ("\n\n", "has no words"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(saved, content, message):
    with pytest.raises(InputError, match=rf"list\.txt,? {message}"):
        Wordle(words=saved(content))


def test_words_is_a_word_in_a_plain_list(saved):
    assert Wordle(words=saved("words\ncrane")).lexicon.secrets == ("crane", "words")


def test_length_picks_from_a_mixed_list(saved):
    assert Wordle(words=saved("cat\ncrane\ndog"), length=3).lexicon.secrets == ("cat", "dog")
    with pytest.raises(InputError, match="has no 4-letter words"):
        Wordle(words=saved("cat\ncrane\ndog"), length=4)


def test_allowed_replaces_the_dictionary(saved):
    words = saved(unicodedata.normalize("NFD", "CRÈME\nrêver"))
    assert {"crème", "crane"} < Wordle(words=words).lexicon.allowed
    assert Wordle(words=words, allowed=saved("élève", "more.txt")).lexicon.allowed == {"crème", "rêver", "élève"}


def test_a_file_is_read_again_only_when_it_changes(saved):
    path = saved(CLEAN)
    assert Wordle(words=path).lexicon is Wordle(words=path).lexicon
    assert Wordle(words=saved("apple")).lexicon.secrets == ("apple",)


def test_a_huge_file_is_refused(saved):
    with pytest.raises(InputError, match="larger than 10 MB"):
        Wordle(words=saved(b"\n" * (MAX_BYTES + 1)))
