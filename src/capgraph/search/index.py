"""Finding tools: names first, then a server's tools, then whatever the words match best."""

import heapq
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct

from capgraph.core.graph import plain_name
from capgraph.core.tools import ToolInfo
from capgraph.search.lexical import Lexicon
from capgraph.search.terms import own_name, spellings

Blend = Callable[[Mapping[int, float]], Mapping[int, float]]
"""Takes the lexical scores, by each tool's place in the index, and gives the scores to rank by."""

MAX_QUERY = 2_000
"""Free text past this many characters is not read."""

_SELECT = re.compile(r"select\s*[:：](.*)", re.IGNORECASE | re.DOTALL)
_SEPARATOR = re.compile(r"[,，、\n]|\s(?=mcp__)")
_REQUIRED = re.compile(r"(?<!\S)\+([^\W\d]\S*|\d+[^\W\d]\S*)")
_JOINT = re.compile(r"(?=(__|[/.:]))")
_QUOTES = "\"'`“”‘’"


class Query(Struct, frozen=True):
    """Either `select:a,b`, or free text in which `+word` is required."""

    text: str = ""
    required: tuple[str, ...] = ()
    selected: tuple[str, ...] = ()


def parse_query(query: str) -> Query:
    query = bare(query)
    if selection := _SELECT.match(query):
        names = map(bare, _SEPARATOR.split(selection[1].strip().strip("[]")))
        return Query(selected=tuple(dict.fromkeys(filter(None, names))))
    text = query[:MAX_QUERY]
    return Query(text, tuple(_REQUIRED.findall(text)))


def bare(text: str) -> str:
    """Without the quotes that models like to put round a name."""
    return text.strip().strip(_QUOTES).strip()


class Index:
    """A search index of a fixed sequence of tools.

    Making one costs nothing. The first search builds it, unless `advance` has done so a little at a time.
    """

    def __init__(self, tools: Sequence[ToolInfo]) -> None:
        self.tools = tuple(tools)
        self._lexicon = Lexicon()
        # Tuples, since this many lists would set off a full garbage collection in the middle of a build.
        self._by_name: dict[str, tuple[int, ...]] = {}
        self._by_server: dict[str, list[int]] = defaultdict(list)

    def advance(self, count: int) -> bool:
        """Index up to `count` more tools, and say whether any are left."""
        done, by_name = self._lexicon.size, self._by_name
        self._lexicon.add(tools := self.tools[done : done + count])
        for place, tool in enumerate(tools, done):
            own, full, here = own_name(tool).casefold(), tool.spec.name.casefold(), (place,)
            by_name[own] = by_name.get(own, ()) + here
            by_name[full] = by_name.get(full, ()) + here
            if not (own.isascii() and own.isidentifier()) and (plain := plain_name(own)) != own:
                by_name[plain] = by_name.get(plain, ()) + here
            if server := _server_key(tool.server or ""):
                self._by_server[server].append(place)
        return self._lexicon.size < len(self.tools)

    def search(
        self, query: str, limit: int = 5, *, blend: Blend | None = None, present: Container[str] = ()
    ) -> list[ToolInfo]:
        """The best matches, best first. In a `select:` the limit applies to each name, so none is left out.

        `present` names tools that need no finding, so that `select:Read` does not bring some server's `read`.
        """
        self.advance(len(self.tools))
        parsed = parse_query(query)
        if parsed.selected:
            wanted = [name for name in parsed.selected if name not in present]
            return list({tool.name: tool for name in wanted for tool in self.named(name)[:limit]}.values())
        return [self.tools[place] for place in self._rank(parsed, limit, blend)]

    def named(self, name: str) -> list[ToolInfo]:
        """The tools that a name stands for: one for a full name, and perhaps several for one without its prefix."""
        self.advance(len(self.tools))
        places = next(filter(None, self._called(name)), ())
        return [self.tools[place] for place in places]

    def _rank(self, query: Query, limit: int, blend: Blend | None) -> list[int]:
        lexical = self._lexicon.scores(query.text)
        scores = blend(lexical) if blend else lexical
        required = [self._lexicon.having(word) for word in query.required if spellings(word)]
        eligible = set.intersection(*required) if required else None
        ranked: dict[int, None] = {}
        for tier in (*self._pinned(query.text), scores):
            places = tier if eligible is None else eligible.intersection(tier)
            candidates = scores if places is scores else {place: scores.get(place, 0) for place in places}
            ranked.update(dict.fromkeys(_best(candidates, limit)))
        return list(ranked)[:limit]

    def _pinned(self, text: str) -> Iterator[Collection[int]]:
        """The groups of tools that go ahead of any score, in order."""
        yield from self._called(text)
        yield self._by_server.get(_server_key(text), ())
        identifiers = [bare(word) for word in re.split(r"[\s,]+", text) if "__" in word]
        yield [place for word in identifiers for place in self._spelled(word)]

    def _called(self, name: str) -> Iterator[Sequence[int]]:
        """The tools with this full name, then those with it as their own name, then those with another form of it."""
        places = self._spelled(name)
        yield [place for place in places if self.tools[place].name == name]
        yield [place for place in places if own_name(self.tools[place]) == name]
        yield places

    def _spelled(self, name: str) -> list[int]:
        """The tools that a name may mean in any case: `mcp__git__log`, `git__log`, `git/log`, `git.log` or `log`."""
        name = name.casefold()
        places = {*self._by_name.get(name, ()), *self._by_name.get(f"mcp__{name}", ())}
        for joint in _JOINT.finditer(name[:MAX_QUERY]):
            server, own = name[: joint.start()], name[joint.end(1) :]
            for place in self._by_name.get(own, ()):
                if (self.tools[place].server or "").casefold() in (server, server.removeprefix("mcp__")):
                    places.add(place)
        return sorted(places)


def _best(scores: Mapping[int, float], limit: int) -> list[int]:
    """The places with the highest scores. Between equals, the earlier tool wins."""
    lowest = min(heapq.nlargest(limit, scores.values()), default=math.inf)
    leaders = sorted([place for place, score in scores.items() if score >= lowest])
    return sorted(leaders, key=scores.__getitem__, reverse=True)[:limit]


@lru_cache(maxsize=1_024)
def _server_key(name: str) -> str:
    """The same for `Google Maps`, `google-maps` and `mcp__google_maps__*`."""
    return re.sub(r"[\W_]+", "", name.casefold().removeprefix("mcp__"))
