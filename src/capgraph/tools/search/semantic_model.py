"""A sentence embedding model in ONNX form, from the Hugging Face hub or from a folder."""

import hashlib
import os
from contextlib import suppress

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tokenizers import Tokenizer, Truncation

from capgraph.core.diagnostics import CapgraphError

Vector = NDArray[np.float32]

_TOKENIZER = "tokenizer.json"
_WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx")
"""The layouts that exporters use, the smaller weights first."""
_MAX_TOKENS = 128


class Embedder:
    def __init__(self, tokenizer: str, weights: str) -> None:
        self.fingerprint = _fingerprint(tokenizer, weights)
        editable = Tokenizer.from_file(tokenizer)
        editable.padding, editable.truncation = None, Truncation(max_length=_MAX_TOKENS)
        self._tokenizer = editable.compile()
        self.reads_chinese = self._knows("删除数据库")

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # background work must leave the other cores alone
        options.log_severity_level = 4
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        self._inputs = [node.name for node in self._session.get_inputs()]

    def embed(self, text: str) -> Vector:
        """A unit vector. Texts go one at a time: in a batch, quantisation would make each depend on the others."""
        ids = np.array([self._tokenizer.encode(text).ids], dtype=np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        output = self._session.run(None, {name: feed[name] for name in self._inputs})[0][0]
        return unit(np.atleast_2d(output).mean(axis=0, dtype=np.float32))

    def _knows(self, text: str) -> bool:
        return "".join(self._tokenizer.decode(self._tokenizer.encode(text).ids).split()) == text


def unit(vector: Vector) -> Vector:
    return vector / np.float32(np.linalg.norm(vector) or 1)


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
