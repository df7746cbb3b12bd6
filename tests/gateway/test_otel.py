import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from capgraph import Policy, Session
from capgraph.core.messages import ToolCall, ToolResult, Usage
from capgraph.events import AgentFinished, AgentStarted, CallFinished, CallStarted
from capgraph.integrations.otel import Spans
from tests.support.gateway import Posting, over_http
from tests.support.servers import entry


def recording():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


async def test_calls_and_decisions_are_spans_under_the_callers_own(project):
    provider, exporter = recording()
    async with Session(project, policy=Policy(allow=["Bash(echo *)"], deny=["Bash(rm *)"])) as session:
        session.listen(Spans(provider))
        agent = await session.agent()
        with provider.get_tracer("host").start_as_current_span("turn") as turn:
            await agent.call("Bash", "echo hunter2")
            await agent.call("Bash", "rm hunter2")
            await agent.call("Nothing", {})
    allowed, denied, unknown, _ = spans = exporter.get_finished_spans()
    assert allowed.name == "execute_tool Bash" and allowed.parent.span_id == turn.context.span_id
    assert allowed.attributes["gen_ai.operation.name"] == "execute_tool"
    assert allowed.attributes["capgraph.decision.verdict"] == "allow" and allowed.status.is_ok
    assert denied.attributes["capgraph.decision.rules"] == ("Bash(rm *)",) and not denied.status.is_ok
    assert [span.attributes["error.type"] for span in (denied, unknown)] == ["permission_denied", "rejected"]
    assert not any("hunter2" in span.to_json() for span in spans)


def test_agents_nest():
    provider, exporter = recording()
    listener, call = Spans(provider), ToolCall("1", "Read")
    for event in (
        AgentStarted("a", "main", "main"),
        AgentStarted("b", "Explore", "subagent", parent="a"),
        CallStarted("b", call),
        CallFinished("b", call, ToolResult()),
        AgentFinished("b", "limit", ""),
        AgentFinished("a", "done", "", usage=Usage(7, 3)),
    ):
        listener(event)
    read, child, main = exporter.get_finished_spans()
    assert (read.parent.span_id, child.parent.span_id) == (child.context.span_id, main.context.span_id)
    assert child.name == "invoke_agent Explore" and child.attributes["error.type"] == "limit"
    assert main.attributes["gen_ai.usage.input_tokens"] == 7


def parent(digit):
    return f"00-{digit * 32}-{digit * 16}-01"


async def test_the_gateway_exports_over_otlp_within_the_clients_trace(project, monkeypatch):
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    project.write(".mcp.json", {"mcpServers": {"wiki": entry()}})
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{collector.server_port}/v1/traces")
        monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        async with over_http(project, "--otel") as served, Posting(served.url) as client:
            await client.request("tools/call", name="wiki__echo", _meta={"traceparent": parent("a")})
            await client.post({"traceparent": parent("b")}, id=0, method="tools/call", params={"name": "wiki__echo"})
            for junk in (7, "00-junk"):
                await client.request("tools/call", name="wiki__echo", _meta={"traceparent": junk})
        collector.shutdown()
    spans = [span for export in received for span in export.resource_spans[0].scope_spans[0].spans]
    assert {span.name for span in spans} == {"execute_tool wiki__echo"}
    assert [span.parent_span_id.hex() for span in spans] == ["a" * 16, "b" * 16, "", ""]
    assert spans[0].trace_id.hex() == "a" * 32
