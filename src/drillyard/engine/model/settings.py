"""The recipe's `[lora]` and `[compute]` tables."""

from typing import Literal

from pydantic import Field

from drillyard.core.settings import Settings


class LoraSettings(Settings):
    rank: int = Field(16, ge=0, description="0 trains all weights.")
    alpha: float | None = Field(
        None, gt=0, description="The adapter is scaled by alpha / rank. Default: twice the rank."
    )
    target_modules: tuple[str, ...] | None = Field(
        None,
        min_length=1,
        description='Names of the layers to adapt, or `["all-linear"]`. Default: every linear layer but the head, a '
        "vision tower, and experts and their router.",
    )


class ComputeSettings(Settings):
    device: str = Field("auto", description="`auto` takes CUDA, then MPS, then the CPU. Or a torch device name.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto",
        description="`auto` is bfloat16 on CUDA, float16 on an older card (but not for Gemma), and otherwise float32.",
    )
    load_in_4bit: bool = Field(
        False, description="QLoRA: frozen weights in NF4 with double quantisation. Needs the `bitsandbytes` extra."
    )
    fsdp: bool = Field(False, description="With several processes, each holds only a slice of the model's layers.")
    path: Literal["auto", "plain"] = Field(
        "auto", description="`auto` uses the token tree where it agrees with the model. `plain` never does."
    )
    token_budget: int | None = Field(
        None, ge=1, description="Distinct tokens in one pass. Default: chosen from free memory and model size."
    )
    head_chunk: int | None = Field(
        None, ge=1, description="Rows of logits that exist at once. Default: chosen from free memory and vocabulary."
    )
    gradient_checkpointing: bool | None = Field(
        None, description="Recompute activations in the backward pass. Default: when memory is short."
    )
