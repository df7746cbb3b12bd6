"""Tracing for a command, which has no application around it to set a provider up."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from capgraph.core.diagnostics import CapgraphError, MissingExtra
from capgraph.core.tools import Json
from capgraph.integrations.otel import Spans

try:
    from opentelemetry import context
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise MissingExtra("otel", "Tracing") from None


@contextmanager
def exporting() -> Iterator[Spans]:
    """Spans go where the OTEL_* variables say."""
    kind = os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"
    if kind not in ("otlp", "console", "none"):
        raise CapgraphError(f"OTEL_TRACES_EXPORTER is {kind!r}. Choose from otlp, console, none.")
    provider = TracerProvider(resource=Resource.create({"service.name": os.getenv("OTEL_SERVICE_NAME", "capgraph")}))
    if kind != "none":
        exporter = OTLPSpanExporter() if kind == "otlp" else ConsoleSpanExporter(out=sys.stderr)
        provider.add_span_processor(BatchSpanProcessor(exporter))
    try:
        yield Spans(provider)
    finally:
        provider.shutdown()


@contextmanager
def continuing(meta: Json) -> Iterator[None]:
    """Spans that start in the block join the trace that a request's `_meta` names. A malformed id is ignored."""
    carrier = {key: value for key, value in meta.items() if isinstance(value, str)}
    token = context.attach(TraceContextTextMapPropagator().extract(carrier))
    try:
        yield
    finally:
        context.detach(token)
