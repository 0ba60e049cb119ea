import pytest

from drillyard.engine.samplers.base import Sampling
from drillyard.engine.samplers.drafts import Drafter
from drillyard.engine.samplers.local import LocalSampler
from tests.engine.samplers.test_local import converse, gap, samples_of, watch_passes
from tests.tiny import load


def drafted_and_not(model, monkeypatch, sampling, **options):
    """For each way: the episodes of a second batch, and the tokens in each of its passes."""
    passes = watch_passes(monkeypatch)
    for decoding in ("drafts", "single"):
        sampler = LocalSampler(model, decoding)
        converse(sampler, range(100, 108), sampling, **options)
        sampler.release()
        passes.clear()
        yield converse(sampler, range(4), sampling, **options), list(passes)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("sampling", [Sampling(temperature=0.0), Sampling(temperature=0.05), Sampling(top_k=2)])
def test_drafts_change_no_episode(tiny, monkeypatch, family, sampling):
    model = load(tiny(family))
    (drafted, _), (plain, _) = drafted_and_not(model, monkeypatch, sampling, length=20)
    assert samples_of(drafted) == samples_of(plain)
    assert gap(model, drafted, sampling.temperature) < 1e-3


def test_predictable_text_takes_far_fewer_passes(tiny, monkeypatch):
    greedy = Sampling(temperature=0.0)
    (_, drafted), (_, plain) = drafted_and_not(load(tiny()), monkeypatch, greedy, length=30, stops=frozenset())
    assert len(drafted) < len(plain) / 2


def test_drafting_turns_itself_off_for_text_that_cannot_be_guessed(tiny, monkeypatch):
    noise = Sampling(temperature=5.0)
    (_, drafted), (_, plain) = drafted_and_not(load(tiny()), monkeypatch, noise, length=30, stops=frozenset())
    assert sum(drafted) <= 1.05 * sum(plain)


def test_a_kind_of_guess_is_trusted_only_as_far_as_its_record():
    drafter = Drafter()
    drafter.learn([1, 2, 3, 4, 5], 1)
    assert [guess.token for guess in drafter.guess([9, 1], 0.9)] == [2]
    for _ in range(60):
        for guess in drafter.guess([9, 1], 0.0)[:4]:
            drafter.score(guess, guess.token)
    assert [guess.token for guess in drafter.guess([9, 1], 0.9)[:-1]] == [2, 3, 4, 5]
    for _ in range(20):
        drafter.score(drafter.guess([9, 1], 0.9)[0], 7)
    assert len(drafter.guess([9, 1], 0.9)) == 1
