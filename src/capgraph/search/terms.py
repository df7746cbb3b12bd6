"""From a tool or a query to terms: identifiers are split, English is stemmed, and unspaced scripts are cut in pairs."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import islice, pairwise

from capgraph.core.tools import ToolInfo
from capgraph.search.chinese import gloss
from capgraph.search.english import ABBREVIATIONS, STOP_WORDS, SYNONYMS, WEAK_WORDS, stem

_MAX_TEXT = 4_000
_MAX_ITEMS = 50

_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"[{_UNSPACED}]+|[^\W_{_UNSPACED}]{{1,64}}")
_PART = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_ACCENT = re.compile("[\u0300-\u036f]")
_CONTRACTION = re.compile(r"['’](?<=[a-zA-Z].)(?:s|m|d|t|re|ve|ll)\b")

# The weights of a query's terms, where a word as it was written weighs 1.
_CORRECTED = 0.6
_EXPANDED = 0.6
_FRAGMENT = 0.5
_WEAK = 0.4


def own_name(tool: ToolInfo) -> str:
    """The name without its server's prefix."""
    return tool.raw_name or tool.spec.name


def fields_of(tool: ToolInfo) -> tuple[str, str, str, str]:
    """Name, server, description and parameters. Each is cut short, so that no definition can make indexing slow."""
    properties, texts = tool.spec.input_schema.get("properties"), []
    for name, schema in islice(properties.items(), _MAX_ITEMS) if isinstance(properties, dict) else ():
        texts.append(name)
        if isinstance(schema, dict):
            if isinstance(about := schema.get("description"), str):
                texts.append(about)
            if isinstance(choices := schema.get("enum"), list):
                texts += [each for each in choices[:_MAX_ITEMS] if isinstance(each, str)]
    server, description = tool.server or "", tool.spec.description
    return own_name(tool)[:_MAX_TEXT], server[:_MAX_TEXT], description[:_MAX_TEXT], " ".join(texts)[:_MAX_TEXT]


def sentences(tool: ToolInfo) -> list[tuple[str, float]]:
    """Texts to embed, with weights. Their mean vector ranks better than that of any one of them.

    The server is left to the lexical score: its name would draw all of its tools together.
    """
    name, server, description, _ = fields_of(tool)
    name = " ".join(part for word in words(name) for part in ([word] if is_unspaced(word) else parts(word)))
    return [(f"{name}: {description or server}", 1), (description or name, 1), (name, 0.5)]


def words(text: str) -> list[str]:
    """The runs of letters and digits, in their own case but without accents."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text)))
    return _WORD.findall(_CONTRACTION.sub("", text))


def is_unspaced(word: str) -> bool:
    """Whether a result of `words` is Chinese, Japanese or Korean, and so may be a whole sentence."""
    return "\u3040" <= word[0] <= "\ud7af"


def parts(word: str) -> list[str]:
    """`getHTTPStatus` as get, http and status. Unspaced text as each pair of neighbours."""
    if is_unspaced(word):
        return [first + second for first, second in pairwise(word)] or [word]
    return [part.lower() for part in _PART.findall(word)] if word.isascii() else [word.casefold()]


def plain_words(word: str) -> list[str]:
    """The lower-case words within one result of `words`, with the English of any Chinese."""
    if word.isascii() and word.isalpha() and word[1:].islower():  # most words, and they need no splitting
        return [] if (word := word.lower()) in STOP_WORDS else [word]
    if is_unspaced(word):
        pieces = parts(word) + " ".join(gloss(word)).split()
    elif len(pieces := parts(word)) > 1:
        pieces.append(word.lower())  # GitHub is also asked for as github
    return [piece for piece in pieces if piece not in STOP_WORDS]


def weighted_terms(query: str, corrections: Callable[[str], Iterable[str]]) -> dict[str, float]:
    """The terms of a query, each with how much it says about what is wanted."""
    weights: dict[str, float] = {}
    for word in words(query):
        for term, weight in _weigh(word, corrections):
            weights[term] = max(weights.get(term, 0), weight * (_WEAK if term in _weak_terms() else 1))
    return weights


def _weigh(word: str, corrections: Callable[[str], Iterable[str]]) -> Iterator[tuple[str, float]]:
    whole = word.casefold()
    for plain in plain_words(word):
        translated = is_unspaced(word) and plain.isascii()
        yield stem(plain), 1 if translated or plain == whole else _FRAGMENT
        if plain == whole and plain.isascii() and plain.isalpha():
            yield from ((term, _CORRECTED) for term in corrections(plain))
    yield from ((stem(each), _EXPANDED) for each in ABBREVIATIONS.get(whole, "").split())


def spellings(required: str) -> list[list[str]]:
    """The ways in which a tool can have a required word, each as the terms that it must have together."""
    written = words(required)
    ways = (
        ["".join(written).casefold()],
        [part for word in written for part in parts(word)],
        " ".join(meaning for word in written for meaning in gloss(word) or [word.casefold()]).split(),
    )
    return [found for way in ways if (found := [stem(word) for word in way if word not in STOP_WORDS])]


@cache
def _weak_terms() -> frozenset[str]:
    return frozenset(map(stem, WEAK_WORDS))


@cache
def synonyms() -> Mapping[str, frozenset[str]]:
    related: dict[str, frozenset[str]] = {}
    for line in SYNONYMS.splitlines():
        group = frozenset(map(stem, line.split()))
        for term in group:
            related[term] = related.get(term, frozenset()) | group - {term}
    return related
