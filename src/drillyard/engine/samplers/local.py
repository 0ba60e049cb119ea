"""The local sampler: gathers the requests of concurrent episodes into batches for one engine."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from drillyard.engine.kernels.threads import stop_openmp_threads
from drillyard.engine.model.backends.plain import PlainBackend
from drillyard.engine.model.backends.tree import TreeBackend
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.memory import return_freed_pages
from drillyard.engine.samplers.base import Completion, Request
from drillyard.engine.samplers.drafts import Drafter
from drillyard.engine.samplers.graphs import GraphDecoder, Graphs
from drillyard.engine.samplers.plain_engine import PlainEngine
from drillyard.engine.samplers.row import Engine, Row
from drillyard.engine.samplers.tree_engine import TreeEngine


class LocalSampler:
    """A request joins the batch at the next token. The model works on its own thread while environments step.

    By default a CPU drafts and an accelerator decodes in bursts. Neither changes what is sampled.
    """

    def __init__(self, model: LanguageModel, decoding: Literal["single", "drafts", "bursts"] | None = None) -> None:
        decoding = decoding or ("drafts" if model.device.type == "cpu" else "bursts")
        self._model = model
        self._drafter = Drafter() if decoding == "drafts" else None  # What it knows outlasts a weight update.
        self._graphs = Graphs(model) if decoding == "bursts" else None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="drillyard-sampler")
        self._waiting: dict[Row, asyncio.Future[None]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._engine: Engine | None = None
        self._made_for = (model.weights_id, model.backend)

    async def sample(self, request: Request) -> Completion:
        row = Row(request)
        if not row.finished:  # A grammar may force the whole turn.
            await self._finish(row)
        return Completion(
            tokens=tuple(row.tokens[len(request.tokens) :]),
            logprobs=tuple(row.logprobs),
            policy_version=self._model.version,
            allowed=tuple(row.allowed),
            grammar=tuple(row.grammar),
        )

    async def _finish(self, row: Row) -> None:
        self._waiting[row] = asyncio.get_running_loop().create_future()
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            await self._waiting[row]
        finally:
            row.cancelled = True
            del self._waiting[row]

    def release(self) -> None:
        # On the model's thread, so that it also waits for work that a cancelled episode left running.
        self._thread.submit(stop_openmp_threads)
        if self._thread.submit(self._drop, keep_graphs=True).result():
            return_freed_pages()

    async def _drive(self) -> None:
        while live := {row: future for row, future in self._waiting.items() if not future.done()}:
            await self._step(live)

    async def _step(self, live: dict[Row, asyncio.Future[None]]) -> None:
        """After a failure each row is tried alone, so that a request fails only by its own fault."""
        try:
            await asyncio.wrap_future(self._thread.submit(self._advance, list(live)))
        except Exception as error:
            for row, future in live.items():
                if len(live) > 1:
                    await self._step({row: future})
                elif not future.done():
                    future.set_exception(error)
        for row, future in live.items():
            if row.finished and not future.done():
                future.set_result(None)

    def _advance(self, rows: list[Row]) -> None:
        self._model.within_memory(lambda: self._attempt(rows))

    def _attempt(self, rows: list[Row]) -> None:
        model, backend = self._model, self._model.backend  # The first image may change the backend.
        if self._engine is None or self._made_for != (model.weights_id, backend):
            self._drop(keep_graphs=True)
            self._engine, self._made_for = self._new_engine(), (model.weights_id, backend)
        try:
            if unfinished := [row for row in rows if not row.finished]:
                self._engine.advance(unfinished)
        except Exception:
            self._drop(keep_graphs=False)  # Its tree may be half written.
            raise

    def _new_engine(self) -> Engine:
        model = self._model
        graphs, model.kept_graphs = model.kept_graphs, None
        if isinstance(backend := model.backend, PlainBackend):
            return PlainEngine(model, backend)
        assert isinstance(backend, TreeBackend)
        if self._graphs is None:
            return TreeEngine(model, backend.cache(model), drafter=self._drafter, graphs=None)
        if graphs:
            graphs.cache.clear()
        else:
            graphs = GraphDecoder(model, backend.cache(model, bursts=True), self._graphs)
        return TreeEngine(model, graphs.cache, drafter=None, graphs=graphs)

    def _drop(self, *, keep_graphs: bool) -> bool:
        """Whether there was anything to drop."""
        graphs = self._engine.graphs if isinstance(self._engine, TreeEngine) else None
        if keep_graphs and self._model.keeps_graphs and graphs and graphs.has_graphs:
            self._model.kept_graphs = graphs
        held, self._engine = self._engine is not None, None
        for row in list(self._waiting):
            row.path = []
        return held
