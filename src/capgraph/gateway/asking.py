"""An approval as an elicitation, and which questions a client can be asked."""

from msgspec import json

from capgraph.core.ports import Approval, ApprovalRequest
from capgraph.core.text import escaped
from capgraph.core.tools import Json
from capgraph.mcp.vocabulary import mapping

DECLINE: Json = {"action": "decline"}
CANCEL: Json = {"action": "cancel"}

_SHOWN = 8_000


def can_ask(capabilities: Json, mode: object = "form") -> bool:
    """An empty `elicitation` stands for forms."""
    modes = capabilities.get("elicitation")
    return isinstance(modes, dict) and isinstance(mode, str) and (mode in modes or (mode == "form" and not modes))


def question(request: ApprovalRequest, *, may_remember: bool) -> Json:
    """To accept is to allow. No field is required, so a client may show it as a plain yes or no."""
    reasons = [f"{reason.action}: {reason.why}" for reason in request.decision.deciding]
    detail = request.preview or json.format(json.encode(request.arguments)).decode()
    text = "\n".join((f"Allow {request.tool}?", *reasons, "", detail))
    if len(text) > _SHOWN:
        text = f"{text[:_SHOWN]}\n[{len(text) - _SHOWN:,} more characters are not shown, and would be allowed too]"
    fields = {}
    if may_remember and request.suggested:
        rules = escaped(", ".join(map(str, request.suggested)))
        fields["remember"] = {
            "type": "boolean",
            "title": f"Allow {rules} for the rest of this session",
            "default": False,
        }
    return {
        "mode": "form",
        "message": escaped(text, keep="\n\t"),
        "requestedSchema": {"type": "object", "properties": fields},
    }


def approval(answer: Json, *, may_remember: bool) -> Approval:
    if answer.get("action") != "accept":
        return Approval(False, message="the user declined" if answer.get("action") == "decline" else "nobody answered")
    return Approval(True, remember=may_remember and mapping(answer.get("content")).get("remember") is True)
