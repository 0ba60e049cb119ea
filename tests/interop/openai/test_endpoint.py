import asyncio
import json
import threading
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

import drillyard
from drillyard.core.errors import InputError, RunError
from drillyard.interop.openai import client as completions
from drillyard.interop.sources import Source
from drillyard.pipeline.policies import rollout_for
from drillyard.report.terminal import Terminal
from drillyard.runs.folder import RunFolder
from tests.cli import kit
from tests.interop.openai.standin import DROP, StandIn, call, refuses, says
from tests.scripted import play
from tests.toys import Guess, Letters

KEY = "sk-test-0123456789abcdefghij"
RIGHT = says(call("answer", {"digit": 3}, "last"))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    standin = StandIn()
    standin.key = KEY
    monkeypatch.setenv("OPENAI_BASE_URL", standin.url)
    yield standin
    standin.stop()


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The waits that were asked for. None is really waited."""
    asked, sleep = [], asyncio.sleep

    async def noted(seconds):
        if seconds:
            asked.append(seconds)
        await sleep(0)

    monkeypatch.setattr("anyio.sleep", noted)
    return asked


def episode(server, *script, env=Guess):
    server.script = list(script)
    return play(rollout_for(server.url, Source(env, {}), Terminal()))


def solver(request):
    if request["messages"][-1]["role"] == "user":
        return says(call("echo", {"text": "hm"}, "a"))
    return says(call("answer", {"digit": int(request["messages"][1]["content"][-2])}, "b"))


def test_an_endpoint_plays_with_native_tools_and_the_same_seeds_each_time(server):
    server.script = solver
    seeds = []
    for _ in range(2):
        server.requests.clear()
        (found,) = drillyard.evaluate(Guess, server.url, episodes=10, temperature=0.5)["results"]
        assert (found["solved"]["mean"], found["errors"], found["well_formed"]) == (1, 0, 1)
        seeds.append({request["seed"] for request in server.requests})
    first = server.requests[0]
    assert (first["model"], first["temperature"], first["messages"][0]["content"]) == ("only", 0.5, Guess.system)
    assert [tool["function"]["name"] for tool in first["tools"]] == ["echo", "answer"]
    assert seeds[0] == seeds[1] and len(seeds[0]) == 20


def test_an_environment_with_no_tools_sends_none(server):
    assert episode(server, says(text="abc"), env=Letters).score.solved and "tools" not in server.requests[0]


def test_each_result_names_its_call_even_when_ids_are_missing_or_repeated(server):
    calls = [call("echo", {"text": "A"}, "x"), call("echo", '{"text": ', "x"), call("echo", {"text": "C"})]
    played = episode(server, says(*calls), says(call("echo", {"text": "D"}, "x")), RIGHT)
    history = server.requests[-1]["messages"]
    sent = {c["id"]: c["function"]["arguments"] for message in history for c in message.get("tool_calls", ())}
    assert [(sent.pop(m["tool_call_id"]), m["content"]) for m in history if m["role"] == "tool"] == [
        ('{"text": "A"}', "A"),
        ("{}", "Error: arguments are not valid JSON"),
        ('{"text": "C"}', "C"),
        ('{"text": "D"}', "D"),
    ]
    assert [turn.well_formed for turn in played.turns] == [False, True, True] and played.score.solved


def test_a_call_that_the_server_passed_on_as_text_is_malformed(server):
    played = episode(server, says(text='<tool_call>{"name": "echo"'), RIGHT)
    assert [turn.well_formed for turn in played.turns] == [False, True] and played.turns[0].reply.calls[0].error
    assert [message["role"] for message in server.requests[1]["messages"][2:]] == ["assistant", "user"]


@pytest.mark.parametrize("written", ['{"digit": 3', ""])
def test_a_turn_that_hit_the_limit_is_cut_and_its_last_call_does_not_run(server, written):
    played = episode(server, says(call("echo", {"text": "A"}), call("answer", written), finish="length"))
    assert (played.outcome, played.score.reward, played.turns[0].cut) == ("out_of_tokens", 0, True)
    assert [result["content"] for result in played.turns[0].results] == ["A", "Error: the call was cut off"]


@pytest.mark.parametrize(
    "full",
    [
        refuses(400, "This model's maximum context length is 8 tokens"),
        (400, {"detail": "The prompt has 321 tokens, but the model takes at most 160 (`--max-model-len`)."}),
    ],
)
def test_a_full_context_ends_the_episode_as_it_would_for_a_local_model(server, full):
    assert episode(server, says(call("echo", {"text": "A"})), full).outcome == "out_of_tokens"
    refused = episode(server, full)
    assert (refused.outcome, refused.score) == ("prompt_too_long", None)


def test_passing_failures_are_retried_with_back_off_and_retry_after(server, pauses):
    later = format_datetime(datetime.now(UTC) + timedelta(seconds=100))
    failures = [DROP, refuses(503), refuses(429, Retry_After="30"), refuses(429, Retry_After=later)]
    assert episode(server, *failures, RIGHT).score.solved
    assert pauses[0] < pauses[1] < 2 and pauses[2] == 30 and 50 < pauses[3] <= 100
    assert all(request == server.requests[0] for request in server.requests)


@pytest.mark.parametrize(
    "answer",
    [
        DROP,
        refuses(500, f"upstream saw {KEY}"),
        refuses(400, f"{'x' * 190}{KEY}"),
        refuses(429, Retry_After="3600"),
        (200, f"<html>{KEY}</html>"),
        (200, {"error": KEY}),
        (200, {"choices": []}),
        says(text="", finish="content_filter"),
    ],
)
def test_an_endpoints_failure_is_excluded_and_never_shows_the_key(server, answer):
    played = episode(server, says(call("echo", {"text": "A"})), answer)
    assert (played.score, len(played.turns)) == (None, 1)
    assert "the endpoint" in played.error and KEY[:8] not in played.error


def test_a_server_that_is_down_is_not_retried_for_every_episode(server):
    server.script = [refuses(503, "overloaded")]
    with pytest.raises(RunError, match=r"All 30 episodes failed.*overloaded"):
        drillyard.evaluate(Guess, server.url, episodes=30)
    assert len(server.requests) <= 30 + completions.REQUESTS_AT_ONCE * completions.RETRIES


def test_a_server_that_never_answers_is_given_up(server, monkeypatch):
    monkeypatch.setattr(completions, "ANSWER_SECONDS", 0.05)
    released = threading.Event()
    server.script = lambda _: released.wait() and DROP
    played = play(rollout_for(server.url, Source(Guess, {}), Terminal()))
    released.set()
    assert played.score is None and "time limit" in played.error


def test_the_model_comes_from_the_fragment_or_must_be_the_only_one(server):
    server.script, server.models = [RIGHT], ["big", "small"]
    with pytest.raises(InputError, match=r"lists 2 models \(big, small\).*#MODEL"):
        drillyard.evaluate(Guess, server.url)
    server.models = None
    drillyard.evaluate(Guess, f"{server.url}/chat/completions/#org/small:8b", episodes=1)
    assert [request["model"] for request in server.requests] == ["org/small:8b"]


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("sk-wrong", lambda url: url, "refused the key in OPENAI_API_KEY"),
        ("", lambda url: f"{url}#only", "needs a key"),
        (f"{KEY}\nX: y", lambda url: url, "on one line"),
        (KEY, lambda url: url.removesuffix("/v1"), "usually ends in /v1"),
        (KEY, lambda url: url.replace("/v1", "/v2#only"), "no chat completions for model 'only'"),
        (KEY, lambda url: url.replace("//", "//me:sk-mine@"), "may hold no password"),
        (KEY, lambda url: f"{url}?api_key=sk-mine", "may hold no password"),
        (KEY, lambda url: url.replace("/v1", "x/v1"), "must look like"),
    ],
)
def test_a_bad_key_or_url_is_refused_with_no_retry(server, monkeypatch, pauses, key, change, message):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    with pytest.raises(InputError, match=message) as refusal:
        drillyard.evaluate(Guess, change(server.url))
    assert "sk-" not in str(refusal.value) and not pauses


def test_a_server_gets_no_secret_until_one_is_paired_with_it_and_its_401_says_how(server, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    for variable in ("DRILLYARD_TOKEN", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(variable, "sk-other")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: sk-other")
    with pytest.raises(InputError, match="HTTP 401") as refusal:
        episode(server, RIGHT)
    assert server.headers and not any("sk-" in sent or "Bearer" in sent for sent in server.headers)
    monkeypatch.setenv(*str(refusal.value).split()[-1].split("=", 1))
    assert episode(server, RIGHT).score.solved
    server.key = "sk-other"
    monkeypatch.setenv("DRILLYARD_KEYS", f"{server.url}=DRILLYARD_TOKEN")
    assert episode(server, RIGHT).score.solved and "X-Gateway" not in server.headers[-1].title()


def test_a_redirect_does_not_take_the_key_elsewhere(server):
    other = StandIn()
    with pytest.raises(InputError, match="HTTP 307"):
        episode(server, refuses(307, Location=f"{other.url}/chat/completions"))
    other.stop()
    assert not other.headers


def test_a_server_that_is_not_there_exits_2_with_one_message(server):
    server.stop()
    done = kit.drillyard("eval", "ops", "--policy", server.url)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1) and "Cannot reach" in done.stderr


def test_check_takes_an_endpoint(server):
    server.script = [says(text="I would rather chat")]
    done = kit.drillyard("check", "tests.toys:Guess", "--policy", server.url, "--json")
    found = {finding["check"]: finding["figures"] for finding in json.loads(done.stdout)["findings"]}
    assert (found["well_formed"]["share"], found["length"]["out_of_turns"], found["flat_groups"]["share"]) == (0, 1, 1)


def test_an_endpoint_teaches_and_the_run_folder_holds_no_key(server, tiny, tmp_path, capfd):
    def fussy(request):
        if "max_tokens" in request:
            return refuses(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if "seed" in request:
            return refuses(422, "Unknown field: seed")
        turn, digit = len(request["messages"]), request["messages"][1]["content"][-2]
        if turn == 2 and digit in "012":
            return refuses(400, f"no credit for {KEY}")
        return says(call("echo", '{"text": ')) if turn == 2 and digit in "345" else solver(request)

    server.script = fussy
    warmup = {"steps": 2, "teacher": server.url}
    done = drillyard.train(
        model=tiny(), env=Guess, warmup=warmup, grpo={"steps": 0}, eval={"episodes": 0}, out=tmp_path
    )
    rows = RunFolder(done.folder).metrics()
    assert all(row["demonstrations"] and row["teacher_reward"] == pytest.approx(1.1) for row in rows)
    assert sum(row["demonstrations"] + row["errors"] for row in rows) < 16  # A malformed call is not imitated.
    assert any(row["errors"] for row in rows) and server.requests[-1]["max_completion_tokens"] == 256
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in content for content in [*stored, str(capfd.readouterr()).encode()])


@pytest.mark.parametrize(
    "answer", [says(text="I would rather chat"), says(call("echo", {"text": "A"}), finish="length")]
)
def test_a_teacher_with_no_sound_turn_is_refused(server, tiny, tmp_path, answer):
    server.script = [answer]
    with pytest.raises(InputError, match="malformed or cut off"):
        drillyard.train(
            model=tiny(), env=Guess, warmup={"steps": 1, "teacher": server.url}, eval={"episodes": 0}, out=tmp_path
        )


def test_reasoning_is_sent_back_as_it_came(server):
    status, body = says(call("echo", {"text": "hm"}, "a"))
    body["choices"][0]["message"] |= (thought := {"reasoning": "So.", "reasoning_details": [{"data": "sealed"}]})
    assert episode(server, (status, body), RIGHT).score and thought.items() <= server.requests[1]["messages"][2].items()


def test_a_server_that_refuses_a_temperature_is_sent_none_or_named_once(server):
    server.script = lambda body: refuses(400, "temperature is not supported") if "temperature" in body else RIGHT
    assert drillyard.evaluate(Guess, server.url, episodes=2, temperature=1)["results"][0]["errors"] == 0
    with pytest.raises(InputError, match="refuses this temperature"):
        drillyard.evaluate(Guess, server.url, episodes=2, temperature=0)
