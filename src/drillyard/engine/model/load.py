"""From a name or folder to a `LanguageModel` whose fast path has been checked against its own forward pass."""

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from drillyard.core.errors import InputError, describe
from drillyard.engine.cluster import ALONE, Cluster
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.memory import choose_budget
from drillyard.engine.model.paths import choose_paths
from drillyard.engine.model.settings import ComputeSettings, LoraSettings
from drillyard.engine.model.sharding import shard


def load_tokenizer(name: str) -> Any:
    """Also the quick check that `name` is a model at all."""
    transformers.utils.logging.disable_progress_bar()
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"Model folder {name} does not exist.")
    try:
        AutoConfig.from_pretrained(name, trust_remote_code=False)
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise _unloadable(name, error) from error


def load_model(
    name: str, *, lora: LoraSettings | None, compute: ComputeSettings, seed: int = 0, cluster: Cluster = ALONE
) -> LanguageModel:
    """With no `lora` the model is only played, not trained."""
    device = _device(compute.device, alone=cluster.size == 1)
    dtype = _dtype(compute.dtype, device)
    quantization = _four_bit(lora, dtype) if compute.load_in_4bit else {}
    all_weights, sharded = lora is not None and lora.rank == 0, compute.fsdp and cluster.size > 1
    if sharded and (quantization or (all_weights and dtype == torch.float16)):
        raise InputError("compute.fsdp cannot slice 4-bit weights, nor train all weights in float16.")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        text_config = config.get_text_config()
        _no_dropout(text_config)
        module = AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            # Weights that train stay in fp32, where small updates are not rounded away; autocast does the rest.
            dtype=torch.float32 if all_weights else dtype,
            device_map={"": "cpu" if sharded else device},
            # SDPA has no soft-cap.
            attn_implementation="eager" if getattr(text_config, "attn_logit_softcapping", None) else None,
            trust_remote_code=False,
            **quantization,
        )
    except (OSError, ValueError, ImportError) as error:
        raise _unloadable(name, error) from error
    if quantization:
        _keep_four_bit_layout(module)
    if lora is None:
        module.requires_grad_(False)
    adapter = _add_adapter(module, lora, seed) if lora is not None and lora.rank else None
    if sharded:
        shard(module, device, cluster, all_weights=all_weights)
    budget = choose_budget(text_config, device, dtype, compute)
    model = LanguageModel(module, adapter=adapter, dtype=dtype, budget=budget, cluster=cluster)
    if compute.path == "plain":
        model.plain_reason = 'compute.path is "plain"'
    else:
        choose_paths(model)
    return model


def stop_ids(model: LanguageModel) -> list[int]:
    """The tokens that the checkpoint says end a reply. Nothing else in its generation config is used."""
    ids = model.module.generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _unloadable(name: str, error: Exception) -> InputError:
    return InputError(
        f"Cannot load model {name!r}. Give a causal language model's name on the Hugging Face Hub, or its folder; "
        f"a gated one needs `hf auth login`. ({describe(error):.200})"
    )


def _device(name: str, *, alone: bool) -> torch.device:
    if name == "auto":  # Processes cannot add up tensors that are on MPS.
        name = "cuda" if torch.cuda.is_available() else "mps" if alone and torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f'compute.device {name!r} is not available here; "auto" picks one that is.') from error


def _dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _four_bit(lora: LoraSettings | None, dtype: torch.dtype) -> dict[str, Any]:
    if lora is not None and lora.rank == 0:
        raise InputError("compute.load_in_4bit freezes the weights, so it needs lora.rank above 0.")
    if find_spec("bitsandbytes") is None:
        raise InputError("compute.load_in_4bit needs bitsandbytes: pip install bitsandbytes")
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": config}


def _keep_four_bit_layout(module: Any) -> None:
    """On a CPU with avx512_bf16, a pass without gradients would repack the weights for a kernel with no backward."""
    for layer in module.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False


def _no_dropout(config: Any) -> None:
    """With dropout, the policy that is trained would not be the one that sampled."""
    for key, value in config.to_dict().items():
        if isinstance(value, float) and ("dropout" in key or key.endswith(("pdrop", "layerdrop"))):
            setattr(config, key, 0.0)


def _add_adapter(module: Any, lora: LoraSettings, seed: int) -> Any:
    targets = "all-linear" if lora.target_modules is None else list(lora.target_modules)
    config = LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha or 2 * lora.rank, target_modules=targets, task_type="CAUSAL_LM"
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*fan_in_fan_out.*")  # peft corrects it by itself.
        torch.manual_seed(seed)
        try:
            return get_peft_model(module, config)  # It changes `module` in place.
        except ValueError as error:
            raise InputError(f"lora.target_modules: {describe(error):.200}") from error
