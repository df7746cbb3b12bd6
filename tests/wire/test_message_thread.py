import json
from itertools import pairwise

import pytest

from capgraph.core.messages import Answer, Prompt, Text, ToolResult
from capgraph.wire import tool_list
from capgraph.wire.formats import anthropic
from tests.support.images import image
from tests.support.model_rules import Rejected, read_request
from tests.support.models import Say, call
from tests.support.sdk_types import check_body
from tests.wire.world import KINDS, Talk, World, extends

ADD, ALPHA, ZETA = "mcp__cal__add", "mcp__cal__alpha", "mcp__cal__zeta"
EVERY_WAY = ["reference", "client-search", "append", "dispatch"]
PNG = image()


def talking(kind, **options):
    return Talk(kind, World(cal=["add", "alpha", "zeta"], db=["get"]), **options)


def with_add_loaded(kind):
    talk = talking(kind)
    talk.search(ADD)
    return talk, talk.use(ADD)


@pytest.mark.spec("R41", "R42")
@pytest.mark.parametrize("kind", ["reference", "client-search", "append"])
def test_a_deferred_tool_is_a_name_until_a_search_returns_it(kind):
    talk = talking(kind)
    first = talk.search(ADD)
    assert ADD in first.notices[0]
    assert f"Does {ADD}" not in first.text
    for later in (talk.use(ADD), talk.chat(), talk.chat()):
        assert ADD in later.schemas
        assert ZETA not in later.schemas
        assert later.notices == first.notices


@pytest.mark.parametrize("kind", EVERY_WAY)
def test_earlier_bytes_never_move(kind):
    talk, field = talking(kind), "input" if kind == "client-search" else "messages"
    requests = [talk.search(ZETA), talk.search(ALPHA), talk.chat()]
    for before, after in pairwise(requests):
        for key in ("tools", field):
            assert json.dumps(after.body[key]).startswith(json.dumps(before.body[key])[:-1])
        assert extends(before, after) == (kind != "append")
    assert talk.broke == (f"{ALPHA} was appended to tools[]" if kind == "append" else None)
    assert talk.thread.found == (ZETA, ALPHA)


@pytest.mark.parametrize("kind", EVERY_WAY)
def test_servers_that_join_and_leave_cost_only_a_notice(kind):
    talk, before = with_add_loaded(kind)
    talk.world.down.add("cal")
    talk.world.servers["new"] = {"tool": "text"}
    after = talk.chat()
    assert talk.broke is None
    assert extends(before, after)
    new, gone = after.notices[-1].split("No longer available")
    assert "mcp__new__tool" in new
    assert ADD in gone
    assert "mcp__db__get" not in after.notices[-1]


@pytest.mark.spec("R14")
@pytest.mark.parametrize("kind", ["reference", "client-search", "append"])
def test_a_denied_tool_does_not_stay_offered(kind):
    talk, _ = with_add_loaded(kind)
    talk.world.denied.add(ADD)
    assert f"Does {ADD}" not in talk.chat().text
    assert f"{ADD} was removed" in talk.broke


@pytest.mark.parametrize(("kind", "thinking"), [("reference", 0), ("reference-unbound", 2), ("client-search", 2)])
def test_a_changed_schema_costs_the_thinking_only_where_it_is_bound(kind, thinking):
    talk, _ = with_add_loaded(kind)
    talk.world.servers["cal"]["add"] = "title"
    request = talk.chat()
    assert talk.broke == f"the definition of {ADD} changed"
    assert "title" in request.schemas[ADD]["properties"]
    assert request.thinking == thinking
    assert talk.chat().thinking == thinking + 1


def test_in_dispatch_a_changed_schema_is_a_notice():
    talk, before = with_add_loaded("dispatch-bound")
    talk.world.servers["cal"]["add"] = "title"
    after = talk.chat()
    assert extends(before, after)
    assert '"title"' in after.notices[-1]


@pytest.mark.spec("R22")
@pytest.mark.parametrize("kind", EVERY_WAY)
def test_a_fork_repeats_its_parent_byte_for_byte(kind):
    talk, _ = with_add_loaded(kind)
    (spawn,) = talk.ask(call("Agent")).calls
    sent, fork = talk.request.raw, talk.thread.fork()
    fork.append(Answer(spawn.id, ToolResult.of("forked")))
    assert fork.prepare(talk.graph).body.startswith(sent[: -len("]}")])
    assert b"forked" not in talk.prepare().body


@pytest.mark.spec("R42")
@pytest.mark.parametrize("kind", EVERY_WAY)
def test_a_restored_thread_gives_the_same_bytes_even_before_its_server_is_back(kind):
    talk, before = with_add_loaded(kind)
    expected = talk.prepare()
    assert talk.restored().prepare(talk.graph) == expected
    talk.thread, talk.world.down = talk.restored(), {"cal"}
    assert extends(before, talk.chat())
    assert talk.thread.found == (ADD,)


def test_a_transcript_does_not_grow_with_the_catalogue():
    world = World(big=[f"tool{n}" for n in range(1000)], held=[f"tool{n}" for n in range(200)])
    world.resident = {"held"}
    talk = Talk("reference", world, system="Long. " * 2000)
    talk.search("mcp__big__tool7")
    talk.chat()
    assert sum(map(len, talk.lines)) < 2000


@pytest.mark.parametrize(
    ("changes", "cause"), [({"system": "Other."}, "system prompt changed"), ({"kind": "append"}, "model changed")]
)
def test_a_restored_thread_names_what_differs(changes, cause):
    talk, _ = with_add_loaded("reference")
    talk.thread = talk.restored(**changes)
    assert ADD in talk.chat().schemas
    assert cause in talk.broke


def test_bare_messages_of_another_model_can_be_restored():
    talk, _ = with_add_loaded("reference")
    talk.thread = talk.thread.restore(KINDS["reference-unbound"], "", talk.thread.messages)
    assert talk.chat().thinking == 0


@pytest.mark.parametrize("kind", EVERY_WAY)
def test_what_was_loaded_survives_compaction(kind):
    talk, _ = with_add_loaded(kind)
    talk.use(result=ToolResult.of("x" * 40_000))
    assert 10_000 < talk.thread.tokens < 11_500
    talk.thread.restart([Prompt((Text("So far."),))])
    assert talk.thread.tokens < 1000
    request = talk.chat()
    assert "compacted" in talk.broke
    assert ADD in request.schemas or f"Does {ADD}" in request.notices[0]
    assert ZETA in request.notices[-1]


def test_the_providers_count_replaces_the_estimate():
    talk = talking("append")
    talk.ask(Say("Hi.", input_tokens=5000, output_tokens=7))
    assert talk.thread.tokens == 5007


def test_the_cache_is_read_after_a_turn_too_long_for_the_lookback():
    talk = talking("reference")
    for times in (1, 15, 1, 30):
        talk.use(times=times)
        sent = talk.reply.usage.input
        talk.use()
        assert talk.reply.usage.cached == sent


@pytest.mark.parametrize("kind", EVERY_WAY)
def test_bodies_have_the_types_of_the_official_sdks(kind):
    talk, _ = with_add_loaded(kind)
    talk.use(result=ToolResult((Text("A chart."), PNG)))
    talk.use(result=ToolResult((PNG,), is_error=True), times=11)
    talk.thread.append(Prompt((PNG, Text("And this?"))))
    talk.chat()
    request = talk.chat()
    assert request.images == 13
    for each in talk.mock.requests:
        check_body(each.format, each.body)
    with pytest.raises(AssertionError):
        check_body(request.format, {**request.body, "tools": [{**request.body["tools"][0], "origin": "mcp"}]})


def test_text_that_is_not_unicode_does_not_stop_a_request():
    talk = talking("reference")
    talk.thread = talk.thread.fork()  # which records nothing
    talk.use(result=ToolResult.of("caf\udce9.txt"))
    assert talk.chat().result.text == "caf?.txt"


def test_extra_body_adds_and_removes_fields():
    body = talking("append", max_tokens=5, extra_body={"temperature": 0, "stream": False}).chat().body
    assert (body["temperature"], body["max_completion_tokens"], "stream_options" in body) == (0, 5, False)


def test_a_quiet_turn_projects_no_tool_and_writes_no_old_message(monkeypatch):
    talk, _ = with_add_loaded("reference")
    for _ in range(5):
        talk.use()
    written = []
    monkeypatch.setattr(tool_list, "definition", None)
    monkeypatch.setattr(anthropic, "write_reply", lambda _, reply, __: written.append(reply) or [])
    talk.prepare()
    assert written == [talk.reply]


def _edit_an_old_result(body):
    body["messages"][4]["content"][0]["content"][0]["text"] = "Trimmed."


@pytest.mark.parametrize(
    ("fault", "refusal"),
    [
        (lambda body: body["tools"].pop(), "not found in available tools"),
        (lambda body: body["tools"][-1].update(cache_control={"type": "ephemeral"}), "cannot be set"),
        (lambda body: body.update(tools=body["tools"][-1:]), "all tools are deferred"),
        (lambda body: body["tools"][-1].update(description="New."), "bound to a different"),
        (lambda body: body["system"][0].update(text="New."), "bound to a different"),
        (lambda body: body["messages"][3]["content"].pop(0), "bound to a different"),
        (_edit_an_old_result, "bound to a different"),
        (lambda body: body["messages"][2]["content"][0]["content"].append({"type": "text", "text": "a"}), "mixed"),
        (lambda body: body["messages"][2]["content"].reverse(), "must come before"),
        (lambda body: body["messages"].pop(), "without a result"),
        (lambda body: body["tools"][0].update(name="a.b"), "illegal tool name"),
        (lambda body: body["tools"][0]["input_schema"].update(anyOf=[{}]), "top level"),
    ],
)
def test_the_mock_is_strict(fault, refusal):
    talk, _ = with_add_loaded("reference")
    talk.use()
    body = talk.use().body
    fault(body)
    with pytest.raises(Rejected, match=refusal):
        read_request("anthropic", json.dumps(body).encode())
