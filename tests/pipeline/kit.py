"""Child processes that train, without the seconds that imports and PNG plots take."""

import multiprocessing


def child(target, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.pipeline.preloaded"])
    return context.Process(target=_run, args=(target, *arguments))


def _run(target, *arguments):
    from tests.pipeline import preloaded  # The fork server passes over a preload that fails.

    preloaded.prepare()
    target(*arguments)
