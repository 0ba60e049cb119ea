"""A merged export as one GGUF file for llama.cpp and Ollama. llama.cpp's own package writes it."""

import json
from pathlib import Path
from typing import Any

from drillyard.core.errors import InputError
from drillyard.engine.chat.templates import with_fixed_defaults
from drillyard.engine.spec import Decoding

FILE = "model.gguf"

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_CONVERTER = "Export with --merge, and give that folder to llama.cpp's convert_hf_to_gguf.py."


def check_model(config: Any, tokenizer: Any) -> None:
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    windowed = config.model_type == "mistral" and config.sliding_window
    if config.model_type not in _ARCHITECTURES or rope not in ("default", "llama3") or windowed:
        raise InputError(f"--gguf writes Llama, Mistral, Qwen2 and Qwen3 models with full attention. {_CONVERTER}")
    _pre_tokenizer(tokenizer)


def write_gguf(folder: Path, module: Any, tokenizer: Any, end_id: int, decoding: Decoding) -> None:
    """`module` has no adapter, and `tokenizer` has the trained template. `decoding` becomes llama.cpp's default."""
    import gguf

    config, name = module.config, _ARCHITECTURES[module.config.model_type]
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    dtype = str(module.dtype).removeprefix("torch.")
    writer = gguf.GGUFWriter(folder / FILE, name, use_temp_file=True)
    kinds = {"float32": ("F32", "ALL_F32"), "float16": ("F16", "MOSTLY_F16"), "bfloat16": ("BF16", "MOSTLY_BF16")}
    writer.add_file_type(gguf.LlamaFileType[kinds[dtype][1]])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(decoding.max_episode_tokens)
    writer.add_float32("general.sampling.temp", decoding.sampling.temperature)
    writer.add_int32("general.sampling.top_k", decoding.sampling.top_k)
    writer.add_float32("general.sampling.top_p", decoding.sampling.top_p)
    writer.add_float32("general.sampling.min_p", 0.0)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(theta := config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_tokenizer(writer, tokenizer, config.vocab_size, end_id)
    if config.rope_parameters.get("rope_type") == "llama3":  # Stored as the divisor of each frequency.
        scaled = type(module.get_decoder().rotary_emb)(config).inv_freq  # The module's own may have been rounded.
        plain = theta ** -(scaled.new_tensor(range(0, width, 2)) / width)
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper()], config.num_hidden_layers)
    for key, weight in module.named_parameters():
        values = weight.detach().float().cpu()
        if name == "llama" and key.split(".")[-2] in ("q_proj", "k_proj"):  # It rotates neighbours, not halves.
            values = values.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType[kinds[dtype][0] if values.ndim == 2 else "F32"]
        stored = gguf.quantize(values.contiguous().numpy(), kind)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight", ".bias")), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: Any, tokenizer: Any, size: int, end_id: int) -> None:
    from gguf import TokenType

    texts, added = {index: text for text, index in tokenizer.get_vocab().items()}, tokenizer.added_tokens_decoder

    def kind(index: int) -> Any:
        if index in added:
            return TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
        return TokenType.NORMAL if index in texts else TokenType.UNUSED

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(tokenizer))
    writer.add_token_list([texts.get(index, f"[PAD{index}]") for index in range(size)])
    writer.add_token_types(list(map(kind, range(size))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_eos_token_id(end_id)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_add_bos_token(False)  # The template writes it where it is wanted.
    # llama-server passes values of its own, such as enable_thinking = true and today's date.
    writer.add_chat_template(with_fixed_defaults(tokenizer.chat_template))


def _pre_tokenizer(tokenizer: Any) -> str:
    """llama.cpp's name for how text is split before merging."""
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    splitting = json.dumps(described["pre_tokenizer"])
    if described["model"]["type"] == "BPE" and "ByteLevel" in splitting:
        if '"Split"' not in splitting:
            return "smollm" if '"Digits"' in splitting else "gpt-2"
        for mark, name in (("{L}+|\\\\p{N}{1,3}|", "llama-bpe"), ("{L}+|\\\\p{N}|", "qwen2")):
            if mark in splitting:
                return name
    raise InputError(f"--gguf does not know this model's tokenizer. {_CONVERTER}")
