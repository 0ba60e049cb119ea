import json
from random import Random

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

import drillyard
from drillyard.core.episode import Reply
from drillyard.core.errors import InputError, RunError
from drillyard.engine.chat.format import ChatFormat
from drillyard.engine.model.load import load_tokenizer
from drillyard.runs.folder import RunFolder
from drillyard.training.checkpoint import read_weights
from drillyard.training.dpo import Dpo
from drillyard.training.pair_batches import data_batches, tokenize_pair
from drillyard.training.pairs import read_pairs
from drillyard.training.settings import DpoSettings
from tests.engine.chat.kit import TOOLS, call, result, user
from tests.tiny import flat, load, relative

ROWS = [{"prompt": f"Say {n}:", "chosen": " yes" * (1 + n % 3), "rejected": f" NO {n}"} for n in range(4)]
GRPO = {"steps": 0, "group_size": 6, "max_turn_tokens": 4}


def said(text):
    return {"role": "assistant", "content": text}


def tokenized(folder, rows):
    tokenizer = load_tokenizer(folder)
    return [tokenize_pair(pair, tokenizer, ChatFormat(tokenizer), 999) for pair in read_pairs("data", rows, ())]


@pytest.mark.parametrize(
    ("loss", "smoothing", "sft", "budget"),
    [("sigmoid", 0, 0, 1), ("ipo", 0, 0, 99), ("hinge", 0, 0.5, 99), ("robust", 0.2, 0, 40)],
)
def test_loss_and_gradient_equal_trls(tiny, tmp_path, monkeypatch, loss, smoothing, sft, budget):
    losses = {"loss_type": loss, "label_smoothing": smoothing, "sft_weight": sft}
    settings = DpoSettings(steps=1, pairs_per_step=4, learning_rate=2e-6, max_grad_norm=1e9, **losses)
    model = load(tiny(), rank=0, token_budget=budget)
    stage = Dpo(model, data_batches(tokenized(tiny(), ROWS), settings, 0), settings)
    model.restore({name: weight + 0.02 * torch.randn_like(weight) for name, weight in model.snapshot().items()})
    theirs, reference = (AutoModelForCausalLM.from_pretrained(tiny()) for _ in range(2))
    theirs.load_state_dict(model.snapshot())
    kinds = {"loss_type": [loss, "sft"], "loss_weights": [1, sft], "label_smoothing": smoothing}
    config = DPOConfig(tmp_path, use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False, **kinds)
    trainer = DPOTrainer(theirs, reference, config, train_dataset=Dataset.from_list(ROWS))
    (wanted := trainer.compute_loss(theirs, trainer.data_collator(list(trainer.train_dataset)))).backward()
    gradients = []
    monkeypatch.setattr(
        stage._optimizer._adamw, "step", lambda: gradients.append(flat(w.grad for w in model.module.parameters()))
    )
    assert stage.learn(1, stage.gather(1))["loss"] == pytest.approx(wanted.item(), rel=1e-4)
    assert relative(gradients[0], flat(weight.grad for weight in theirs.parameters())) < 1e-4


def test_trls_layouts_give_the_same_pair(tiny):
    ask, good, bad = [user("Hi"), said("Yes?"), user("Tea?")], [said("Please")], [said("No")]
    whole = {"chosen": ask + good, "rejected": ask + bad}
    rows = [{"prompt": ask, "chosen": good, "rejected": bad, "score": 3}, whole, whole | {"prompt": "Tea?"}]
    first, *others = tokenized(tiny(), rows)
    assert first and others == [first] * 2 and len(first[0].targets) == len("Please") + 1
    assert tokenized(tiny(), ROWS[:1]) == tokenized(tiny(), [{"chosen": "Say 0: yes", "rejected": "Say 0: NO 0"}])


def test_a_tools_result_is_not_scored_and_empty_or_equal_pairs_are_skipped(tiny):
    calling = Reply(calls=(call("finish"),)).message()
    row = {
        "prompt": [user("Go")],
        "chosen": [calling, result("SECRET"), said("Done")],
        "rejected": [said("No")],
        "tools": TOOLS,
    }
    (chosen, _), *skipped = tokenized(tiny(), [row, row | {"rejected": row["chosen"]}, row | {"rejected": [said("")]}])
    scored = load_tokenizer(tiny()).decode([chosen.tokens[target] for target in chosen.targets])
    assert (
        "finish" in scored
        and scored.endswith("<|im_end|>Done<|im_end|>")
        and "SECRET" not in scored
        and skipped == [(), ()]
    )
    with pytest.raises(InputError, match=r"row 1: there is no column 'rejected'\. Did you mean 'reject'"):
        read_pairs("data", [{"chosen": "a", "reject": "b"}], ())
    with pytest.raises(InputError, match="share no prompt"):
        read_pairs("data", [{"chosen": "Yes", "rejected": "No"}], ())


def test_accuracy_on_held_out_pairs_rises_with_no_environment_and_the_run_resumes(tiny, tmp_path):
    words = ["".join(Random(n).choices("abcdef", k=4)) for n in range(200)]
    rows = [{"prompt": f"{n}:", "chosen": word, "rejected": word.upper()} for n, word in enumerate(words)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = {"model": tiny(), "dpo": {"steps": 6, "data": tmp_path / "pairs.jsonl", "learning_rate": 0.01}}
    baseline, trained = drillyard.train(recipe, out=tmp_path / "a").summary["stages"]
    assert (trained["kind"], baseline["solved"]["mean"]) == ("dpo", 0.5) and trained["gain"]["solved"]["low"] > 0
    with pytest.raises(RunError):
        drillyard.train(recipe, out=tmp_path / "b", callbacks=[lambda event: 1 / (event.get("step") != 3)])
    resumed = drillyard.train(recipe, out=tmp_path / "b").summary["stages"][-1]
    assert resumed["reward"]["mean"] == pytest.approx(trained["reward"]["mean"], abs=1e-4)
    assert "Preference accuracy" in (tmp_path / "b" / "report.html").read_text()


def test_pairs_from_new_and_stored_episodes_raise_the_reward(tiny, tmp_path):
    recipe = {"model": tiny(), "env": "tests.toys:Letters", "warmup": {"steps": 0}, "grpo": GRPO, "check": False}
    phase = {"kind": "dpo", "steps": 10, "learning_rate": 0.02}
    played = drillyard.train(recipe, phases=[phase], out=tmp_path / "a")
    stored = drillyard.train(
        recipe, dpo={"steps": 20, "learning_rate": 0.01, "data": played.folder}, out=tmp_path / "b"
    )
    gains = [run.summary["stages"][-1]["gain"]["reward"] for run in (played, stored)]
    assert gains[0]["low"] > 0 and gains[1]["mean"] > 0 and RunFolder(stored.folder).metrics()[-1]["accuracy"] > 0.8


def test_a_finished_run_goes_on_with_more_steps_or_a_phase(tiny, tmp_path):
    recipe = {
        "model": tiny(),
        "env": "tests.toys:Letters",
        "warmup": {"steps": 0},
        "grpo": GRPO | {"tasks_per_step": 1},
        "check": False,
        "eval": {"episodes": 2},
    }
    drillyard.train(recipe, grpo={"steps": 2}, out=tmp_path / "a")
    with pytest.raises(RunError):  # After the last step, and before its evaluation.
        drillyard.train(recipe, grpo={"steps": 3}, out=tmp_path / "a", callbacks=[lambda _: 1 / 0])
    for out in "ab":
        assert drillyard.train(recipe, grpo={"steps": 3}, out=tmp_path / out).summary["stages"][-1]["steps"] == 3
    extended, straight = RunFolder(tmp_path / "a"), RunFolder(tmp_path / "b")
    assert torch.equal(*(flat(read_weights(run.checkpoint()).values()) for run in (extended, straight)))
    assert [row["step"] for row in extended.interim()] == [2]
    with pytest.raises(InputError, match=r"grpo\.steps: 3 -> 2"):
        drillyard.train(recipe, grpo={"steps": 2}, out=extended.path)
    drillyard.train(recipe, grpo={"steps": 3}, phases=[{}, {"steps": 1}], out=extended.path)
    assert [(stage["name"], stage["steps"]) for stage in extended.stages()] == [
        ("baseline", 0),
        ("grpo", 3),
        ("phase-2", 1),
    ]
