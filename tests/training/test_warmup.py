import json
from dataclasses import replace

import pytest

from drillyard.core.errors import InputError
from drillyard.engine.chat.format import ChatFormat
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy
from drillyard.training.demonstrations import read_demonstrations
from drillyard.training.draws import draw
from drillyard.training.samples import sample_of
from drillyard.training.settings import WarmupSettings
from drillyard.training.warmup import file_batches, teacher_batches
from tests.engine.chat.kit import load
from tests.scripted import TASK, play, scripted_rollout
from tests.toys import Guess

ONE = WarmupSettings(steps=1, episodes_per_step=1)
TEACHER = Rollout(make_env=Guess, policy=ScriptedPolicy("oracle"))
CHAT = [{"role": "user", "content": "café?"}, {"role": "assistant", "content": "oui"}]


def turns_of(sample):
    turns = []
    for target in sample.targets:
        if target - 1 not in sample.targets:
            turns.append([])
        turns[-1].append(sample.tokens[target])
    return turns


@pytest.mark.parametrize("template", ["smollm2", None, "qwen2_5", "qwen3", "llama3_2", "gemma"])
def test_warm_up_and_rollouts_see_the_same_ids(template):
    chat, tokenizer = load(template)
    (shown,) = teacher_batches(TEACHER, [TASK], chat, ONE, 9999, 0)(1).samples
    episode = play(scripted_rollout(Guess, tokenizer, turns_of(shown), chat=chat))
    assert episode.score.solved and sample_of(episode) == shown


def test_only_the_models_tokens_are_targets():
    chat, tokenizer = load("smollm2")
    (shown,) = teacher_batches(TEACHER, [TASK], chat, ONE, 9999, 0)(1).samples
    assert [tokenizer.decode(turn) for turn in turns_of(shown)] == [
        '<tool_call>\n{"name": "echo", "arguments": {"text": "hm"}}\n</tool_call><|im_end|>',
        '<tool_call>\n{"name": "answer", "arguments": {"digit": 3}}\n</tool_call><|im_end|>',
    ]


def test_a_file_of_messages_teaches_what_the_same_episode_would(tmp_path):
    chat, episode = ChatFormat(load("qwen2_5")[1]), play(TEACHER)
    path = tmp_path / "demos.jsonl"
    path.write_text("\r\n" + json.dumps({"messages": episode.messages()[1:]}) + "\r\n\r\n", encoding="utf-8-sig")
    written = file_batches(read_demonstrations(path, episode.tools, Guess.system), chat, ONE, 9999, 0)
    assert written(1).samples == teacher_batches(TEACHER, [TASK], chat, ONE, 9999, 0)(1).samples


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("{broken", "not valid JSON"),
        ('{"text": "hi"}', "expected `messages`"),
        (json.dumps(CHAT[:1]), "no assistant message"),
        (json.dumps({"messages": CHAT, "tools": 3}), "`tools`"),
        (json.dumps([CHAT[0], {"role": "assistant", "tool_calls": [3]}]), "a tool call must be valid JSON"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, complaint):
    path = tmp_path / "demos.jsonl"
    path.write_text(f"{json.dumps(CHAT)}\n{line}\n")
    with pytest.raises(InputError, match=f"demos.jsonl, line 2: .*{complaint}"):
        file_batches(read_demonstrations(path, [], ""), load("smollm2")[0], ONE, 9999, 0)


def test_demonstrations_with_no_trainable_token_are_refused():
    with pytest.raises(InputError, match="max_episode_tokens"):
        teacher_batches(TEACHER, [TASK], load("smollm2")[0], ONE, 20, 0)(1)


def test_a_teacher_that_never_succeeds_stops_the_stage_early():
    chat, tokenizer = load("smollm2")
    failing = scripted_rollout(Guess, tokenizer, lambda _: "No idea.<|im_end|>", chat=chat)
    failing = replace(failing, make_env=type("Deaf", (Guess,), {"reply": lambda self, text: None, "solved": False}))
    failing.policy.sampler.release = lambda: None
    batches = teacher_batches(failing, [TASK], chat, WarmupSettings(steps=100, episodes_per_step=1), 9999, 0)
    assert not any(batches(step).samples for step in range(1, 8))
    with pytest.raises(InputError, match="succeeded in none of its first 8 episodes"):
        batches(8)


def test_draws_use_every_item_before_any_repeats():
    drawn = [item for step in range(7) for item in draw(range(7), 3 * step, 3, seed=1)]
    epochs = [drawn[start : start + 7] for start in (0, 7, 14)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs) and epochs[0] != epochs[1]


@pytest.mark.parametrize("seed", range(3))
def test_a_few_distinct_replies_come_in_their_true_shares_at_every_step(tmp_path, seed):
    labels = "AAABBC" * 8
    rows = [[{"role": "user", "content": str(n)}, {"role": "assistant", "content": a}] for n, a in enumerate(labels)]
    (path := tmp_path / "demos.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (chat, tokenizer), settings = load("smollm2"), WarmupSettings(steps=8, episodes_per_step=6)
    batches = file_batches(read_demonstrations(path, [], ""), chat, settings, 9999, seed)
    steps = [batches(step).samples for step in range(1, 9)]
    assert len({sample.tokens for samples in steps for sample in samples}) == len(labels)
    for samples in steps:
        assert sorted(tokenizer.decode(sample.tokens[sample.targets[0]]) for sample in samples) == list("AAABBC")
