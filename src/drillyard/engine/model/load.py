"""From a name or folder to a `LanguageModel` whose backend has been checked against its own forward pass."""

import logging
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
)

from drillyard.core.errors import InputError, describe
from drillyard.core.waiting import waiting_for
from drillyard.engine.cluster import ALONE, Cluster
from drillyard.engine.model.adapters import add_adapter, base_of, with_saved_adapter
from drillyard.engine.model.backends.choose import choose_backend, failed_check
from drillyard.engine.model.frozen_weights import kernels_widen, pack, saved_in_bf16
from drillyard.engine.model.fused.decoder import is_llama_like
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.memory import choose_budget, return_freed_pages
from drillyard.engine.model.settings import ComputeSettings, LoraSettings
from drillyard.engine.model.sharding import shard

# On a CPU with avx512_bf16, bitsandbytes warns as it is imported that it lacks a kernel. We never use that kernel.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def load_tokenizer(name: str) -> Any:
    """Also the quick check that `name` is a model at all."""
    transformers.utils.logging.disable_progress_bar()
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"Model folder {name} does not exist.")
    base, _ = _configured(name)
    own = base == name or (Path(name) / "tokenizer_config.json").exists()  # An adapter may bring none.
    try:
        return AutoTokenizer.from_pretrained(name if own else base, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"Cannot load model {name!r}: its tokenizer fails. {describe(error):.200}") from error


def load_model(
    name: str,
    *,
    lora: LoraSettings | None,
    compute: ComputeSettings,
    seed: int = 0,
    cluster: Cluster = ALONE,
    longest: int = 0,
) -> LanguageModel:
    """With no `lora` the model is only played, not trained. `longest` is the most tokens that an episode may have."""
    load = partial(_load, name, lora=lora, compute=compute, seed=seed, cluster=cluster, longest=longest)
    device = _device(compute.device, alone=cluster.size == 1)
    if compute.device != "auto" or device.type != "mps":
        return load(device)
    try:
        if not (why := failed_check((model := load(device)).backend)):
            return model
    except (RuntimeError, TypeError) as error:  # An operator or a type that MPS lacks.
        why = f"{describe(error):.200}"
    warnings.warn(f"This model runs on the CPU, because it failed its check on MPS: {why}.", stacklevel=1)
    return load(torch.device("cpu"))


def _load(
    name: str,
    device: torch.device,
    *,
    lora: LoraSettings | None,
    compute: ComputeSettings,
    seed: int,
    cluster: Cluster,
    longest: int,
) -> LanguageModel:
    base, config = _configured(name)
    text_config = config.get_text_config()
    dtype = _dtype(compute.dtype, device, text_config)
    quantization = _four_bit(lora, dtype) if compute.load_in_4bit else {}
    all_weights, sharded = lora is not None and lora.rank == 0, compute.fsdp and cluster.size > 1
    if sharded and (quantization or (all_weights and dtype == torch.float16)):
        raise InputError("compute.fsdp cannot slice 4-bit weights, nor train all weights in float16.")
    if quantization and base != name:
        raise InputError(
            f"Rounding to 4 bits would undo much of the adapter {name}. Set compute.load_in_4bit to false."
        )
    on_kernels = (device.type, dtype, compute.path) == ("cpu", torch.float32, "auto") and is_llama_like(text_config)
    packs = on_kernels and not (all_weights or sharded) and kernels_widen()
    try:
        _no_dropout(text_config)
        pretrained = partial(
            _pretrained,
            _model_class(name, config),
            base,
            config=config,
            # transformers' threads crash when they convert weights straight onto MPS.
            device_map={"": "cpu" if sharded or (device.type == "mps" and not quantization) else device},
            # SDPA has no soft-cap.
            attn_implementation="eager" if getattr(text_config, "attn_logit_softcapping", None) else None,
            trust_remote_code=False,
        )
        may_stay_bf16 = packs and base == name and not hasattr(config, "quantization_config")
        may_stay_bf16 &= not (quantization and config.sub_configs)  # `pack` would not round a vision tower.
        module: Any = pretrained(dtype=torch.bfloat16) if may_stay_bf16 and config.dtype == torch.bfloat16 else None
        as_saved = module is not None and saved_in_bf16(base)
        if not as_saved:
            # Weights that train stay in fp32, where small updates are not rounded away; autocast does the rest.
            module = pretrained(dtype=torch.float32 if all_weights else dtype, **quantization)
        module = module if base == name else with_saved_adapter(module, name)
    except InputError:
        raise
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"Cannot load model {name!r}: {describe(error):.300}") from error
    if device.type == "mps":
        module.to(device)
    if quantization:
        _keep_four_bit_layout(module)
        if any(weight.ndim == 3 and "experts" in key for key, weight in module.named_parameters()):
            warnings.warn(
                "compute.load_in_4bit saves little here: 4-bit cannot hold this model's experts.", stacklevel=1
            )
    if not all_weights or base != name:
        module.requires_grad_(all_weights)
    adapter = add_adapter(module, lora, seed) if lora is not None and lora.rank else None
    if packs:
        pack(module, four_bit=as_saved and bool(quantization))
    if sharded:
        shard(module, device, cluster, all_weights=all_weights)
    budget = choose_budget(text_config, device, dtype, compute)
    choose = partial(choose_backend, longest=longest, plain=compute.path == "plain")
    model = LanguageModel(module, adapter=adapter, dtype=dtype, budget=budget, cluster=cluster, choose=choose)
    return_freed_pages()
    return model


def load_classifier(name: str, config: Any, compute: ComputeSettings) -> Any:
    """A reward model, on the device and in the type that `compute` gives any other."""
    device = _device(compute.device, alone=True)
    dtype = _dtype(compute.dtype, device, config.get_text_config())
    options = _four_bit(None, dtype) | {"device_map": {"": device}} if compute.load_in_4bit else {}
    module = _pretrained(AutoModelForSequenceClassification, name, dtype=dtype, trust_remote_code=False, **options)
    return module if options else module.to(device)


def _pretrained(loader: Any, name: str, **options: Any) -> Any:
    transformers.utils.logging.disable_progress_bar()
    with waiting_for(f"the weights of {name} to download and load"):
        module, found = loader.from_pretrained(name, output_loading_info=True, **options)
    if missing := sorted(found["missing_keys"]):
        warnings.warn(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}, which start at random.", stacklevel=1
        )
    return module


def load_config(name: str) -> Any:
    return _configured(name)[1].get_text_config()


def stop_ids(model: LanguageModel) -> list[int]:
    """The tokens that the checkpoint says end a reply. Nothing else in its generation config is used."""
    ids = model.module.generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _configured(name: str) -> tuple[str, Any]:
    """Where the weights are, which for a PEFT adapter is its base, and their config."""
    try:
        return name, AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        if base := base_of(name):
            try:
                return base, AutoConfig.from_pretrained(base, trust_remote_code=False)
            except Exception as cause:
                raise InputError(
                    f"Cannot load {base!r}, the base of the adapter {name}. {describe(cause):.200}"
                ) from cause
        fetching = isinstance(error, OSError) and not Path(name).is_dir()
        raise InputError(
            f"Cannot load model {name!r}. Give a causal language model's name on the Hugging Face Hub, or its folder"
            f"{'; a gated one needs `hf auth login`' * fetching}. ({describe(error):.200})"
        ) from error


def _model_class(name: str, config: Any) -> Any:
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        return AutoModelForImageTextToText
    raise InputError(f"Cannot load model {name!r}: a {config.model_type} model is not a causal language model.")


def _device(name: str, *, alone: bool) -> torch.device:
    chosen = name
    if name == "auto":
        mps = alone and torch.backends.mps.is_available()  # Processes cannot add up tensors that are on MPS.
        chosen = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    try:
        return torch.zeros(1, device=chosen).device
    except (RuntimeError, AssertionError, ImportError) as error:
        if name != "auto":
            raise InputError(f'compute.device {name!r} is not available here; "auto" picks one that is.') from error
        if chosen != "mps":
            raise InputError(
                f'The GPU fails: {describe(error):.200}. Free it, or set compute.device = "cpu".'
            ) from error
        # A virtual Mac may report MPS and then refuse it any memory.
        warnings.warn(f"This model runs on the CPU, because MPS fails: {describe(error):.200}", stacklevel=1)
        return torch.device("cpu")


def _dtype(name: str, device: torch.device, config: Any) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type != "cuda":
        return torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32 if config.model_type.startswith("gemma") else torch.float16  # Its activations overflow.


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
