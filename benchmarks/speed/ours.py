"""Whole steps in Drillyard, and the operations that their distinct tokens need."""

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

from drillyard.engine.agent import Agent
from drillyard.engine.model.backends.fused import FusedBackend
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.sample import Sample
from drillyard.engine.tree import TokenTree
from drillyard.pipeline.defaults import settled
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.parts import resolve
from drillyard.pipeline.preflight import check_inputs
from drillyard.pipeline.stages import plan_stages
from drillyard.runs.records import episode_metrics
from drillyard.training.samples import sample_of
from drillyard.training.stage import Batch, Stage
from speed.workloads import LEARNING_RATE, LORA_RANK, Workload, prompts_digest

# The tokens in a pass when memory matters more than speed.
LEAN_TOKENS = 256


def first_stage(values: Mapping[str, Any]) -> tuple[Agent, Stage]:
    """A recipe's first stage, as a run would begin it, on the CPU in fp32."""
    compute = {"device": "cpu", "dtype": "float32", "gradient_checkpointing": False} | values.get("compute", {})
    only_the_stage = {"warmup.steps": 0, "eval.episodes": 0, "check": False}
    recipe = load_recipe(values, {"compute": compute, "lora.rank": LORA_RANK} | only_the_stage)
    recipe = recipe.model_copy(update={"grpo": recipe.grpo.model_copy(update={"grammar": False})})  # TRL has none.
    agent, inputs = Agent.load(resolve(recipe).agent), check_inputs(recipe)
    recipe = settled(recipe, has_tools=inputs.has_tools, why_no_grammar=None, tool_format=agent.chat.tool_format)
    plans, _ = plan_stages(agent, resolve(recipe), inputs)
    return agent, plans[0].begin()


def begin(workload: Workload, **compute: Any) -> tuple[Agent, Stage]:
    recipe, rows = {"model": workload.model, "compute": compute | {"load_in_4bit": workload.four_bit}}, workload.rows()
    learning = {"steps": workload.steps, "learning_rate": LEARNING_RATE}
    if workload.reward is None:
        return first_stage(recipe | {"dpo": learning | {"data": rows, "pairs_per_step": len(rows)}})
    grpo = learning | {"tasks_per_step": workload.tasks, "group_size": workload.group_size}
    if workload.teacher:
        recipe, grpo = recipe | {"distill": grpo | {"teacher": workload.teacher}}, {"steps": 0}
    grpo |= {"max_turn_tokens": workload.max_tokens, "max_turns": workload.max_turns if workload.env else 1}
    return first_stage(
        recipe | {"grpo": grpo, "env": workload.env, "train_dataset": rows, "reward_funcs": workload.rewards}
    )


def run(workload: Workload, lean: bool = False) -> dict[str, Any]:
    """Each step's figures, and for `llama-server` the turns of the last."""
    agent, stage = begin(workload, **({"token_budget": LEAN_TOKENS} if lean else {}))
    if workload.sees:  # TRL too loads its processor before the step.
        agent.vision.load()
    steps = []
    for step in range(1, 2 if lean else workload.steps + 1):
        started = perf_counter()
        batch = stage.gather(step)
        agent.sampler.release()
        sampled, backend = perf_counter(), agent.model.backend
        kept = isinstance(backend, FusedBackend) and backend.workspace.kept is not None
        learned = stage.learn(step, batch)
        times = {"seconds": perf_counter() - started, "sampling_seconds": sampled - started}
        steps.append(times | _work(agent.model, batch, learned, kept))
    turns = [[(turn.context_tokens, len(turn.sampled_tokens)) for turn in e.turns] for e in batch.episodes]
    return {"steps": steps, "turns": turns}


def _work(model: LanguageModel, batch: Batch, learned: Mapping[str, Any], kept: bool) -> dict[str, Any]:
    samples = batch.samples or [sample_of(episode) for episode in batch.episodes]
    tokens, update = _operations(model, samples, backward=True, forward=not kept)
    found = {"update_tokens": tokens, "unshared_tokens": sum(len(sample.inputs) for sample in samples)}
    if batch.samples:
        return found | {"loss": learned["loss"]}
    played = episode_metrics(batch.episodes)
    found["prompts"] = prompts_digest(episode.turns[0].context_tokens for episode in batch.episodes)
    found |= {key: played[key] for key in ("sampled_tokens", "reward", "turns")}
    found |= {key: learned[key] for key in ("flat_groups", "logprob_gap_max", "teacher_kl") if key in learned}
    return found | {
        "update_flop": update,
        "sampling_flop": _operations(model, samples, backward=False, forward=True)[1],
    }


def _operations(model: LanguageModel, samples: Sequence[Sample], *, forward: bool, backward: bool) -> tuple[int, int]:
    """Distinct tokens, and the floating-point operations of their matrix products. Nothing recomputed is counted.

    A frozen weight costs 2 a token going forward and 2 going back, an adapter's 2 and 4, attention 2 and 4. The head
    always goes forward, since logits are not kept. Sampling's adapter is not counted, as it could be folded. A token
    that predicts nothing needs only its key and value in the last layer, and no gradient has to reach the embeddings.
    """
    tree, targets = TokenTree(), set()
    for sample in samples:
        tree.extend(path := [], sample.inputs)
        targets |= {path[target - 1] for target in sample.targets}
    layers = model.module.get_decoder().layers

    def cost(*modules: Any) -> int:
        frozen, adapter = 2 * (forward + backward), (2 * forward + 4) * backward
        weights = [weight for module in modules for weight in module.parameters() if weight.ndim > 1]
        return sum(weight.numel() * (adapter if weight.requires_grad else frozen) for weight in weights)

    attention = layers[0].self_attn
    keys, head = cost(attention.k_proj, attention.v_proj), model.head.linear.weight.numel() * (2 + 2 * backward)
    unneeded = sum(2 * getattr(attention, f"{name}_proj").weight.numel() for name in "qkv") * backward
    products = len(tree) * (cost(*layers[:-1]) + keys - unneeded) + len(targets) * (cost(layers[-1]) + head - keys)
    pairs = (len(layers) - 1) * sum(p + 1 for p in tree.positions) + sum(tree.positions[n] + 1 for n in targets)
    return len(tree), products + pairs * 2 * attention.q_proj.out_features * (2 * forward + 4 * backward)
