import json
from typing import Literal

import pytest
import torch
from pydantic import BaseModel
from transformers.utils import get_json_schema

import drillyard
from drillyard import tool
from drillyard.core.errors import RunError
from drillyard.interop.sources import Source
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy
from tests.interop.openenv.kit import serve
from tests.interop.trl.kit import call
from tests.tiny import flat, save_tiny
from tests.toys import BrokenGrader, Guess, Letters

DONE = [{"role": "assistant", "content": "abc"}]


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    """TRL's own trainer on a tiny model. With `turns`, every episode writes those and the model is not sampled."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl import GRPOConfig, GRPOTrainer

    def build(keywords, turns=None, tokens=8):
        class Scripted(GRPOTrainer):
            def _generate_single_turn(self, prompt_ids, *args, **kwargs):
                ids = self.processing_class.encode(f"{turns.pop(0)}<|im_end|>", add_special_tokens=False)
                return [list(ids) for _ in prompt_ids], None, None

        config = GRPOConfig(
            output_dir=str(tmp_path / "out"),
            max_steps=1,
            num_generations=4,
            per_device_train_batch_size=4,
            max_completion_length=tokens,
            learning_rate=0.01,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
            bf16=False,
        )
        model = save_tiny(tmp_path / "model", "qwen3", template="qwen3")
        return (Scripted if turns else GRPOTrainer)(model=model, args=config, **keywords)

    return build


def started(env):
    keywords = drillyard.to_trl(env)
    episode = keywords["environment_factory"]()
    episode.reset(**keywords["train_dataset"][0])
    return episode, lambda: keywords["reward_funcs"][0](environments=[episode], completions=[DONE])[0]


def test_the_real_trl_takes_a_step(trainer):
    trl = trainer(drillyard.to_trl(Letters, env_args={"prompt": "Write"}))
    before = flat(trl.model.parameters())
    trl.train()
    logged = trl.state.log_history[0]
    assert 0 < logged["reward"] < 1 and logged["environment/errors"] == 0
    assert not torch.equal(before, flat(trl.model.parameters()))


def test_trls_tool_loop_gives_ops_the_same_episode_as_ours(trainer):
    source = Source("ops", {})
    ours = Rollout(make_env=source.make_env, policy=ScriptedPolicy("oracle")).episodes([(source.tasks("train")[0], 0)])[
        0
    ]
    turns = [call(c.name, json.dumps(c.arguments)) for turn in ours.turns for c in turn.reply.calls]
    keywords, seen = drillyard.to_trl("ops"), []

    def spy(prompts, completions, **_):
        seen.extend([*prompts[0][:2], *(message for message in completions[0] if message["role"] == "tool")])
        return [None] * len(prompts)

    keywords |= {
        "train_dataset": keywords["train_dataset"].select([0]),
        "reward_funcs": [*keywords["reward_funcs"], spy],
    }
    trl = trainer(keywords, [*turns, "Done."], tokens=4000)
    trl.train()
    logged = trl.state.log_history[0]
    assert seen == [message for message in ours.messages() if message["role"] != "assistant"]
    assert (logged["reward"], logged["environment/solved"]) == (pytest.approx(ours.score.reward), 1)


def test_nothing_runs_after_the_end_or_past_the_turn_limit():
    episode, reward = started(Guess)
    secret = episode._session.env.secret
    assert episode.answer(digit="many").startswith("Error: digit")
    assert episode.answer(digit=secret) == "Noted" and "over" in episode.answer(digit=secret + 1)
    assert reward() == 1.1
    episode, reward = started(Guess)
    assert [episode.echo(text="hm") for _ in range(3)] == ["hm"] * 3 and "over" in episode.answer(digit=secret)
    assert reward() == 0


def test_a_failed_environment_has_no_reward():
    with pytest.warns(UserWarning, match="the grader is down"):
        assert started(BrokenGrader)[1]() is None


def test_a_server_too_small_for_the_batch_stops_the_training(monkeypatch):
    monkeypatch.setattr("drillyard.interop.to_trl._QUEUE_SECONDS", 0.2)
    with serve(Letters, sessions=1) as host:
        keywords = drillyard.to_trl(host.url)
        first, second = (keywords["environment_factory"]() for _ in range(2))
        first.reset(**keywords["train_dataset"][0])
        with pytest.raises(RunError, match=r"raise its capacity\. TRL needs a session for every episode"):
            second.reset(**keywords["train_dataset"][0])
        assert keywords["reward_funcs"][0](environments=[first], completions=[DONE]) == [1]


def test_a_dialogue_goes_through_a_reply_tool():
    class Twice(Letters):
        def reply(self, text):
            self.text += text
            return "More?"

    episode, reward = started(Twice)
    assert episode.reply(text="1") == "More?" and reward() == 0.75


class Point(BaseModel):
    x: int


def test_schemas_survive_the_trip_through_a_signature():
    class Shapes(Guess):
        @tool
        def draw(self, kind: Literal["dot", "line"], at: Point, sizes: list[float], label: str | None = None) -> str:
            """Draw. Returns: nothing.

            Args:
                sizes: In
                    metres.
            """

    schema = get_json_schema(started(Shapes)[0].draw)["function"]
    fields = schema["parameters"]["properties"]
    assert "nothing" in schema["description"] and schema["parameters"]["required"] == ["kind", "at", "sizes"]
    assert fields["kind"]["enum"] == ["dot", "line"] and fields["label"]["nullable"]
    assert fields["sizes"] == {"type": "array", "items": {"type": "number"}, "description": "In metres."}
    assert fields["at"]["type"] == "object" and '"x"' in fields["at"]["description"]
