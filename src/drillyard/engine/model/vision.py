"""Images as tokens. Each position of each image has an id of its own, beyond any vocabulary.

So the token tree tells two images apart as it does two words, and every path that takes tokens takes images. The
embedding layer turns such an id into the frozen vision tower's output, which is computed when first needed and kept.
Where an image is more than its embeddings, the model takes the plain path, and its own forward pass gets that output.
"""

import inspect
import warnings
from collections import OrderedDict
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoProcessor
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from drillyard.core.errors import InputError, describe
from drillyard.core.images import file_of
from drillyard.core.tokenset import FIRST_IMAGE_TOKEN
from drillyard.engine.model.backends.plain import PlainBackend
from drillyard.engine.model.language_model import LanguageModel

# Those in which an image's tokens are ordinary ones: one position each, attending only backwards.
_ON_THE_TREE = ("idefics3", "smolvlm", "llava")
_QWEN = ("qwen2_5_vl", "qwen3_vl")
_PLAIN = {"gemma3": "attend both ways"} | dict.fromkeys(_QWEN, "have positions on three axes")
FAMILIES = (*_ON_THE_TREE, *_PLAIN)

_POSITION_BITS = 16
_CACHE_BYTES = 2**31


class Vision:
    def __init__(self, model: LanguageModel, name: str) -> None:
        self._model, self._name = model, name
        self._digests: dict[int, str] = {}
        self._config = model.module.config
        self._grids: dict[str, Tensor] = {}
        self._features: OrderedDict[str, tuple[Tensor, ...]] = OrderedDict()
        self._tokens = lru_cache(maxsize=4096)(self._tokenize)
        self.inputs = lru_cache(maxsize=16)(self._process)
        self._asked: Tensor | None = None

    def tokens(self, file: Path) -> tuple[int, ...]:
        """With those that the processor puts around an image."""
        return self._tokens(file.stem)

    def save(self, folder: Path) -> None:
        if self._config.model_type in FAMILIES:
            with suppress(InputError):  # The checkpoint has none.
                self._processor.save_pretrained(folder)

    @cached_property
    def _processor(self) -> Any:
        """Qwen's whole processor would need torchvision, for videos."""
        kind = self._config.model_type
        if kind not in FAMILIES:
            sees = hasattr(self._config, "vision_config")
            why = f"images for a {kind} model are not supported" if sees else f"{self._name} reads only text"
            raise InputError(f"There is an image, and {why}. Use SmolVLM, Idefics3, LLaVA, Qwen-VL or Gemma 3.")
        try:
            auto: Any = AutoImageProcessor if kind in _QWEN else AutoProcessor
            processor = auto.from_pretrained(self._name, trust_remote_code=False)
            assert kind in _QWEN or (processor.image_processor and processor.image_token)
        except Exception as error:
            raise InputError(f"Cannot load the image processor of {self._name}. {describe(error):.200}") from error
        return processor

    def load(self) -> None:
        """The processor, now and not at the first image."""
        _ = self._processor

    def _process(self, digest: str) -> dict[str, Tensor]:
        """The processor's. An image that fits one tile is not enlarged into many."""
        processor, config = self._processor, self._config
        with Image.open(file_of(digest)) as image:
            if config.model_type in _QWEN:
                found = dict(processor(images=[image], return_tensors="pt"))
                inside = [config.image_token_id] * (len(found["pixel_values"]) // processor.merge_size**2)
                ids = [config.vision_start_token_id, *inside, config.vision_end_token_id]
                return found | {"input_ids": torch.tensor([ids])}
            tile = getattr(processor.image_processor, "max_image_size", None)
            whole = {"do_image_splitting": False} if tile and max(image.size) <= tile["longest_edge"] else {}
            text = getattr(processor, "boi_token", processor.image_token)
            return dict(processor(text=text, images=[image], add_special_tokens=False, return_tensors="pt", **whole))

    def _tokenize(self, digest: str) -> tuple[int, ...]:
        inputs, first = self.inputs(digest), FIRST_IMAGE_TOKEN + (int(digest[:11], 16) << _POSITION_BITS)
        if not self._digests:
            self._begin()
        self._digests[first >> _POSITION_BITS] = digest
        if "image_grid_thw" in inputs:
            self._grids[digest] = inputs["image_grid_thw"]
        own, placeholder = count(first), self._config.image_token_id
        return tuple(next(own) if token == placeholder else token for token in inputs["input_ids"][0].tolist())

    def _begin(self) -> None:
        """At the first image, so that a model which never meets one keeps its fast paths."""
        model = self._model
        if self._config.model_type in _ON_THE_TREE:
            embeddings = model.module.get_input_embeddings()
            embeddings.register_forward_pre_hook(self._hide)
            embeddings.register_forward_hook(self._fill)
            return
        if "mm_encoder_outputs" not in inspect.signature(model.module.forward).parameters:
            raise InputError(f"Images for a {self._config.model_type} model need transformers 5.27: upgrade it.")
        # The tree's check has vouched for a chunked head.
        plain = model.backend if isinstance(model.backend, PlainBackend) else PlainBackend(chunked_head=True)
        model.backend = PlainBackend(
            reason=(reason := f"its image tokens {_PLAIN[self._config.model_type]}"),
            alone=plain.alone,
            chunked_head=plain.chunked_head,
            inputs=self._plain_inputs,
            placeholder=self._config.image_token_id,
        )
        warnings.warn(f"This model takes the plain path, which is slower: {reason}.", stacklevel=1)

    def _hide(self, _: object, inputs: tuple[Tensor, ...]) -> Tensor:
        self._asked = inputs[0]
        return inputs[0].masked_fill(inputs[0] >= FIRST_IMAGE_TOKEN, 0)

    def _fill(self, _: object, __: object, embedded: Tensor) -> Tensor:
        assert self._asked is not None
        tokens, self._asked = self._asked, None
        images = tokens >> _POSITION_BITS
        for image in images[tokens >= FIRST_IMAGE_TOKEN].unique().tolist():
            rows = self._seen(self._digests[image])[0][tokens[images == image] % (1 << _POSITION_BITS)]
            embedded = embedded.masked_scatter((images == image)[..., None], rows.to(embedded.dtype))
        return embedded

    def _plain_inputs(self, tokens: Tensor) -> dict[str, Any]:
        """The model's own arguments for tokens [rows, length]."""
        placeholder, inside = self._config.image_token_id, tokens >= FIRST_IMAGE_TOKEN
        ids = tokens.masked_fill(tokens == placeholder, 0).masked_fill(inside, placeholder)
        firsts = tokens[inside & (tokens % (1 << _POSITION_BITS) == 0)] >> _POSITION_BITS
        if not (digests := [self._digests[image] for image in firsts.tolist()]):
            return {"input_ids": ids}
        embeddings, *deeper = zip(*map(self._seen, digests), strict=True)
        if self._config.model_type not in _QWEN:
            seen = BaseModelOutputWithPooling(pooler_output=torch.stack(embeddings))
            return {"input_ids": ids, "mm_encoder_outputs": {"image": seen}, "token_type_ids": inside.long()}
        seen = BaseModelOutputWithPooling(pooler_output=embeddings)
        seen["deepstack_features"] = deeper
        grids = torch.cat([self._grids[digest] for digest in digests]).to(ids.device)
        layout = {"mm_token_type_ids": inside.long(), "image_grid_thw": grids}
        return {"input_ids": ids, "mm_encoder_outputs": {"image": seen}} | layout

    def _seen(self, digest: str) -> tuple[Tensor, ...]:
        """The embeddings, then what Qwen3-VL adds in its first layers. Each is [the image's positions, width]."""
        model, kept = self._model, self._features
        if digest not in kept:
            with torch.inference_mode(False), torch.no_grad(), model.autocast():
                inputs = self.inputs(digest)
                pixels = {key: inputs[key].to(model.device) for key in inputs if "pixel" in key or "grid" in key}
                found = model.module.base_model.get_image_features(**pixels)
                levels = (found.pooler_output, *found.get("deepstack_features", ()))
                kept[digest] = tuple(torch.cat([part.flatten(0, -2) for part in level]) for level in levels)
            while sum(level.nbytes for each in kept.values() for level in each) > _CACHE_BYTES and len(kept) > 1:
                kept.popitem(last=False)
        kept.move_to_end(digest)
        return kept[digest]
