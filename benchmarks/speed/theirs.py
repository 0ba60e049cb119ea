"""One whole step in TRL, and its sampling again by continuous batching."""

from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoProcessor, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from speed.workloads import GROUP_SIZE, LEARNING_RATE, LORA_RANK, MAX_TURNS, SEEING, Workload

_SETTINGS = {
    "max_steps": 1,
    "learning_rate": LEARNING_RATE,
    "gradient_checkpointing": False,
    "model_init_kwargs": {"dtype": "float32"},
    "use_cpu": True,
    "bf16": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


class _Clock(TrainerCallback):
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ended = perf_counter()


class _Sampled(Exception):
    pass


class _Observed(GRPOTrainer):
    """Notes what was sampled, and changes nothing."""

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        started = perf_counter()
        batch = super()._generate_and_score_completions(inputs)
        completions = batch["completion_mask"]
        self.seen = {
            "sampling_seconds": perf_counter() - started,
            "prompt_tokens": int(batch["prompt_mask"].sum()),
            "sampled_tokens": int((completions * batch.get("tool_mask", 1)).sum()),
            "update_tokens": int(batch["prompt_mask"].sum() + completions.sum()),
        }
        if self.args.use_transformers_continuous_batching:
            raise _Sampled
        return batch


def step(workload: Workload, model: str, tasks: int, micro_batch: int, *, continuous_batching: bool) -> dict[str, Any]:
    """With `continuous_batching` the step ends once it has sampled, because the update would be the same."""
    # As in Drillyard, the vision tower is frozen, and an image that fits one tile is not enlarged into seventeen.
    sees, clock = model == SEEING, _Clock()
    targets = r".*text_model.*_proj" if sees else "all-linear"
    parts = {
        "train_dataset": Dataset.from_list(workload.rows(tasks)),
        "peft_config": LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules=targets),
        "processing_class": AutoProcessor.from_pretrained(model, do_image_splitting=False, padding_side="left")
        if sees
        else None,
        "callbacks": [clock],
    }
    with TemporaryDirectory() as scratch:
        settings = _SETTINGS | {"gradient_accumulation_steps": tasks * GROUP_SIZE // micro_batch}
        if workload.reward is None:
            pairs = max(1, micro_batch // 2)
            settings["gradient_accumulation_steps"] = len(parts["train_dataset"]) // pairs
            trainer = DPOTrainer(model, args=DPOConfig(scratch, per_device_train_batch_size=pairs, **settings), **parts)
            trainer.train()
            logged = trainer.state.log_history[0]
            return {
                "seconds": clock.ended - clock.started,
                "update_tokens": logged["num_tokens"],
                "loss": logged["loss"],
            }
        config = GRPOConfig(
            scratch,
            num_generations=GROUP_SIZE,
            per_device_train_batch_size=micro_batch,
            max_completion_length=workload.max_tokens,
            max_tool_calling_iterations=MAX_TURNS - 1,
            loss_type="dapo",
            use_transformers_continuous_batching=continuous_batching,
            transformers_continuous_batching_config={"page_size": 16} if continuous_batching else None,
            **settings,
        )
        trainer = _Observed(model, workload.reward, config, environment_factory=workload.env, **parts)
        try:
            trainer.train()
        except _Sampled:
            return trainer.seen
    logged = trainer.state.log_history[0]
    outcome = {"reward": logged["reward"], "flat_groups": logged["frac_reward_zero_std"]}
    return {"seconds": clock.ended - clock.started} | trainer.seen | outcome
