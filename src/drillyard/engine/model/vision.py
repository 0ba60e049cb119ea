"""Images as tokens. Each position of each image has an id of its own, beyond any vocabulary.

So the token tree tells two images apart as it does two words, and every path that takes tokens takes images. The
embedding layer turns such an id into the frozen vision tower's output, which is computed when first needed and kept.
"""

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

from drillyard.core.errors import InputError, describe
from drillyard.core.images import file_of
from drillyard.core.tokenset import FIRST_IMAGE_TOKEN
from drillyard.engine.model.language_model import LanguageModel

# Those in which an image's tokens are ordinary ones: one position each, attending only backwards.
FAMILIES = ("idefics3", "smolvlm", "llava")

_POSITION_BITS = 16
_CACHE_BYTES = 2**31


class Vision:
    def __init__(self, model: LanguageModel, name: str) -> None:
        self._model, self._name = model, name
        self._digests: dict[int, str] = {}
        self._features: OrderedDict[str, Tensor] = OrderedDict()
        self._tokens = lru_cache(maxsize=4096)(self._tokenize)
        self._asked: Tensor | None = None

    def tokens(self, file: Path) -> tuple[int, ...]:
        """With those that the processor puts around an image."""
        return self._tokens(file.stem)

    def save(self, folder: Path) -> None:
        if self._model.module.config.model_type in FAMILIES:
            with suppress(InputError):  # The checkpoint has none.
                self._processor.save_pretrained(folder)

    @cached_property
    def _processor(self) -> Any:
        model, config = self._model, self._model.module.config
        if config.model_type not in FAMILIES:
            sees = hasattr(config, "vision_config")
            why = (
                f"images for a {config.model_type} model are not supported" if sees else f"{self._name} reads only text"
            )
            raise InputError(f"There is an image, and {why}. Use SmolVLM, Idefics3 or LLaVA.")
        try:
            processor = AutoProcessor.from_pretrained(self._name, trust_remote_code=False)
            assert processor.image_processor and processor.image_token
        except Exception as error:
            raise InputError(f"Cannot load the image processor of {self._name}. {describe(error):.200}") from error
        embeddings = model.module.get_input_embeddings()
        embeddings.register_forward_pre_hook(self._hide)
        embeddings.register_forward_hook(self._fill)
        return processor

    def inputs(self, digest: str) -> dict[str, Tensor]:
        """The processor's. An image that fits one tile is not enlarged into many."""
        processor = self._processor
        with Image.open(file_of(digest)) as image:
            tile = getattr(processor.image_processor, "max_image_size", None)
            whole = {"do_image_splitting": False} if tile and max(image.size) <= tile["longest_edge"] else {}
            return dict(
                processor(
                    text=processor.image_token, images=[image], add_special_tokens=False, return_tensors="pt", **whole
                )
            )

    def _tokenize(self, digest: str) -> tuple[int, ...]:
        ids = self.inputs(digest)["input_ids"][0].tolist()
        first = FIRST_IMAGE_TOKEN + (int(digest[:11], 16) << _POSITION_BITS)
        self._digests[first >> _POSITION_BITS] = digest
        own = count(first)
        return tuple(next(own) if token == self._model.module.config.image_token_id else token for token in ids)

    def _hide(self, _: object, inputs: tuple[Tensor, ...]) -> Tensor:
        self._asked = inputs[0]
        return inputs[0].masked_fill(inputs[0] >= FIRST_IMAGE_TOKEN, 0)

    def _fill(self, _: object, __: object, embedded: Tensor) -> Tensor:
        assert self._asked is not None
        tokens, self._asked = self._asked, None
        images = tokens >> _POSITION_BITS
        for image in images[tokens >= FIRST_IMAGE_TOKEN].unique().tolist():
            rows = self._seen(self._digests[image])[tokens[images == image] % (1 << _POSITION_BITS)]
            embedded = embedded.masked_scatter((images == image)[..., None], rows.to(embedded.dtype))
        return embedded

    def _seen(self, digest: str) -> Tensor:
        """[the image's positions, width]"""
        model = self._model
        if digest not in self._features:
            with torch.inference_mode(False), torch.no_grad(), model.autocast():
                pixels = {key: value.to(model.device) for key, value in self.inputs(digest).items() if "pixel" in key}
                found = model.module.get_image_features(**pixels).pooler_output
                self._features[digest] = torch.cat([part.flatten(0, -2) for part in found])
            while sum(each.nbytes for each in self._features.values()) > _CACHE_BYTES and len(self._features) > 1:
                self._features.popitem(last=False)
        self._features.move_to_end(digest)
        return self._features[digest]
