import json
from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drillyard import Task
from drillyard.core.episode import Outcome
from drillyard.core.errors import InputError
from drillyard.envs.wordle import players
from drillyard.envs.wordle.env import REFUSAL, Wordle
from drillyard.envs.wordle.rules import candidates, feedback, fits
from drillyard.envs.wordle.words import BUILT_IN_LENGTHS
from drillyard.interop.sources import leaked_tasks
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.preflight import check_inputs
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy

MISSES = ["slate", "adieu", "eerie", "babes", "puppy", "mound"]


def game(secret="crane", **options):
    """A game with the built-in lists. `crane` is a legal word, and here also the secret."""
    env = Wordle(**options)
    env.reset(Task(id="t"))
    env.secret = secret
    return env


def total(secret, moves):
    env = game(secret)
    for move in moves:
        env.guess(move)
    return sum(env.reward().values()), env


def secrets(env, split):
    return {env.lexicon.secret(split, task.seed) for task in env.tasks(split)}


def play(policy, tasks, make_env=Wordle, **limits):
    rollout = Rollout(make_env=make_env, policy=ScriptedPolicy(policy), **limits)
    return rollout.episodes([(task, index) for index, task in enumerate(tasks)])


@pytest.mark.parametrize(
    ("secret", "guess", "marks"),
    [("crane", "EERIE", "X X Y X G"), ("apple", "PUPPY", "Y X G X X"), ("abbey", "BABES", "Y Y G G X")],
)
def test_repeated_letters(secret, guess, marks):
    assert game(secret).guess(guess) == marks


@given(st.text("abc", min_size=5, max_size=5), st.text("abc", min_size=5, max_size=5))
def test_each_shared_letter_is_marked_once(secret, guess):
    marks = feedback(secret, guess)
    assert [mark == "G" for mark in marks] == [a == b for a, b in zip(secret, guess, strict=True)]
    marked = Counter(letter for letter, mark in zip(guess, marks, strict=True) if mark != "X")
    assert marked == Counter(secret) & Counter(guess)


@pytest.mark.parametrize("invalid", ["zzzzz", "cat", "", "stare"])
def test_invalid_moves_are_worse_than_legal_misses(invalid):
    idle, env = total("share", ["stare", *[invalid] * 5])
    assert env.done and not env.solved
    assert idle < total("share", ["stare", "puppy", "mound", "vivid", "fizzy", "jumbo"])[0]


def test_malformed_calls_end_the_game_too():
    class Babbler(Wordle):
        def oracle(self):
            while True:
                yield "fly", {}

    [episode] = play("oracle", [Task(id="t")], Babbler, max_turns=100)
    assert (episode.outcome, len(episode.turns), episode.score.reward) == (Outcome.FINISHED, 6, 0)


def test_the_sixth_guess_can_win_and_a_seventh_is_refused():
    _, won = total("share", [*MISSES[:5], "share"])
    assert won.solved and won.done
    before, lost = total("share", MISSES)
    assert lost.guess("share").startswith(REFUSAL)
    assert not lost.solved and sum(lost.reward().values()) == before


def test_the_worst_win_beats_the_best_loss_and_delay_never_pays():
    worst_win = total("share", ["?"] * 5 + ["share"])[0]
    assert worst_win > 0.7 > 0.3 > total("share", ["stare", "spare", "scare", "snare", "shore", "shire"])[0]
    assert total("share", ["share"])[0] == pytest.approx(1)
    assert total("share", ["stare", "share"])[0] == pytest.approx(1)
    assert total("share", ["stare", "puppy", "share"])[0] < 0.99


def test_respecting_feedback_and_narrowing_are_paid():
    heeds, ignores = (total("share", ["stare", second])[1].reward() for second in ("spare", "vivid"))
    assert heeds["consistent"] == 2 * ignores["consistent"] > 0
    assert heeds["narrowed"] > ignores["narrowed"] > total("share", ["vivid"])[1].reward()["narrowed"] > 0


@pytest.mark.parametrize("spelling", ["crane", "[crane]", "CRANE", " [Crane]\n", '"crane"'])
def test_spellings_of_a_guess(spelling):
    assert game().guess(spelling) == "G G G G G\nYou won."


def test_refusals_say_why():
    env = game()
    env.guess("slate")
    said = [env.guess(word) for word in ("[SLATE]", "qwert", " " * 10**6 + "x")]
    assert said == [f"{REFUSAL}: {why}." for why in ("a repeat", "unknown word", "not 5 letters")]


def test_ordinary_openers_are_legal():
    openers = {"crane", "slate", "adieu", "audio", "raise", "tares", "words", "cakes", "fibre", "fiber", "irate"}
    assert openers <= Wordle().lexicon.allowed


@pytest.mark.parametrize("length", BUILT_IN_LENGTHS)
def test_no_secret_is_in_what_a_player_is_shown(length):
    env = game("z" * length, length=length)
    word = env.lexicon.secrets[0]
    env.guess(word)
    shown = [env.guess(move) for move in (word, "q" * length, "")]
    [episode] = play("oracle", env.tasks("eval")[:1], lambda: Wordle(length=length))
    text = json.dumps([episode.opening, episode.tools, shown, [task.id for task in env.tasks("train")]]).lower()
    assert [secret for secret in env.lexicon.secrets if secret in text] == []


def test_the_secret_is_told_only_after_the_last_move():
    env = game("share")
    assert ["share" in env.guess(word) for word in ["shares", *MISSES[:5]]] == [False] * 5 + [True]


def test_held_out_secrets_are_not_trained_on():
    env = Wordle()
    train, held_out = secrets(env, "train"), secrets(env, "eval")
    assert not train & held_out and train | held_out == set(env.lexicon.secrets)
    assert len(held_out) > 150 and not any(leaked_tasks(env.tasks("train"), env.tasks("eval")))
    seeds = [-1, 0, 2**80, *(task.seed for task in env.tasks("eval"))]
    assert {env.lexicon.secret("train", seed) for seed in seeds} <= train


def test_a_word_keeps_its_split_in_another_list(tmp_path):
    built_in = Wordle()
    (tmp_path / "some.txt").write_text("\n".join(built_in.lexicon.secrets[::7]))
    some = Wordle(words=tmp_path / "some.txt")
    assert all(set(some.tasks(split)) < set(built_in.tasks(split)) for split in ("train", "eval"))


def test_short_lists(tmp_path):
    (tmp_path / "two.txt").write_text("crane\nslate")
    two = Wordle(words=tmp_path / "two.txt")
    assert sorted([*secrets(two, "train"), *secrets(two, "eval")]) == ["crane", "slate"]
    (tmp_path / "one.txt").write_text("crane")
    assert secrets(Wordle(words=tmp_path / "one.txt"), "eval") == {"crane"}
    with pytest.raises(InputError, match="also appears in training"):
        check_inputs(load_recipe("wordle", {"env_args.words": str(tmp_path / "one.txt")}))


def test_the_oracle_wins_from_feedback_alone():
    """The game is played here, so the oracle has no environment to look into."""
    lexicon = Wordle().lexicon

    def wins(secret):
        script = players.oracle(lexicon)
        word = next(script)[1]["word"]
        for _ in range(5):
            if word != secret:
                word = script.send(" ".join(feedback(secret, word)))[1]["word"]
        return word == secret

    assert sum(map(wins, lexicon.secrets)) >= 0.97 * len(lexicon.secrets)


def test_the_oracle_plays_a_game_beside_others_as_it_does_alone():
    tasks = Wordle().tasks("eval")[:16]
    together = play("oracle", tasks)
    assert [e.messages() for e in together] == [play("oracle", [task])[0].messages() for task in tasks]


def test_players_rank_and_make_only_legal_moves():
    played = [play(name, Wordle().tasks("eval")[:40]) for name in ("oracle", "novice", "random")]
    oracle, novice, random = (sum(episode.score.solved for episode in episodes) for episodes in played)
    assert oracle > novice > random
    assert all(episode.score.parts["legal"] == pytest.approx(0.1) for episodes in played for episode in episodes)


def test_cached_candidates_equal_a_plain_filter():
    lexicon, rng = Wordle().lexicon, Random(0)
    for secret in rng.sample(lexicon.secrets, 10):
        history = tuple((word, feedback(secret, word)) for word in rng.sample(lexicon.secrets, 2))
        assert list(candidates(lexicon, history)) == [word for word in lexicon.secrets if fits(word, history)]


def test_length_and_guesses():
    env = Wordle(length=6, guesses=2)
    assert env.reset(Task(id="t")) == "Find the 6-letter word in 2 guesses."
    assert len(env.guess("cranes").split()) == 6 and not env.done
    assert "not 6 letters" in env.guess("crane") and env.done


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guesses": 0}, "guesses must be"),
        ({"guesses": True}, "guesses must be"),
        ({"length": "five"}, "length must be"),
        ({"length": 12}, "have 4 to 8 letters"),
        ({"words": ["crane"]}, "words must be the path"),
        ({"words": "."}, "not a regular file"),
        ({"allowed": "absent.txt"}, "Cannot read allowed from absent.txt"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        Wordle(**options)


@pytest.mark.parametrize("name", ["wordle", "wordle-gpu"])
def test_recipes_pass_preflight(name):
    assert isinstance(check_inputs(load_recipe(name)).source.probe, Wordle)
