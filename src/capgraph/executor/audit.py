"""The audit log: a JSON line for each decision, written before anything runs, and one more when a run ends."""

import os
import re
import time
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, Literal

from msgspec import DecodeError, Raw, json

from capgraph.core.ports import Approval, ToolError
from capgraph.core.redaction import Redactor
from capgraph.core.rules import Decision, Reason
from capgraph.core.text import encodable
from capgraph.core.tools import Json
from capgraph.policy.context import AgentContext
from capgraph.system.files import Journal, locked
from capgraph.system.reading import versioned_lines

VERSION = 1

AuditOutcome = Literal["allowed", "pending", "refused", "unanswered", "rejected", "cancelled", "succeeded", "failed"]
"""`rejected` never came to a decision: no such tool, or bad input. The last two follow an `allowed` line."""

_MOST_REASONS = 100
_WRITER_SECONDS = 0.1
"""How long `prune` waits for a writer that opened the old log just before it was replaced."""
_LONGEST_NAME = 200
_LONGEST_TEXT = 4_000
_MOST_ITEMS = 200
_DEEPEST = 16


class AuditLog:
    def __init__(self, path: str) -> None:
        self.path = path
        self._journal = Journal(path)
        self._reason = lru_cache(maxsize=256)(self._redacted)  # most calls repeat an earlier call's reasons

    def record(
        self,
        outcome: AuditOutcome,
        context: AgentContext,
        *,
        session: str,
        agent_id: str | None = None,
        conversation: str | None = None,
        call_id: str,
        tool: str,
        arguments: object = None,
        decision: Decision | None = None,
        detail: str | None = None,
        approval: str | None = None,
        answer: Approval | None = None,
        host: str | None = None,
    ) -> None:
        """Raises `ToolError` when the line cannot be written, which must stop a call that has not run."""
        entry: Json = {
            "version": VERSION,
            "time": time.time_ns() // 1_000_000 / 1_000,
            "session": session,
            "agent": context.definition.name,
            "agent_id": agent_id,
            "conversation": conversation,
            "principal": context.principal.name if context.principal else None,
            "host": host,
            "call": encodable(call_id[:_LONGEST_NAME]),
            "tool": encodable(tool[:_LONGEST_NAME]),
            "outcome": outcome,
        }
        if arguments is not None:
            entry["input"] = self._redactor.value(_abridged(arguments))
        if decision:
            reasons = decision.reasons if len(decision.reasons) <= _MOST_REASONS else decision.deciding[:_MOST_REASONS]
            entry.update(mode=context.mode, verdict=decision.verdict, reasons=[*map(self._reason, reasons)])
        if approval:
            entry["approval"] = approval
        if answer:
            by = answer.by or "approver"
            entry["approved_by" if answer.allowed else "denied_by"] = encodable(by[:_LONGEST_NAME])
        if detail:
            entry["detail"] = self._text(detail)
        try:
            self._journal.append(json.encode(entry))
        except OSError as error:
            cause = f"the audit log {self.path} cannot be written: {error.strerror or error}"
            raise ToolError(f"Refused, because {cause}. The user can move it with XDG_STATE_HOME.") from None

    def entries(self) -> Iterator[Json]:
        """What has been logged, less any line that a crash tore."""
        return versioned_lines(self.path, Json, VERSION)

    def prune(self, before: float) -> int:
        """Drop the lines older than that time, and return their number. Other processes may go on appending."""
        if not os.path.exists(self.path):
            return 0
        dropped, kept = 0, f"{self.path}.pruned"
        with locked(f"{self.path}.lock"), open(self.path, "rb") as old:
            with open(kept, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as new:
                for line in old:
                    if not line.endswith(b"\n"):  # a line that is still being written
                        old.seek(-len(line), os.SEEK_CUR)
                        break
                    dropped += (is_old := _time_of(line) < before)
                    new.write(b"" if is_old else line)
            os.replace(kept, self.path)
            time.sleep(_WRITER_SECONDS)
            for line in old:
                self._journal.append(line.removesuffix(b"\n"))
        return dropped

    def close(self) -> None:
        self._journal.close()

    def _redacted(self, reason: Reason) -> Raw:
        fields = reason.as_json()
        masked = {name: self._text(text) for name in ("action", "why", "rule") if (text := fields[name])}
        return Raw(json.encode(fields | masked))

    def _text(self, text: str) -> str:
        return self._redactor.text(_abridged(text))

    @cached_property
    def _redactor(self) -> Redactor:
        return Redactor(os.environ)


def _abridged(value: object, depth: int = 0) -> Any:
    """A copy of a JSON value that is small enough to log."""
    if isinstance(value, str):
        if len(value) <= _LONGEST_TEXT:
            return value
        # The cut falls between words where it can, since half of a secret would not be recognised.
        end = re.sub(r"\S*\Z", "", value[_LONGEST_TEXT - 300 : _LONGEST_TEXT])
        return f"{value[: _LONGEST_TEXT - 300]}{end} … [{len(value)} characters in all]"
    if value is None or isinstance(value, (int, float)):
        return value
    if isinstance(value, dict) and depth < _DEEPEST:
        return {_abridged(str(key)): _abridged(item, depth + 1) for key, item in islice(value.items(), _MOST_ITEMS)}
    if isinstance(value, (list, tuple)) and depth < _DEEPEST:
        return [_abridged(item, depth + 1) for item in value[:_MOST_ITEMS]]
    return f"[{type(value).__name__}]"


def _time_of(line: bytes) -> float:
    """A line that cannot be read counts as new, and stays."""
    try:
        return float(json.decode(line)["time"])
    except (DecodeError, ValueError, LookupError, TypeError):
        return float("inf")
