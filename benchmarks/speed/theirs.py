"""Whole steps in TRL at its fastest, its other ways to sample, and TRL at its leanest."""

import gc
from contextlib import suppress
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoProcessor, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from speed import distill
from speed.machine import keep_freed_memory, peak_gib
from speed.workloads import LEARNING_RATE, LORA_RANK, Workload, prompts_digest

_SETTINGS = {
    "learning_rate": LEARNING_RATE,
    "lr_scheduler_type": "constant",
    "model_init_kwargs": {"dtype": "float32"},
    "use_cpu": True,
    "bf16": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
_SAMPLERS = {
    "generate": {},
    "continuous_batching": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"page_size": 16},
    },
    "vllm": {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 2048},
}
# transformers writes an argument's type before its description, and Drillyard after. A small model that was warmed up
# on one order plays otherwise under the other, so TRL's template is made to write a tool as Drillyard does.
_TOOL = (
    "{%- set all = namespace(text=tool | tojson) %}{%- for each in tool.function.parameters.properties.values() %}"
    "{%- set all.text = all.text.replace(each | tojson, each | tojson(sort_keys=true)) %}{%- endfor %}{{- all.text }}"
)


class _Enough(Exception):
    pass


class _Clock(TrainerCallback):
    """It notes each step's figures, and can end the run `after` its first sampling or its first pass."""

    def __init__(self, after: str | None) -> None:
        self.steps: list[dict[str, Any]] = []
        self._after = after

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append({})
        self._started = perf_counter()

    def sampled(self, figures: dict[str, Any]) -> None:
        self.steps[-1] |= figures
        if self._after == "sampling":
            raise _Enough

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        if self._after == "pass":
            raise _Enough

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps[-1]["seconds"] = perf_counter() - self._started

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        self.steps[-1] |= {key: logs[key] for key in ("reward", "loss") if key in logs}


class _Observed:
    """Mixed into a trainer, it notes what was sampled, and changes nothing."""

    clock: _Clock

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        started = perf_counter()
        batch = super()._generate_and_score_completions(inputs)
        completions, prompts = batch["completion_mask"], zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)
        self.clock.sampled(
            {
                "sampling_seconds": perf_counter() - started,
                "prompts": prompts_digest(ids[mask == 1].tolist() for ids, mask in prompts),
                "sampled_tokens": int((completions * batch.get("tool_mask", 1)).sum()),
                "update_tokens": int(batch["prompt_mask"].sum() + completions.sum()),
            }
        )
        return batch


class _Grpo(_Observed, GRPOTrainer):
    pass


def run(workload: Workload, micro_batch: int, lean: Workload) -> dict[str, Any]:
    """At its leanest TRL samples a group at a time, and learns from one episode at a time with checkpointing.

    That is stopped after the first episode, and its peak noted. Then come whole steps at its fastest.
    """
    one_group = {"generation_batch_size": lean.group_size} if lean.reward else {}
    _run(lean, 1, {"gradient_checkpointing": True} | one_group, _Clock("pass"))
    found = {"lean_peak_gib": peak_gib()}
    gc.collect()
    keep_freed_memory()
    return found | _run(workload, micro_batch, {"gradient_checkpointing": False}, _Clock(None))


def sampling(workload: Workload, sampler: str) -> dict[str, Any]:
    """It ends once it has sampled, because the update would be the same."""
    keep_freed_memory()
    return _run(workload, 1, {"gradient_checkpointing": False} | _SAMPLERS[sampler], _Clock("sampling"))


def _run(workload: Workload, micro_batch: int, settings: dict[str, Any], clock: _Clock) -> dict[str, Any]:
    # As in Drillyard, the vision tower is frozen, and an image that fits one tile is not enlarged into seventeen.
    model, rows, sees = workload.model, workload.rows(), workload.sees
    targets = r".*text_model.*_proj" if sees else "all-linear"
    parts = {
        "train_dataset": Dataset.from_list(rows),
        "peft_config": LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules=targets),
        "callbacks": [clock],
    }
    if sees:
        parts["processing_class"] = AutoProcessor.from_pretrained(model, do_image_splitting=False, padding_side="left")
    size, total = (
        (micro_batch, len(rows) * workload.group_size) if workload.reward else (-(-micro_batch // 2), len(rows))
    )
    settings |= _SETTINGS | {"max_steps": workload.steps, "per_device_train_batch_size": min(size, total)}
    settings["gradient_accumulation_steps"] = max(total // size, 1)
    with TemporaryDirectory() as scratch, suppress(_Enough):
        if workload.reward is None:
            trainer = DPOTrainer(model, args=DPOConfig(scratch, **settings), **parts)
        elif workload.teacher:
            trainer = distill.trl_trainer(workload, _Observed, scratch, settings, parts)
        else:
            config = GRPOConfig(
                scratch,
                num_generations=workload.group_size,
                max_completion_length=workload.max_tokens,
                max_tool_calling_iterations=workload.max_turns - 1,
                loss_type="dapo",
                **settings,
            )
            trainer = _Grpo(model, workload.rewards, config, environment_factory=workload.env, **parts)
        trainer.clock = clock
        if workload.env:
            template = trainer.chat_template or trainer.processing_class.chat_template
            trainer.chat_template = template.replace("{{- tool | tojson }}", _TOOL)
        trainer.train()
    return {"steps": clock.steps}
