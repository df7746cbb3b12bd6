"""Ranking by meaning, with a sentence embedding model in ONNX form from the Hugging Face hub or a folder.

Its libraries are the `semantic` extra, so each is imported where it is used.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.text import encodable
from capgraph.core.tools import ToolInfo
from capgraph.search.chinese import in_english
from capgraph.search.index import MAX_QUERY, Blend
from capgraph.search.terms import sentences
from capgraph.tools.search.vector_cache import VectorCache

Vector = Any
"""A NumPy array of float32."""

_LEXICAL_SHARE = 0.3
_FAIR_MATCH = 4
"""About the lexical score of two distinctive words. A weaker best match gets under half of `_LEXICAL_SHARE`."""
_UNRELATED = 0.2
"""Every text is a little like every other. Below this cosine, a tool needs a matching word to be a result."""

_TOKENIZER = "tokenizer.json"
_WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx")
"""The layouts that exporters use, the smaller weights first."""
_MAX_TOKENS = 128
_STORED = "<f2"


class Embedder:
    """The model, with the cache of the tools that it has embedded."""

    def __init__(self, tokenizer: str, weights: str) -> None:
        import onnxruntime
        from tokenizers import Tokenizer, Truncation

        editable = Tokenizer.from_file(tokenizer)
        editable.padding, editable.truncation = None, Truncation(max_length=_MAX_TOKENS)
        self._tokenizer = editable.compile()
        sample = "删除数据库"
        self._reads_chinese = "".join(self._tokenizer.decode(self._tokenizer.encode(sample).ids).split()) == sample

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # background work must leave the other cores alone
        options.log_severity_level = 4
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        self._inputs = [node.name for node in self._session.get_inputs()]
        self._cache = VectorCache(_fingerprint(tokenizer, weights))

    def row(self, tool: ToolInfo) -> bytes:
        """A tool's vector, as it is cached."""
        texts = [(self._readable(text), weight) for text, weight in sentences(tool)]
        content = json.dumps(texts)
        row = self._cache.get(content)
        if row is None:
            row = _unit(sum(weight * self._embed(text) for text, weight in texts)).astype(_STORED).tobytes()
            self._cache.put(content, row)
        return row

    def matrix(self, rows: list[bytes]) -> Vector:
        import numpy

        return numpy.frombuffer(b"".join(rows), dtype=_STORED).reshape(len(rows), -1).astype("float32")

    def blend(self, matrix: Vector, query: str) -> Blend:
        cosines = matrix @ self._embed(self._readable(query[:MAX_QUERY]))

        def blended(lexical: Mapping[int, float]) -> Mapping[int, float]:
            words = 0 * cosines
            words[list(lexical)] = list(lexical.values())
            scores = (1 - _LEXICAL_SHARE) * cosines + _LEXICAL_SHARE * words / (words.max() + _FAIR_MATCH)
            [places] = ((words > 0) | (cosines > _UNRELATED)).nonzero()
            return dict(zip(places.tolist(), scores[places].tolist(), strict=True))

        return blended

    def close(self) -> None:
        self._cache.close()

    def _embed(self, text: str) -> Vector:
        """A unit vector. Texts go one at a time: in a batch, quantisation would make each depend on the others."""
        ids = self._tokenizer.encode(text).ids
        feed = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "token_type_ids": [[0] * len(ids)]}
        output = self._session.run(None, {name: feed[name] for name in self._inputs})[0][0]
        return _unit(output.reshape(-1, output.shape[-1]).mean(axis=0, dtype="float32"))

    def _readable(self, text: str) -> str:
        text = encodable(text)
        return text if self._reads_chinese else in_english(text)


def _unit(vector: Vector) -> Vector:
    return vector / (float(vector @ vector) ** 0.5 or 1)


def locate(model: str) -> tuple[str, str]:
    """The paths of a model's tokenizer and weights. The hub is asked only for what was never downloaded."""
    folder = os.path.expanduser(model)
    local = os.path.isdir(folder) or os.path.isabs(folder) or model.startswith(".")
    find = _in_folder if local else _on_hub
    tokenizer = find(folder, (_TOKENIZER,))
    weights = tokenizer and find(folder, _WEIGHTS)
    if tokenizer and weights:
        return tokenizer, weights
    raise CapgraphError(f"found no {' or '.join(_WEIGHTS) if tokenizer else _TOKENIZER} in it")


def _in_folder(folder: str, names: tuple[str, ...]) -> str | None:
    return next(filter(os.path.isfile, (os.path.join(folder, name) for name in names)), None)


def _on_hub(repository: str, names: tuple[str, ...]) -> str | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    for name in names:
        with suppress(LocalEntryNotFoundError):
            return hf_hub_download(repository, name, local_files_only=True)
    for name in names:
        with suppress(RemoteEntryNotFoundError):
            return hf_hub_download(repository, name)
    return None


def _fingerprint(*paths: str) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:24]
