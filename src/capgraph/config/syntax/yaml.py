"""Real YAML, for the few frontmatter values that are nested. Scalars stay text, and no tag is ever acted on."""

from collections.abc import Iterator

import yaml

from capgraph.config.syntax.nodes import Malformed, Node, check_depth, check_length
from capgraph.core.text import encodable

MAX_VALUES = 10_000


def parse_yaml(text: str, first_line: int) -> Node:
    check_length(text, first_line)
    builder = _Builder(yaml.parse(text, yaml.SafeLoader), first_line)
    try:
        first = next((event for event in builder.events if isinstance(event, yaml.NodeEvent)), None)
        node = builder.node(first, 0) if first else Node(None, first_line)
        if any(isinstance(event, yaml.NodeEvent) for event in builder.events):
            raise Malformed("not valid YAML: there is a second document", first_line, "remove it")
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or "a bad character"
        line = first_line + (mark.line if mark else 0)
        raise Malformed(f"not valid YAML: {problem}", line, "check the indentation and the quotes") from None
    return node


class _Builder:
    def __init__(self, events: Iterator[yaml.Event], first_line: int) -> None:
        self.events = events
        self.first_line = first_line
        self.anchors: dict[str | None, Node] = {}
        self.values = 0

    def node(self, event: yaml.Event, depth: int) -> Node:
        line = self.first_line + (event.start_mark.line if event.start_mark else 0)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise Malformed(f"not valid YAML: *{event.anchor} names no anchor", line, "put it in quotes")
            self.count_copy(self.anchors[event.anchor], depth, line)
            return self.anchors[event.anchor]
        self.count(depth, line)
        if isinstance(event, yaml.ScalarEvent):
            is_null = event.style is None and event.value in ("", "~", "null")
            node = Node(None if is_null else encodable(event.value), line)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(self.children(depth), line)
        else:
            node = Node(tuple(_pairs(self.children(depth))), line)
        if anchor := getattr(event, "anchor", None):
            self.anchors[anchor] = node
        return node

    def children(self, depth: int) -> list[Node]:
        nodes = []
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            nodes.append(self.node(event, depth + 1))
        return nodes

    def count(self, depth: int, line: int) -> None:
        check_depth(depth, line)
        self.values += 1
        if self.values > MAX_VALUES:
            raise Malformed(f"the YAML expands past the limit of {MAX_VALUES:,} values", line, "use fewer aliases")

    def count_copy(self, node: Node, depth: int, line: int) -> None:
        """An alias costs what a copy would, because whoever reads the tree walks it as one."""
        self.count(depth, line)
        for child in node.value if isinstance(node.value, list) else [value for _, value in node.entries]:
            self.count_copy(child, depth + 1, line)


def _pairs(nodes: list[Node]) -> Iterator[tuple[str, Node]]:
    pairs = [(str(key.value), Node(value.value, key.line)) for key, value in zip(nodes[::2], nodes[1::2], strict=True)]
    own = {key for key, _ in pairs}
    for key, value in pairs:
        if key == "<<":
            yield from (pair for table in value.items for pair in table.entries if pair[0] not in own)
        else:
            yield key, value
