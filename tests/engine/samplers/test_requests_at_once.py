"""Requests that share a batch do not hold up or harm one another."""

import asyncio

import pytest

from drillyard.core.background import wait_for
from drillyard.engine.samplers.base import Request, Sampling
from drillyard.engine.samplers.local import LocalSampler
from drillyard.engine.samplers.row import Row
from tests.tiny import load

SAMPLINGS = [Sampling(temperature=0), Sampling(temperature=2), Sampling(top_k=3), Sampling(top_p=1e-50)]


@pytest.fixture(scope="module", params=["drafts", "bursts", "plain"])
def sampler(request, tiny):
    plain = request.param == "plain"
    return LocalSampler(load(tiny(), path="plain" if plain else "auto"), None if plain else request.param)


@pytest.fixture
def written(monkeypatch):
    """The seed of the request that each token went to, in order."""
    seeds, append = [], Row.append
    monkeypatch.setattr(Row, "append", lambda row, *drawn: (seeds.append(row.request.seed), append(row, *drawn)))
    return seeds


def request(seed, length=20, **options):
    options = {"sampling": SAMPLINGS[seed]} | options
    return Request(tokens=[30, 31, 32], max_tokens=length, stop_ids=frozenset(), seed=seed, **options)


def at_once(sampler, *requests):
    async def together():
        return await asyncio.gather(*map(sampler.sample, requests), return_exceptions=True)

    return wait_for(together())


def test_different_settings_share_a_batch_and_get_what_they_would_alone(sampler, written):
    together = at_once(sampler, *map(request, range(4)))
    assert set(written[:40]) == {0, 1, 2, 3}
    assert [each.tokens for each in together] == [at_once(sampler, request(seed))[0].tokens for seed in range(4)]
    assert together[3].tokens == together[0].tokens  # The smallest top_p is greedy.


def test_a_request_that_fails_fails_alone(sampler):
    good, bad = at_once(sampler, request(1), request(2, sampling=Sampling(temperature=1e-50)))
    assert "not finite" in str(bad) and good.tokens == at_once(sampler, request(1))[0].tokens


def test_a_cancelled_request_gets_no_more_tokens(sampler, written):
    async def hang_up():
        long = asyncio.create_task(sampler.sample(request(1, 400)))
        while not written:
            await asyncio.sleep(0.001)
        long.cancel()
        return await sampler.sample(request(0))

    assert len(wait_for(hang_up()).tokens) == 20 and written.count(1) < 400
