"""What a run imports, loaded once by the server that `kit.child` forks from. Each child would spend seconds on it."""

import gc
from importlib import import_module

import torch

from drillyard.report import html

_MODULES = [
    "drillyard.pipeline.model_object",
    "drillyard.pipeline.starting_model",
    "drillyard.pipeline.train",
    "drillyard.pipeline.stage_loop",
    "peft",
    "pytest",
    "tests.tiny",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "transformers.models.llama.modeling_llama",
]

gc.disable()
for name in _MODULES:
    import_module(name)
gc.freeze()  # A collection in a child would walk all these objects, and so copy their pages.
gc.enable()


def prepare():
    torch.set_num_threads(1)
    html.write_plot = lambda *_: None
