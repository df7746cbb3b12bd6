"""An approval as an MCP elicitation, and the client's answer as an approval."""

from msgspec import json

from capgraph.core.json_values import as_dict
from capgraph.core.ports import Approval, ApprovalRequest
from capgraph.core.text import elided, escaped
from capgraph.core.tools import Json

_MAX_MESSAGE = 8_000
_SUMMARY_WIDTH = 200
_NARROWEST_VALUE = 40


def supports(capabilities: Json, mode: object = "form") -> bool:
    """Whether a client takes elicitations of this mode. An empty `elicitation` capability stands for forms."""
    modes = capabilities.get("elicitation")
    return isinstance(modes, dict) and isinstance(mode, str) and (mode in modes or (mode == "form" and not modes))


def question(request: ApprovalRequest, *, may_remember: bool) -> Json:
    """The approval form. The arguments come first, because Claude Code shows only two lines until expanded.

    `allow` is a required field, because Codex in full access auto-accepts a form that requires nothing.
    """
    summary, is_whole = _summary(request.arguments)
    reasons = [
        each.why if each.action == request.tool else f"{each.action}: {each.why}" for each in request.decision.deciding
    ]
    detail = request.preview or ("" if is_whole else json.format(json.encode(request.arguments)).decode())
    text = "\n".join((f"Allow {request.tool}({summary})?", f"Why it asks: {'; '.join(reasons)}", "", detail)).rstrip()
    if (excess := len(text) - _MAX_MESSAGE) > 0:
        text = f"{text[:_MAX_MESSAGE]}\n[{excess:,} more characters are not shown, and would be allowed too]"
    fields = {"allow": {"type": "boolean", "title": "Allow this call", "default": True}}
    if may_remember and request.suggested:
        title = f"Allow {escaped(', '.join(map(str, request.suggested)))} for the rest of this session"
        fields["remember"] = {"type": "boolean", "title": title, "default": False}
    return {
        "mode": "form",
        "message": escaped(text, keep="\n\t"),
        "requestedSchema": {"type": "object", "properties": fields, "required": ["allow"]},
    }


def _summary(arguments: Json) -> tuple[str, bool]:
    """The arguments on one line, and whether all fit. Short values come first, so a long value cannot hide them."""
    parts = sorted((f"{escaped(name)}: {json.encode(value).decode()}" for name, value in arguments.items()), key=len)
    if len(whole := ", ".join(parts)) <= _SUMMARY_WIDTH:
        return whole, True
    width = max(_SUMMARY_WIDTH // len(parts), _NARROWEST_VALUE)
    return elided(", ".join(elided(part, width) for part in parts), 2 * _SUMMARY_WIDTH), False


def approval(answer: Json, *, may_remember: bool, host: str | None) -> Approval | None:
    """None when no user is known to have answered. Codex declines by itself wherever it would not show a dialog."""
    action, content = answer.get("action"), as_dict(answer.get("content"))
    if action == "accept" and content.get("allow") is True:
        return Approval(True, remember=may_remember and content.get("remember") is True)
    if (action == "decline" and host != "codex") or (action == "accept" and content.get("allow") is False):
        return Approval(False, message="the user declined")
    return None
