"""What every driver is given: `with_NAME.py MODEL_URL TOOL_COUNT loaded|deferred`. Standard library only.

A driver runs one agent to its end, and prints how many tools ran. The first tool is never deferred.
"""

import sys

VERBS = ("list", "get", "create", "update", "delete", "search", "export", "archive", "merge", "assign")
NOUNS = ("invoice", "ticket", "branch", "customer", "dataset", "alert", "meeting", "document", "order", "cluster")
MAX_TURNS = 5_000


def arguments():
    """The model's URL, the tools' definitions, and whether to defer them."""
    url, count, state = sys.argv[1:]
    return url, [definition(number) for number in range(int(count))], state == "deferred"


def definition(number):
    """A name, a description, and a schema of about 600 bytes."""
    verb, noun = VERBS[number % 10], NOUNS[number // 10 % 10]
    window = {"since": {"type": "string"}, "until": {"type": "string"}}
    properties = {
        "id": {"type": "string", "description": f"Identifier of the {noun} in workspace {number:05}."},
        "limit": {"type": "integer", "minimum": 1, "maximum": 100, "description": "Most rows to return."},
        "state": {"type": "string", "enum": ["open", "closed", "all"], "description": "State filter."},
        "labels": {"type": "array", "items": {"type": "string"}, "description": "Labels that must match."},
        "window": {"type": "object", "description": "Time range, ISO 8601.", "properties": window},
    }
    return (
        f"{verb}_{noun}_{number:05}",
        f"{verb.title()} {noun} records in workspace w{number:05} and return a summary.",
        {"type": "object", "properties": properties, "required": ["id"], "additionalProperties": False},
    )


calls = []


async def work(*_, **__):
    """What every tool does."""
    calls.append(None)
    return "ok"
