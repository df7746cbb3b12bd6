"""The `semantic` extra: a thread fetches the model and embeds the tools. Searches match words until it is done."""

import asyncio
import atexit
import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from importlib.util import find_spec
from queue import SimpleQueue
from weakref import WeakKeyDictionary

from capgraph.core.diagnostics import CapgraphError, MissingExtra
from capgraph.core.tools import ToolInfo
from capgraph.search.index import Blend, Index
from capgraph.tools.search.embeddings import Embedder, Vector, locate

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"

_LIBRARIES = ("huggingface_hub", "numpy", "onnxruntime", "tokenizers")
_CLOSED = "Tool search was closed."
_log = logging.getLogger("capgraph.search")


class Semantic:
    def __init__(self, model: str | None) -> None:
        if not all(map(find_spec, _LIBRARIES)):
            raise MissingExtra("semantic", "Semantic tool search")
        self._model = model or DEFAULT_MODEL
        self._embedder: Embedder | None = None
        self._failure: CapgraphError | None = None
        self._awaited = False
        self._matrices: WeakKeyDictionary[Index, Future[Vector]] = WeakKeyDictionary()
        self._jobs: SimpleQueue[tuple[Sequence[ToolInfo], Future[Vector]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._closed = threading.Event()
        self._computing = threading.Lock()

    def request(self, index: Index, *, delay: float = 0) -> Future[Vector]:
        """Have the index's tools embedded. The first request starts the work, after `delay` seconds."""
        if index not in self._matrices:
            matrix = self._matrices[index] = Future()
            matrix.set_running_or_notify_cancel()  # so that a waiter who gives up cannot cancel it for the others
            self._jobs.put((index.tools, matrix))
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, args=(delay,), name="capgraph-embed", daemon=True)
            self._thread.start()
            atexit.register(self.close)
        return self._matrices[index]

    async def ready(self, index: Index) -> None:
        """Wait until searches of the index use the model. Raises `CapgraphError` if they never will."""
        self._awaited = True  # the waiter reports a failure, so it is not logged too
        if self._closed.is_set():
            raise CapgraphError(_CLOSED)
        await asyncio.wrap_future(self.request(index))

    async def blend(self, index: Index, query: str) -> Blend | None:
        """None until the index is ready, and for good if the model failed."""
        matrix = self.request(index)
        if self._embedder is None or self._failure or not matrix.done() or matrix.exception():
            return None
        try:
            return await asyncio.to_thread(self._embedder.blend, matrix.result(), query)
        except Exception as error:
            self._fail(error)
            return None

    def close(self) -> None:
        """Wait for a running embedding, since native code at interpreter exit aborts. Do not wait for a download."""
        self._closed.set()
        self._jobs.put(None)
        atexit.unregister(self.close)
        with self._computing:
            if self._embedder is not None:
                self._embedder.close()

    def _work(self, delay: float) -> None:
        self._closed.wait(delay)
        while job := self._jobs.get():
            tools, matrix = job
            try:
                matrix.set_result(self._embed(tools))
            except Exception as error:  # the hub, the tokenizer and the runtime share no base class
                matrix.set_exception(self._fail(error))

    def _embed(self, tools: Sequence[ToolInfo]) -> Vector:
        if self._failure:
            raise self._failure
        if self._embedder is None:
            files = locate(self._model)
            with self._step():
                self._embedder = Embedder(*files)
        rows = []
        for tool in tools:
            with self._step():
                rows.append(self._embedder.row(tool))
        with self._step():
            return self._embedder.matrix(rows)

    @contextmanager
    def _step(self) -> Iterator[None]:
        with self._computing:
            if self._closed.is_set():
                raise CapgraphError(_CLOSED)
            yield

    def _fail(self, error: Exception) -> CapgraphError:
        if self._closed.is_set():
            return CapgraphError(_CLOSED)
        if self._failure is None:
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            self._failure = CapgraphError(
                f"The embedding model {self._model} cannot be used: {cause}. Set embedding_model in [tool_search] "
                "to a hub id or a folder that has tokenizer.json and model.onnx."
            )
            if not self._awaited:
                _log.warning("%s Until then, tool search matches words only.", self._failure)
        return self._failure
