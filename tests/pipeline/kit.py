"""Child processes that train, without the seconds that imports and PNG plots take."""

import multiprocessing

import torch

from drillyard.report import html

_PRELOADED = ["drillyard.pipeline.training_run", "drillyard.pipeline.train", "torch._dynamo", "tests.tiny", "pytest"]
_PRELOADED += ["transformers.models.llama.modeling_llama"]


def child(target, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context.Process(target=_run, args=(target, *arguments))


def _run(target, *arguments):
    torch.set_num_threads(1)
    html.write_plot = lambda *_: None
    target(*arguments)
