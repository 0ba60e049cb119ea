"""What the `distill` workload needs of its own: a teacher, and TRL's trainer."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from speed.workloads import Workload


def make_teacher(workload: Workload, folder: Path) -> dict[str, Any]:
    """Save the teacher's weights with the student's tokenizer, whose template the warm-up changed.

    The student itself would cost the same, but its gradient would be only rounding error.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with TemporaryDirectory(dir=folder.parent) as scratch:
        AutoModelForCausalLM.from_pretrained(workload.teacher).save_pretrained(saved := Path(scratch, "model"))
        AutoTokenizer.from_pretrained(workload.model).save_pretrained(saved)
        saved.rename(folder)
    return {}


def trl_trainer(
    workload: Workload, observed: type, scratch: str, settings: dict[str, Any], parts: dict[str, Any]
) -> Any:
    """The reverse KL over the whole vocabulary, as in Drillyard. `settings` and `parts` are as for TRL's GRPO.

    This trainer has no groups, so each row is repeated. It samples as many episodes at once as it accumulates.
    """
    from trl import DistillationConfig, DistillationTrainer

    class Trainer(observed, DistillationTrainer):
        pass

    if at_once := settings.pop("generation_batch_size", None):
        settings["gradient_accumulation_steps"] = at_once // settings["per_device_train_batch_size"]
    config = DistillationConfig(
        scratch,
        beta=1.0,
        max_completion_length=workload.max_tokens,
        max_tool_calling_iterations=workload.max_turns - 1,
        teacher_model_init_kwargs=settings["model_init_kwargs"],
        **settings,
    )
    parts = parts | {"train_dataset": parts["train_dataset"].repeat(workload.group_size)}
    return Trainer(workload.model, workload.teacher, config, environment_factory=workload.env, **parts)
