"""One whole step in Drillyard, and the operations that its distinct tokens need."""

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

from drillyard.engine.agent import Agent
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.sample import Sample
from drillyard.engine.model.tree import TokenTree
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.parts import resolve
from drillyard.pipeline.preflight import check_inputs
from drillyard.pipeline.stages import plan_stages
from drillyard.runs.records import episode_metrics
from drillyard.training.advantages import is_flat
from drillyard.training.samples import sample_of
from drillyard.training.stage import Stage
from speed.workloads import GROUP_SIZE, LEARNING_RATE, LORA_RANK, MAX_TURNS, SEEING, Workload


def first_stage(values: Mapping[str, Any]) -> tuple[Agent, Stage]:
    """A recipe's first stage, as a run would begin it, on the CPU in fp32."""
    compute = {"device": "cpu", "dtype": "float32", "gradient_checkpointing": False}
    recipe = load_recipe(values, {"compute": compute, "lora.rank": LORA_RANK, "eval.episodes": 0, "check": False})
    recipe = recipe.model_copy(update={"grpo": recipe.grpo.model_copy(update={"grammar": False})})  # TRL has none.
    agent = Agent.load((parts := resolve(recipe)).agent)
    plans, _ = plan_stages(agent, parts, check_inputs(recipe))
    return agent, plans[0].begin()


def begin(workload: Workload, model: str, tasks: int) -> tuple[Agent, Stage]:
    if workload.reward is None:
        pairs = workload.rows(tasks)
        dpo = {"steps": 1, "data": pairs, "pairs_per_step": len(pairs), "learning_rate": LEARNING_RATE}
        return first_stage({"model": model, "dpo": dpo})
    grpo = {"steps": 1, "tasks_per_step": tasks, "group_size": GROUP_SIZE, "learning_rate": LEARNING_RATE}
    grpo |= {"max_turn_tokens": workload.max_tokens, "max_turns": MAX_TURNS if workload.env else 1}
    inputs = {"env": workload.env, "train_dataset": workload.rows(tasks), "reward_funcs": workload.reward}
    return first_stage({"model": model, "grpo": grpo} | inputs)


def step(workload: Workload, model: str, tasks: int) -> dict[str, Any]:
    agent, stage = begin(workload, model, tasks)
    if model == SEEING:  # TRL too loads its processor before the step.
        agent.vision.load()
    started = perf_counter()
    batch = stage.gather(1)
    agent.sampler.release()
    sampled = perf_counter()
    learned = stage.learn(1, batch)
    ended = perf_counter()
    if workload.reward is None:
        prompts = sum(sample.targets[0] for sample in batch.samples)
        tokens = _operations(agent.model, batch.samples, update=True)[0]
        return {"seconds": ended - started, "prompt_tokens": prompts, "update_tokens": tokens, "loss": learned["loss"]}

    played = episode_metrics(batch.episodes)
    taught = [group for group in batch.groups if not is_flat([e.score.reward for e in group.episodes if e.score])]
    tokens, update = _operations(agent.model, [sample_of(e) for group in taught for e in group.episodes], update=True)
    return {
        "seconds": ended - started,
        "sampling_seconds": sampled - started,
        "prompt_tokens": sum(len(episode.turns[0].context_tokens) for episode in batch.episodes),
        "sampled_tokens": played["sampled_tokens"],
        "update_tokens": tokens,
        "reward": played["reward"],
        "flat_groups": learned["flat_groups"],
        "turns": played["turns"],
        "logprob_gap_max": learned["logprob_gap_max"],
        "update_flop": update,
        "sampling_flop": _operations(agent.model, [sample_of(e) for e in batch.episodes], update=False)[1],
    }


def _operations(model: LanguageModel, samples: Sequence[Sample], *, update: bool) -> tuple[int, int]:
    """Distinct tokens, and the floating-point operations of their matrix products. Nothing recomputed is counted.

    A frozen weight costs 2 a token going forward and 2 going back, an adapter's 2 and 4, attention 2 and 4. Sampling
    needs no adapter, which can be folded. A token that predicts nothing needs only its key and value in the last layer,
    and no gradient has to reach the embeddings.
    """
    tree, targets = TokenTree(), set()
    for sample in samples:
        tree.extend(path := [], sample.inputs)
        targets |= {path[target - 1] for target in sample.targets}
    layers = model.module.get_decoder().layers

    def cost(*modules: Any) -> int:
        sizes = [(w.numel(), w.requires_grad) for module in modules for w in module.parameters() if w.ndim == 2]
        return sum(size * ((6 if trains else 4) if update else (0 if trains else 2)) for size, trains in sizes)

    attention = layers[0].self_attn
    keys = cost(attention.k_proj, attention.v_proj)
    unneeded = sum(2 * getattr(attention, f"{name}_proj").weight.numel() for name in "qkv") if update else 0
    products = len(tree) * (cost(*layers[:-1]) + keys - unneeded)
    products += len(targets) * (cost(layers[-1], model.module.get_output_embeddings()) - keys)
    pairs = (len(layers) - 1) * sum(p + 1 for p in tree.positions) + sum(tree.positions[n] + 1 for n in targets)
    return len(tree), products + pairs * 2 * attention.q_proj.out_features * (6 if update else 2)
