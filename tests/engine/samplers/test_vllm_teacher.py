import pytest
import torch

import drillyard
from drillyard.core.errors import InputError
from drillyard.engine.model.divergence import Distribution
from drillyard.engine.samplers.vllm.teacher import ServedTeacher
from drillyard.runs.folder import RunFolder
from tests.engine.samplers.vllm_standin import standing_in
from tests.tiny import load, relative, save_tiny
from tests.training.test_distill import BATCH, RECIPE, batch_of, distilled, episode

CPU = torch.device("cpu")


@pytest.fixture
def server(tiny):
    with standing_in(tiny("gemma2")) as standin:
        yield standin


def train(model, url, out, env=RECIPE["env"], **keys):
    distill = {"steps": 1, "teacher": url, "tasks_per_step": 1, "group_size": 2} | keys
    return RunFolder(drillyard.train(RECIPE, model=model, env=env, distill=distill, out=out).folder).metrics()


def prompts(server):
    return [body["prompt"] for route, body in server.calls if route == "/v1/completions"]


@pytest.mark.parametrize(("asked", "top_k", "temperature"), [(0, 20, 1.0), (3, 3, 0.7)])
def test_loss_and_gradient_equal_a_local_teachers_at_temperature_1(tiny, server, asked, top_k, temperature):
    model = load(tiny())
    found, gradient = distilled(model, ServedTeacher(server.url, asked, CPU), temperature)
    wanted, of_local = distilled(model, load(server.name, 0), teacher_top_k=top_k)
    assert found["teacher_kl"] == pytest.approx(wanted["teacher_kl"], rel=1e-4) and wanted["teacher_kl"] > 1e-3
    assert relative(gradient, of_local) < 1e-4


def test_each_distinct_branch_is_sent_once(tiny, server):
    first_turn = episode(0, ((5, 6, 7), (8, 9)))
    batch = batch_of((*BATCH.episodes, BATCH.episodes[0], first_turn, episode(0, ((5, 6, 7), (8, 14, 15)))))
    distilled(load(tiny()), ServedTeacher(server.url, 0, CPU), batch=batch)
    branches = [[5, 6, 7, 8, 9, 30, 31, 10, 11], [5, 6, 7, 8, 14], [5, 6, 20, 22, 23, 24]]
    assert sorted(prompt[:-1] for prompt in prompts(server)) == branches


def test_a_top_k_that_rounds_to_certainty_leaves_the_rest_a_finite_log_prob():
    assert Distribution.from_top(torch.tensor([[0.0, -17.0]]), torch.tensor([[4, 2]])).values.isfinite().all()


def test_a_run_with_tools_learns_as_from_the_model_and_sends_only_a_paired_key(tiny, server, tmp_path, monkeypatch):
    server.key, url, env = "secret", f"{server.url}/v1#{server.name}", "tests.toys:Guess"
    monkeypatch.setenv("VLLM_API_KEY", server.key)
    with pytest.raises(InputError, match=f"set DRILLYARD_KEYS={server.url}=VLLM_API_KEY"):
        train(tiny(), url, tmp_path / "served", env)
    monkeypatch.setenv("DRILLYARD_KEYS", f"{server.url}=VLLM_API_KEY")
    (served,) = train(tiny(), url, tmp_path / "served", env)
    (local,) = train(tiny(), server.name, tmp_path / "local", env, teacher_top_k=20)
    assert served["teacher_kl"] == pytest.approx(local["teacher_kl"], rel=1e-4)


def answering(route, status, answer):
    return lambda server: server.answers.update({route: lambda _: (status, answer)})


def with_two_tokens_swapped(server):
    a, b = server.tokenizer.convert_tokens_to_ids(["a", "b"])
    swapped = {a: b, b: a}
    server.answers["/detokenize"] = lambda body: body.update(tokens=[swapped.get(t, t) for t in body["tokens"]])


def with_another_template(server):
    server.tokenizer.init_kwargs["chat_template"] = "Hello. " + server.tokenizer.chat_template


@pytest.mark.parametrize(
    ("change", "keys", "said"),
    [
        (with_two_tokens_swapped, {}, r"tokenizer is not the student's.*warmup\.teacher"),
        (with_another_template, {}, "trained in another chat template: where the student has"),
        (answering("/tokenizer_info", 404, {}), {}, "needs --enable-tokenizer-info-endpoint"),
        (lambda server: setattr(server, "length", 1024), {}, "at most 1023 tokens, and an episode may have 1024"),
        (answering("/v1/completions", 200, {"choices": [{}]}), {}, "does not return 20 prompt log-probs"),
        (lambda server: setattr(server, "mode", "raw_logits"), {}, "logits for log-probs"),
        (lambda _: None, {"teacher_top_k": 21}, r"max allowed: 20.*--max-logprobs 21"),
        (lambda server: server.adapters.update(tuned=None), {}, r"tuned\. Name one"),
        (lambda server: setattr(server, "url", server.url + "#other"), {}, "Name one"),
        (answering("/v1/models", 200, {"data": [{"id": "a"}]}), {}, r"not vLLM.*warmup\.teacher"),
        (lambda server: setattr(server, "url", server.url + "?key=1"), {}, "teacher: .* no password or query"),
    ],
)
def test_a_server_that_cannot_teach_is_refused_before_any_step(tiny, server, tmp_path, change, keys, said):
    change(server)
    with pytest.raises(InputError, match=said):
        train(tiny(), server.url, tmp_path, **keys)
    assert not RunFolder(tmp_path).has_begun()


def test_a_server_with_fewer_embeddings_than_the_student_is_refused(server, tmp_path):
    with pytest.raises(InputError, match="Token id 4999 is out of vocabulary"):
        train(save_tiny(tmp_path / "student", vocab_size=5000), server.url, tmp_path / "run")
