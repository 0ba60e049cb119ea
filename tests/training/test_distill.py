import shutil
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DistillationConfig, DistillationTrainer

import drillyard
from drillyard.core.episode import Episode, Group, Outcome, Reply, Score, Task, Turn
from drillyard.core.errors import InputError
from drillyard.core.tokenset import FIRST_IMAGE_TOKEN
from drillyard.engine.model.passes import passes, score
from drillyard.runs.folder import RunFolder
from drillyard.training.distill import Distill
from drillyard.training.grpo import Grpo
from drillyard.training.samples import sample_of
from drillyard.training.settings import DistillSettings, GrpoSettings
from drillyard.training.stage import Batch
from tests.engine.model.test_passes import random_tree
from tests.pipeline.test_resume import outcome
from tests.tiny import flat, load, relative, save_tiny, take_gradient
from tests.toys import Letters

PLAYER = SimpleNamespace(move_past=lambda batch: None, to_train_on=lambda batch: batch.groups)
STEP = {"steps": 1, "learning_rate": 1e-3, "max_grad_norm": 1e9}
RECIPE = {
    "env": "tests.toys:Letters",
    "warmup": {"steps": 0},
    "grpo": {"steps": 0, "max_turn_tokens": 6, "max_episode_tokens": 1024},
    "eval": {"episodes": 0},
    "check": False,
}


def episode(reward, *turns):
    """Each turn is the tokens that the model was shown, then those that it wrote."""
    fields = ({"context_tokens": c, "sampled_tokens": s, "sampler_logprobs": (0.0,) * len(s)} for c, s in turns)
    played = tuple(Turn(reply=Reply(text="a"), **each) for each in fields)
    return Episode(task=Task(id="a"), outcome=Outcome.FINISHED, opening=(), turns=played, score=Score(reward=reward))


def batch_of(*groups):
    return Batch(groups=[Group(task=group[0].task, episodes=group) for group in groups])


# Siblings that share a turn, tool results between turns, and a flat group.
BATCH = batch_of(
    (episode(1, ((5, 6, 7), (8, 9)), ((30, 31), (10, 11, 12))), episode(0, ((5, 6, 7), (8, 9)), ((30, 31), (10, 13)))),
    (episode(0, ((5, 6, 20), (21,))), episode(0, ((5, 6, 20), (22, 23, 24, 25)))),
)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Wider than the student, and of another family."""
    return save_tiny(tmp_path_factory.mktemp("teacher"), "gemma2", hidden_size=48)


def learned(stage, model, batch=BATCH):
    """The metrics and the gradient of a step that changes no weight."""
    gradients = []
    stage._optimizer._adamw.step = lambda: gradients.append(flat(w.grad for w in model.trainable().values()))
    return stage.learn(1, batch), *gradients


def distilled(model, teacher, temperature=1.0, batch=BATCH, **settings):
    grpo = GrpoSettings(temperature=temperature)
    return learned(Distill(model, teacher, PLAYER, DistillSettings(**STEP, **settings), grpo), model, batch)


@pytest.mark.parametrize(("temperature", "compute"), [(1.0, {}), (0.7, {"token_budget": 9, "head_chunk": 2})])
def test_loss_and_gradient_equal_trls(tiny, teacher, tmp_path, temperature, compute):
    found, gradient = distilled(load(tiny(), 0, **compute), load(teacher, 0, **compute), temperature)

    options = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
    trainer = DistillationTrainer(
        model=(theirs := AutoModelForCausalLM.from_pretrained(tiny())),
        teacher_model=AutoModelForCausalLM.from_pretrained(teacher, attn_implementation="eager"),
        args=DistillationConfig(tmp_path, beta=1.0, temperature=temperature, **options),
        train_dataset=Dataset.from_list([{"prompt": "a"}] * 8),
    )
    samples = list(map(sample_of, BATCH.episodes))

    def padded(value):
        rows = [torch.tensor([value(s, place) for place in range(3, len(s.tokens))]) for s in samples]
        return pad_sequence(rows, batch_first=True)

    inputs = {
        "prompt_ids": torch.tensor([sample.tokens[:3] for sample in samples]),
        "prompt_mask": torch.ones(len(samples), 3, dtype=torch.long),
        "completion_ids": padded(lambda sample, place: sample.tokens[place]),
        "completion_mask": padded(lambda *_: 1),
        "tool_mask": padded(lambda sample, place: int(place in sample.targets)),
    }
    (wanted := trainer.compute_loss(theirs, inputs)).backward()
    assert found["loss"] == found["teacher_kl"] == pytest.approx(wanted.item(), rel=1e-5) and wanted > 0.1
    assert relative(gradient, flat(weight.grad for weight in theirs.parameters())) < 1e-4


@pytest.mark.parametrize("path", ["auto", "plain"])
@pytest.mark.parametrize("top_k", [0, 5, 10_000])
def test_the_kl_is_that_of_the_models_own_logits_though_the_teacher_has_more(tiny, tmp_path, top_k, path):
    model, samples = load(tiny(), path=path, head_chunk=7), random_tree(0, count=4, longest=12)
    size = model.head.vocabulary
    larger = load(save_tiny(tmp_path, "qwen2", vocab_size=size + 40), path=path)
    wanted = []
    for sample in samples:
        places = [target - 1 for target in sample.targets]
        p, q = (m.module(torch.tensor([sample.tokens])).logits[0, places].double().softmax(1) for m in (model, larger))
        p, q = torch.nn.functional.pad(p, (0, 40)), q.detach()
        if 0 < top_k < size:
            p, q = (each.gather(1, q.topk(top_k).indices) for each in (p, q))
            p, q = (torch.cat([each, 1 - each.sum(1, keepdim=True)], 1) for each in (p, q))
        wanted.append((p * (p.clamp(min=1e-300) / q).log()).sum(1).float())
    torch.cat(wanted).sum().backward()
    gradient = take_gradient(model)
    taught = zip(samples, score(larger, samples, top_k=top_k), strict=True)
    (part,) = passes(model, [replace(sample, teacher=scores.distribution) for sample, scores in taught])
    (found := torch.cat([part[index].teacher_kl for index in range(len(samples))])).sum().backward()
    assert torch.allclose(found, torch.cat(wanted), atol=1e-4) and relative(take_gradient(model), gradient) < 1e-4


@pytest.mark.parametrize("top_k", [0, 5])
def test_neither_models_logits_ever_exist_whole(tmp_path, top_k):
    vocabulary, rows = 5003, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (vocabulary,) and 32 not in result.shape:
                rows.append(result.numel() // vocabulary)
            return result

    folder = save_tiny(tmp_path, vocab_size=vocabulary)
    model, other = load(folder, head_chunk=3), load(folder, 0, head_chunk=3)
    with Watch():
        metrics, _ = distilled(model, other, teacher_top_k=top_k)
    assert metrics["trained_tokens"] == 14 and max(rows) == 3


def test_grpo_weight_adds_grpos_gradient(tiny, teacher):
    model, other = load(tiny()), load(teacher)
    (alone, of_kl), (both, of_both) = (distilled(model, other, grpo_weight=weight) for weight in (0, 0.5))
    _, of_grpo = learned(Grpo(model, PLAYER, GrpoSettings(**STEP)), model)
    assert relative(of_both - of_kl, 0.5 * of_grpo) < 1e-4 and both["teacher_kl"] == pytest.approx(alone["loss"])
    assert both["loss"] == pytest.approx(both["distill_loss"] + both["policy_loss"])


def test_a_step_with_no_scored_episode_has_no_kl_and_an_image_is_refused(tiny):
    model = load(tiny())
    failed = replace(BATCH.episodes[0], score=None)
    assert distilled(model, model, batch=batch_of((failed,)))[0]["teacher_kl"] is None
    with pytest.raises(InputError, match="reads only text"):
        distilled(model, model, batch=batch_of((episode(0, ((5, FIRST_IMAGE_TOKEN), (8,))),)))


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """A run that has learned to reply "abc"."""
    warmup = {"steps": 12, "learning_rate": 0.02, "episodes_per_step": 2}
    return drillyard.train(RECIPE, model=tiny(), warmup=warmup, out=tmp_path_factory.mktemp("trained")).folder


def test_a_student_nears_a_run_resumes_exactly_and_frees_its_teacher(tiny, trained, tmp_path, monkeypatch):
    shutil.copytree(trained, teacher := tmp_path / "teacher")
    distill = {"steps": 12, "teacher": str(teacher), "tasks_per_step": 2, "group_size": 2, "learning_rate": 0.02}
    recipe = RECIPE | {"model": tiny(), "distill": distill, "eval": {"episodes": 4}, "checkpoint": {"every": 1}}
    teachers, freed, begin = [], [], Distill.__init__
    monkeypatch.setattr(Distill, "__init__", lambda *given: teachers.append(weakref.ref(given[2])) or begin(*given))
    watch = [lambda event: event["event"] == "stage" and freed.extend(each() is None for each in teachers)]
    run = drillyard.train(recipe, out=tmp_path / "straight", callbacks=watch)
    kl = [row["teacher_kl"] for row in RunFolder(run.folder).metrics()]
    assert [stage["kind"] for stage in run.summary["stages"]] == ["baseline", "distill"] and freed == [True]
    assert kl[-1] < 0.7 * kl[0] and "KL to the teacher" in (run.folder / "report.html").read_text(encoding="utf-8")

    def stop(event):
        if (event["event"], event.get("step")) == ("step", 9):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        drillyard.train(recipe, out=tmp_path / "stopped", callbacks=[stop])
    assert outcome(drillyard.train(recipe, out=tmp_path / "stopped").folder) == outcome(run.folder)
    shutil.rmtree(teacher)
    shutil.copytree(run.folder, teacher)
    with pytest.raises(InputError, match=r"the content of distill\.teacher"):
        drillyard.train(recipe, out=tmp_path / "stopped")


def test_a_phase_distils_tool_calls_under_the_grammar_from_a_model(tiny, teacher, tmp_path):
    phases = [{"kind": "distill", "steps": 1, "teacher_top_k": 8, "grpo_weight": 1.0}]
    recipe = RECIPE | {"env": "tests.toys:Guess", "model": tiny(), "phases": phases}
    distill = {"teacher": teacher, "tasks_per_step": 1, "group_size": 2}
    (row,) = RunFolder(drillyard.train(recipe, distill=distill, out=tmp_path).folder).metrics()
    assert row["kind"] == "distill" and row["teacher_kl"] > 0 < row["format_loss"] and row["logprob_gap"] < 1e-4


def with_another_token(folder):
    tokenizer = AutoTokenizer.from_pretrained(save_tiny(folder))
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (with_another_token, r"tokenizer is not the student's.*warmup\.teacher"),
        (lambda folder: save_tiny(folder, vocab_size=100), "100 embeddings"),
        (lambda folder: save_tiny(folder, max_position_embeddings=64), "at most 64 tokens"),
        (lambda folder: str(folder), "does not exist"),
        (lambda _: "oracle", r"is not a model or a run.*warmup\.teacher"),
        (lambda _: None, r"distill\.teacher is required"),
    ],
)
def test_a_teacher_that_cannot_score_the_students_tokens_is_refused_before_any_step(tiny, tmp_path, make, said):
    distill = {"steps": 1, "teacher": make(tmp_path / "teacher")}
    with pytest.raises(InputError, match=said):
        drillyard.train(RECIPE, model=tiny(), distill=distill, out=tmp_path / "run")
    assert not RunFolder(tmp_path / "run").has_begun()


@pytest.mark.parametrize("what", ["chat template", "way of writing tools and calls"])
def test_a_teacher_that_was_trained_in_another_format_is_refused(tiny, trained, tmp_path, what):
    template = AutoTokenizer.from_pretrained(tiny()).chat_template
    (file := tmp_path / "template.jinja").write_text("Hello. " + template, encoding="utf-8")
    changed = {"chat_template": str(file)} if what == "chat template" else {"tool_format": "compact"}
    recipe = RECIPE | changed | {"env": "tests.toys:Guess", "distill": {"steps": 1, "teacher": str(trained)}}
    with pytest.raises(InputError, match=f"trained in another {what}: where the student has"):
        drillyard.train(recipe, model=tiny(), out=tmp_path / "run")


class LateTools(Letters):
    """The task that is opened before the run has no tools."""

    resets = 0

    def reset(self, task):
        LateTools.resets += 1
        if LateTools.resets > 1:
            self.offer([{"name": "wait"}])
        return super().reset(task)


def test_another_call_syntax_is_refused_once_any_episode_has_tools(tiny, trained, tmp_path):
    distill = {"steps": 1, "teacher": str(trained), "tasks_per_step": 1, "group_size": 1}
    recipe = RECIPE | {"model": tiny(), "tool_format": "compact", "distill": distill}
    assert RunFolder(drillyard.train(recipe, out=tmp_path / "no tools").folder).metrics()
    with pytest.raises(InputError, match=r"distill\.teacher .* another way of writing tools and calls"):
        drillyard.train(recipe, env=LateTools, out=tmp_path / "run")
    assert (tmp_path / "run/recipe.toml").exists() and not RunFolder(tmp_path / "run").metrics()
