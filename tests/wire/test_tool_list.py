import json

import pytest

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.graph import ToolGraph
from capgraph.core.settings import ModelSettings, SearchSettings
from capgraph.core.tools import ToolInfo, ToolSpec
from capgraph.wire.message_thread import Thread
from capgraph.wire.models import resolve_model
from capgraph.wire.schemas import fit_schema
from capgraph.wire.tool_list import tools_json
from tests.support.components import shared
from tests.support.model_rules import read_request
from tests.support.models import FORMATS
from tests.wire.world import KINDS, Talk, World, model_of, spec


@pytest.mark.parametrize("folder", ["mcp-tools", "livemcpbench", "metatool"])
def test_every_real_schema_is_legal_in_each_format(folder):
    lines = map(json.loads, shared("data", "tool-search", folder, "tools.jsonl").read_bytes().splitlines())
    specs = (
        ToolSpec(f"t{n}", tool["description"] or "", fit_schema(tool["inputSchema"])) for n, tool in enumerate(lines)
    )
    graph = ToolGraph(resident=tuple(ToolInfo(spec=each, origin="mcp") for each in specs))
    for format in FORMATS:
        request = read_request(format, Thread(model_of(format, "any"), "").prepare(graph).body)
        assert len(request.tools) == len(graph.resident) > 100


@pytest.mark.spec("R43")
@pytest.mark.parametrize("format", FORMATS)
def test_nothing_but_the_spec_is_projected(format):
    plain = ToolInfo(spec=spec("a"), origin="mcp")
    rich = ToolInfo(spec=spec("a"), origin="mcp", server="s", raw_name="r", access="reads", passthrough={"title": "t"})
    assert tools_json(ToolGraph(resident=(rich,)), format) == tools_json(ToolGraph(resident=(plain,)), format)


@pytest.mark.spec("R08")
@pytest.mark.parametrize("kind", KINDS)
def test_a_server_never_moves_a_byte_of_the_builtins(kind):
    model, world = KINDS[kind], World(aaa=["x"], zzz=["y"])
    world.resident = {"aaa"}
    alone = tools_json(World().graph(model), model.format)
    assert tools_json(world.graph(model, ["mcp__zzz__y"]), model.format).startswith(alone[:-1] + b",")


@pytest.mark.spec("R44")
def test_the_cache_goes_by_content_and_keeps_no_marker():
    def projected(tool, **where):
        return json.loads(tools_json(ToolGraph(**dict.fromkeys(where, (tool,)), deferral="reference"), "anthropic"))[0]

    tool = ToolInfo(spec=spec("same"))
    assert "cache_control" in projected(tool, resident=True)
    assert set(projected(tool, found=True)) == {"name", "description", "input_schema", "defer_loading"}
    assert len(projected(ToolInfo(spec=tool.spec, origin="mcp"), resident=True)) == 3
    assert "other" in projected(ToolInfo(spec=spec("same", "other")), found=True)["input_schema"]["properties"]


@pytest.mark.parametrize("kind", KINDS)
def test_tools_json_is_what_a_thread_sends(kind):
    talk = Talk(kind, World(cal=["add"]))
    for _ in range(2):
        assert b'"tools":' + tools_json(talk.graph, KINDS[kind].format) + b"," in talk.prepare().body
        talk.search("mcp__cal__add")


@pytest.mark.spec("R40")
@pytest.mark.parametrize(
    ("provider", "id", "deferral", "binds"),
    [
        (None, None, "reference", True),
        (None, "claude-opus-5-5", "reference", True),
        (None, "claude-fable-5-2", "reference", True),
        (None, "claude-sonnet-5", "reference", False),
        (None, "claude-haiku-4-5-20251001", "reference", False),
        (None, "claude-sonnet-4-20250514", "append", False),
        (None, "claude-3-5-haiku-latest", "append", False),
        (None, "claude-novel-9", "append", True),
        ("anthropic", "some-gateway-model", "append", False),
        ("openai-chat", "claude-opus-5-5", "append", True),
        (None, "gpt-5.4", "client-search", False),
        (None, "gpt-6.1-sol", "client-search", False),
        (None, "gpt-5.4-nano", "append", False),
        (None, "gpt-5.2", "append", False),
        ("openai", None, "append", False),
        ("openai-chat", "gpt-5.4", "append", False),
    ],
)
def test_provider_and_id_decide_and_the_base_url_does_not(provider, id, deferral, binds):
    for url in (None, "http://localhost:1"):
        abilities = resolve_model(ModelSettings(provider=provider, id=id, base_url=url), SearchSettings()).abilities
        assert (abilities.deferral, abilities.binds_thinking) == (deferral, binds)


def test_config_overrides_the_table():
    settings = ModelSettings(
        aliases={"fast": "mine-1"}, abilities={"mine-*": {"deferral": "reference", "max_output": 9}}
    )
    model = resolve_model(settings, SearchSettings(), id="fast")
    assert (model.id, model.abilities.deferral, model.abilities.max_output) == ("mine-1", "reference", 9)
    assert resolve_model(settings, SearchSettings(), id="fast", format="openai-chat").abilities.deferral == "append"
    assert resolve_model(settings, SearchSettings(dispatch=True), id="fast").abilities.deferral == "dispatch"


@pytest.mark.parametrize(
    ("fields", "problem"), [({"deferal": "x"}, "did you mean deferral"), ({"deferral": "x"}, "'x'")]
)
def test_a_bad_override_is_named(fields, problem):
    with pytest.raises(CapgraphError, match=problem):
        model_of("anthropic", "any", **fields)
