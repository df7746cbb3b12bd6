"""Agents, model requests and calls as OpenTelemetry spans, under the GenAI conventions: `session.listen(Spans())`."""

import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from capgraph.core.diagnostics import MissingExtra
from capgraph.core.events import (
    AgentFinished,
    AgentStarted,
    CallFinished,
    CallPaused,
    CallStarted,
    Compacted,
    Event,
    Replied,
    RequestFailed,
    RequestInfo,
)
from capgraph.core.rules import Decision
from capgraph.core.version import __version__

try:
    from opentelemetry import trace
except ImportError:
    raise MissingExtra("otel", "Tracing") from None

__all__ = ["Spans"]


class Spans:
    """A listener that makes a span of each agent, model request and call. Without a provider, the global one.

    Inputs, results and the text of commands may hold secrets, so no span carries them.
    """

    def __init__(self, provider: trace.TracerProvider | None = None) -> None:
        self._tracer = trace.get_tracer("capgraph", __version__, provider)
        self._open: dict[tuple[str | None, str | None], trace.Span] = {}

    def __call__(self, event: Event) -> None:
        match event:
            case AgentStarted():
                about = {"gen_ai.agent.name": event.name, "capgraph.role": event.role}
                self._open[event.agent, None] = self._start("invoke_agent", event.name, event, event.parent, about)
            case Replied(request=RequestInfo() as request):
                self._request(event, request, {"gen_ai.response.finish_reasons": [event.reply.stop]})
            case Compacted(request=RequestInfo() as request):
                self._request(event, request, {"capgraph.compaction": True})
            case RequestFailed():
                self._request(event, event.request, {}, error="provider_error")
            case CallStarted(call=call):
                name = call.name[:128]
                about = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call.id, "gen_ai.tool.type": "function"}
                self._open[event.agent, call.id] = self._start("execute_tool", name, event, event.agent, about)
            case CallFinished() if span := self._open.pop((event.agent, event.call.id), None):
                if event.decision:
                    _describe(span, event.decision)
                _end(span, _error_of(event))
            case CallPaused() if span := self._open.pop((event.agent, event.call.id), None):
                span.set_attribute("capgraph.decision.verdict", "ask")
                span.end()
            case AgentFinished() if span := self._open.pop((event.agent, None), None):
                span.set_attribute("gen_ai.usage.input_tokens", event.usage.input)
                span.set_attribute("gen_ai.usage.output_tokens", event.usage.output)
                _end(span, None if event.outcome in ("done", "paused") else event.outcome)

    def around_call(self, agent: str, call_id: str) -> AbstractContextManager[object]:
        """The call's span is the current one while its tool runs, so that the tool's own spans fall under it."""
        span = self._open.get((agent, call_id))
        return trace.use_span(span, record_exception=False, set_status_on_exception=False) if span else nullcontext()

    def _request(self, event: Event, request: RequestInfo, about: dict[str, Any], error: str | None = None) -> None:
        """A request is reported when it ends, so its span starts in the past."""
        about |= {"gen_ai.provider.name": request.provider, "gen_ai.request.model": request.model}
        if request.usage.input or not error:
            about |= {
                "gen_ai.usage.input_tokens": request.usage.input,
                "gen_ai.usage.output_tokens": request.usage.output,
                "gen_ai.usage.cache_read.input_tokens": request.usage.cached,
                "gen_ai.usage.cache_creation.input_tokens": request.usage.cache_written,
            }
        if request.usage.estimated_cost_usd is not None:
            about["capgraph.estimated_cost_usd"] = request.usage.estimated_cost_usd
        started = time.time_ns() - int(request.seconds * 1e9)
        _end(self._start("chat", request.model, event, event.agent, about, started), error)

    def _start(
        self, operation: str, name: str, event: Event, parent: str | None, about: dict[str, Any], at: int | None = None
    ) -> trace.Span:
        above = self._open.get((parent, None))
        return self._tracer.start_span(
            f"{operation} {name}",
            context=trace.set_span_in_context(above) if above else None,
            kind=trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            attributes={"gen_ai.operation.name": operation, "gen_ai.agent.id": event.agent, **about},
            start_time=at,
        )


def _describe(span: trace.Span, decision: Decision) -> None:
    rules = [reason.rule for reason in decision.deciding if reason.rule]
    span.set_attribute("capgraph.decision.verdict", decision.verdict)
    if rules:
        span.set_attribute("capgraph.decision.rules", [rule.text for rule in rules])
        span.set_attribute("capgraph.decision.sources", [str(rule.source or "") for rule in rules])


def _error_of(event: CallFinished) -> str | None:
    if not event.result.is_error:
        return None
    if event.decision is None:
        return "rejected"
    return "tool_error" if event.decision.verdict == "allow" else "permission_denied"


def _end(span: trace.Span, error: str | None) -> None:
    if error:
        span.set_attribute("error.type", error)
        span.set_status(trace.StatusCode.ERROR)
    span.end()
