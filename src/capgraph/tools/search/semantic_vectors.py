"""Ranking by meaning: the vectors of an index's tools, and their blend with its lexical scores."""

import json
from collections.abc import Mapping

import numpy as np

from capgraph.core.text import encodable
from capgraph.core.tools import ToolInfo
from capgraph.search.chinese import in_english
from capgraph.search.fields import sentences
from capgraph.search.index import MAX_QUERY, Blend
from capgraph.system.vector_cache import VectorCache
from capgraph.tools.search.semantic_model import Embedder, Vector, unit

_LEXICAL_SHARE = 0.3
_FAIR_MATCH = 4
"""About the lexical score of two telling words. A best match that is weaker gets less than half of the share."""
_UNRELATED = 0.2
"""Every text is a little like every other. Below this cosine, a tool needs a matching word to be a result."""


class Vectors:
    def __init__(self, files: tuple[str, str]) -> None:
        self._embedder = Embedder(*files)
        self._cache = VectorCache(self._embedder.fingerprint)

    def of_tool(self, tool: ToolInfo) -> bytes:
        texts = [(self._readable(text), weight) for text, weight in sentences(tool)]
        content = json.dumps(texts)
        vector = self._cache.get(content)
        if vector is None:
            total = np.sum([weight * self._embedder.embed(text) for text, weight in texts], axis=0)
            vector = unit(total).astype("<f2").tobytes()
            self._cache.put(content, vector)
        return vector

    def stack(self, rows: list[bytes]) -> Vector:
        return np.frombuffer(b"".join(rows), dtype="<f2").reshape(len(rows), -1).astype(np.float32)

    def blend(self, matrix: Vector, query: str) -> Blend:
        cosines = matrix @ self._embedder.embed(self._readable(query[:MAX_QUERY]))

        def blended(lexical: Mapping[int, float]) -> Mapping[int, float]:
            words = np.zeros_like(cosines)
            words[list(lexical)] = list(lexical.values())
            scores = (1 - _LEXICAL_SHARE) * cosines + _LEXICAL_SHARE * words / (words.max() + _FAIR_MATCH)
            places = np.flatnonzero((words > 0) | (cosines > _UNRELATED))
            return dict(zip(places.tolist(), scores[places].tolist(), strict=True))

        return blended

    def close(self) -> None:
        self._cache.close()

    def _readable(self, text: str) -> str:
        text = encodable(text)
        return text if self._embedder.reads_chinese else in_english(text)
