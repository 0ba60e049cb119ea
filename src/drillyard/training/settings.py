"""The recipe's tables of the stages that train. A key that means the same as one of TRL's has its name."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from drillyard.core.settings import Settings
from drillyard.engine.samplers.vllm.settings import server_root
from drillyard.interop.openai import is_endpoint

# The teacher that is the model in training.
SELF = "self"
AUTO, SEARCH = "auto", "search"
# A warm-up whose length is left out is short and steep. The rate is for LoRA: all weights keep their own default.
WARMUP_SCHEDULE = {
    "steps": 48,
    "episodes_per_step": 6,
    "learning_rate": 1e-3,
    "warmup_steps": 2,
    "lr_scheduler_type": "linear",
    "stop_early": True,
}


class OptimizerSettings(Settings):
    steps: int = Field(0, ge=0, description="0 skips the stage.")
    epochs: float | None = Field(
        None, gt=0, le=1e6, description="In place of `steps`: passes over the stage's data, or else its training tasks."
    )
    learning_rate: float | None = Field(
        None, gt=0, description="Default: chosen by the run, for the stage and for LoRA or all weights."
    )
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = Field(
        "constant", description="How the learning rate falls after `warmup_steps`."
    )
    warmup_steps: int = Field(0, ge=0, description="Steps over which the learning rate rises to its full value.")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's weight decay.")
    adam_epsilon: float = Field(1e-8, gt=0, description="AdamW's epsilon.")
    max_grad_norm: float = Field(1.0, gt=0, description="Gradients are scaled down to this norm.")


class WarmupSettings(OptimizerSettings):
    steps: int = Field(
        0,
        ge=0,
        description="0 skips the stage. Left out where there is an `env`: up to 48 steps of 6 demonstrations.",
    )
    teacher: str = Field(
        AUTO,
        description="Who demonstrates: `search`, `oracle`, `novice`, `self`, a model, a run folder or an endpoint's "
        "URL.",
    )
    grammar: Literal["auto"] | bool = Field("auto", description="Constrain a model teacher's calls to their schemas.")
    search_episodes: int = Field(20_000, ge=1, description="The most episodes that search plays in an environment.")
    stop_early: bool = Field(
        False, description="End once the model can write the demonstrations. On if `steps` and `data` are left out."
    )
    data: str | None = Field(
        None, description="A log of conversations, used in place of the teacher. `steps` defaults to one pass over it."
    )
    episodes_per_step: int = Field(8, ge=1, description="Demonstrations in one step.")


class GrpoSettings(OptimizerSettings):
    steps: int = Field(64, ge=0, description="0 skips the stage.")
    stop_early: bool = Field(
        False,
        description="End once most episodes of every group succeed. On if `steps`, `warmup.steps` and "
        "`warmup.data` are left out.",
    )
    grammar: Literal["auto"] | bool = Field(
        "auto", description="Constrain sampling to calls that fit the tools' schemas."
    )
    credit: Literal["auto", "turn", "episode"] = Field(
        "auto", description="Whether each turn or each episode gets an advantage."
    )
    tasks_per_step: int = Field(4, ge=1, description="Groups in one step.")
    group_size: int = Field(8, description="Episodes of each task. At least 2.")
    max_turns: int | None = Field(None, ge=1, description="Default: the environment's own limit.")
    max_turn_tokens: int = Field(256, ge=1, description="Tokens the model may write in one turn.")
    max_episode_tokens: int = Field(4096, ge=2, description="Tokens in an episode, prompt and results included.")
    temperature: float = Field(1.0, ge=0, description="0 is greedy, which makes every group flat.")
    top_k: int = Field(0, ge=0, description="Sample from this many of the likeliest tokens. 0 means all.")
    top_p: float = Field(1.0, gt=0, le=1, description="Sample from the likeliest tokens that hold this much mass.")
    loss_type: Literal["grpo", "dapo", "dr_grpo", "bnpo", "cispo"] = Field("dapo", description="The loss.")
    importance_sampling_level: Literal["token", "sequence"] = Field(
        "token", description="`sequence` gives an episode one ratio (GSPO)."
    )
    scale_rewards: Literal["group", "batch", "none"] = Field(
        "group", description="Whose standard deviation divides the advantages."
    )
    epsilon: float = Field(0.2, gt=0, description="The ratio is clipped below at 1 - epsilon.")
    epsilon_high: float | None = Field(
        None, gt=0, description="And above at 1 + this; `cispo` caps it at this. Default: `epsilon`, or 5 for `cispo`."
    )
    delta: float | None = Field(None, gt=1, description="A cap on the ratio that holds for negative advantages too.")
    beta: float = Field(
        0.0, ge=0, description="Weight of the KL penalty. Its reference is the model as the stage began."
    )
    num_iterations: int = Field(1, ge=1, description="Updates on each batch of episodes.")
    mask_truncated_completions: bool = Field(False, description="Episodes that ran out of tokens carry no loss.")
    vllm_importance_sampling_correction: bool = Field(
        True, description="With vLLM, weight each token by its probability in the trainer over that in the sampler."
    )
    vllm_importance_sampling_clip_max: float = Field(3.0, ge=1, description="Those weights are truncated at this.")
    max_redraws: int = Field(0, ge=0, description="Rounds in a step in which flat groups are replaced by new tasks.")
    task_sampling: Literal["uniform", "learnable"] = Field(
        "uniform", description="`learnable` favours the tasks that were lately solved about half the time."
    )

    @field_validator("group_size")
    @classmethod
    def _comparable(cls, size: int) -> int:
        if size < 2:
            raise ValueError(f"the minimum is 2, because episodes are compared within their group (got {size})")
        return size


class DistillSettings(OptimizerSettings):
    teacher: str | None = Field(
        None, description="A model, a run folder or a vLLM server's URL, with the student's tokenizer and template."
    )
    tasks_per_step: int = Field(8, ge=1, description="Groups in one step. They play under `[grpo]`'s limits.")
    group_size: int = Field(4, ge=1, description="Episodes of each task.")
    teacher_top_k: int = Field(
        0,
        ge=0,
        description="The KL covers this many of the teacher's likeliest tokens, and the rest as one. "
        "0 is all, or 20 from a server.",
    )
    grpo_weight: float = Field(0.0, ge=0, description="Weight of GRPO's loss on the same episodes.")

    @field_validator("teacher")
    @classmethod
    def _storable(cls, teacher: str | None) -> str | None:
        if teacher and is_endpoint(teacher):
            server_root(teacher.partition("#")[0])
        return teacher

    @model_validator(mode="after")
    def _comparable(self) -> "DistillSettings":
        if self.grpo_weight and self.group_size < 2:
            raise ValueError("grpo_weight needs a group_size of at least 2, as episodes are compared within a group")
        return self

    def as_grpo(self, grpo: GrpoSettings) -> GrpoSettings:
        """`grpo`, as it holds in this stage."""
        own = {key: getattr(self, key) for key in ("steps", "tasks_per_step", "group_size")}
        return grpo.model_copy(update=own | {"max_redraws": 0, "task_sampling": "uniform"})


class DpoSettings(OptimizerSettings):
    data: Any = Field(
        None, description="Pairs, as `train_dataset` takes rows, or a run folder. Default: pairs from new episodes."
    )
    eval_data: Any = Field(None, description="With no `env`, the held-out pairs. Default: a tenth of `data`'s prompts.")
    pairs_per_step: int = Field(8, ge=1, description="Pairs in one step. New episodes play a group for each.")
    beta: float = Field(0.1, gt=0, description="How closely the model keeps to what it was as the stage began.")
    loss_type: Literal["sigmoid", "ipo", "hinge", "robust"] = Field("sigmoid", description="The loss.")
    label_smoothing: float = Field(0.0, ge=0, lt=0.5, description="For `robust`: the share of pairs that are flipped.")
    sft_weight: float = Field(0.0, ge=0, description="Weight of a supervised loss on the chosen replies.")

    @model_validator(mode="after")
    def _smoothing_counts(self) -> "DpoSettings":
        if self.label_smoothing and self.loss_type != "robust":
            raise ValueError('label_smoothing has an effect only with loss_type = "robust", as in TRL')
        return self
