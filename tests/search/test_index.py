import json
import os
import random

import pytest

from capgraph.core.tools import ToolInfo, ToolSpec
from capgraph.search.english import stem
from capgraph.search.index import Index
from tests.search.catalog import TOOLS, ids, many, tool
from tests.support.components import shared

INDEX = Index(TOOLS)


def search(query, limit=5):
    return ids(INDEX.search(query, limit))


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("mcp__slack__search", "slack/search"),
        ("slack__search", "slack/search"),
        ("slack/search", "slack/search"),
        (" `GIT_LOG` ", "git/git_log"),
        ("places.nearby", "Google Maps/places.nearby"),
        ("places_nearby", "Google Maps/places.nearby"),
        ("I need mcp__sky__get_forecast to send a message by email", "sky/get_forecast"),
        ("list pull request", "github/listPullRequests"),
        ("PRs", "github/listPullRequests"),
        ("creating issues", "github/create_issue"),
        ("delete folder", "fs/remove_directory"),
        ("wether", "sky/get_forecast"),
        ("direcotry", "fs/remove_directory"),
        ("forec", "sky/get_forecast"),
        ("cafe", "Google Maps/places.nearby"),
        ("ｗｅａｔｈｅｒ", "sky/get_forecast"),
        ("timestamp", "slack/send_message"),
        ("明天北京的天气怎么样", "sky/get_forecast"),
        ("在slack发消息", "slack/send_message"),
        ("余票", "rail/tickets"),
        ("train", "rail/tickets"),
    ],
)
def test_the_best_match(query, first):
    assert search(query)[0] == first


def test_an_exact_name_beats_any_score():
    tools = [tool("a", "fetch_fetch", "fetch " * 20), tool("fetch", "get"), tool("b", "Fetch"), tool("c", "fetch")]
    assert ids(Index(tools).search("fetch")) == ["c/fetch", "b/Fetch", "fetch/get", "a/fetch_fetch"]


def test_a_name_made_of_stop_words_is_found():
    assert ids(Index([*TOOLS, tool("x", "about")]).search("about")) == ["x/about"]


@pytest.mark.spec("R06")
def test_a_server_is_not_read_from_the_shape_of_a_name():
    bare = ToolInfo(spec=ToolSpec("lookup", "", {}), origin="mcp", server="crm", raw_name="lookup")
    assert Index([*TOOLS, bare]).search("crm") == [bare]


@pytest.mark.parametrize("query", ["git", "Git", "mcp__git", "mcp__git__*"])
def test_a_server_name_gives_its_tools_first(query):
    assert set(search(query)[:2]) == {"git/git_log", "git/status"}


@pytest.mark.parametrize(
    ("query", "selected"),
    [
        ("select:mcp__sky__get_forecast,git_log", ["sky/get_forecast", "git/git_log"]),
        ('Select: ["git_log", "nothing", "mcp__git__git_log"]', ["git/git_log"]),
        ("select:mcp__fs__read mcp__git__status", ["fs/read", "git/status"]),
        ("select:search", ["github/search", "slack/search"]),
        ("select:git_lo", []),
        ("select:", []),
    ],
)
def test_select_gives_only_what_it_names(query, selected):
    assert search(query) == selected


def test_select_is_not_cut_short_by_the_limit():
    assert INDEX.search("select:" + ",".join(tool.name for tool in TOOLS), 5) == list(TOOLS)


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("+slack send message", ["slack/send_message", "slack/search"]),
        ("+slack +channel", ["slack/send_message"]),
        ("+GitHub +pull_requests", ["github/listPullRequests"]),
        ("+天气 city", ["sky/get_forecast"]),
        ("+jira create issue", []),
        ("+folder", []),
        ("+timestamp", []),
        ("+the weather +8", ["sky/get_forecast"]),
    ],
)
def test_required_words(query, found):
    assert search(query) == found


@pytest.mark.parametrize("query", ["", " ", "+", "the of", "zzzzqq", "?!", "\ud800"])
def test_nothing_is_better_than_anything(query):
    assert search(query) == []


def test_equal_tools_keep_their_order():
    tools = [tool(name, "ping") for name in "dcba"]
    assert Index(tools).search("ping it", 3) == tools[:3]


@pytest.mark.parametrize(
    "forms",
    [
        "create creates created creating creation",
        "query queries queried",
        "translate translation translator",
        "summarize summarise summarization",
        "run runs running",
        "branch branches",
        "deploy deploys deployment",
        "process processes processing",
        "add adds added adding",
        "use uses used using",
        "note notes",
        "status statuses",
    ],
)
def test_the_forms_of_a_word_share_a_stem(forms):
    assert len(set(map(stem, forms.split()))) == 1


@pytest.mark.parametrize("pair", ["news new", "notion not", "docker dock", "string str", "user use", "state stat"])
def test_different_words_do_not(pair):
    assert len(set(map(stem, pair.split()))) == 2


def test_odd_schemas_and_huge_texts_are_indexed():
    odd = [
        ToolInfo(spec=ToolSpec("one", "x" * 1_000_000, {"properties": [1]})),
        ToolInfo(spec=ToolSpec("two", "", {"properties": {"a": True, "b": {"enum": [1, "teal"], "description": 2}}})),
    ]
    assert Index(odd).search("teal " + "y" * 1_000_000) == odd[1:]


def test_building_in_steps_gives_the_same_index():
    tools = (*many(100), *TOOLS)
    stepped = Index(tools)
    assert stepped.advance(7)
    assert stepped.search("send job 7") == Index(tools).search("send job 7")
    assert not stepped.advance(7)


def test_any_query_gives_distinct_tools_and_a_longer_list_only_adds():
    rng = random.Random(5)
    pieces = [
        "+",
        "+",
        " ",
        " ",
        " ",
        "git",
        "send",
        "Message",
        "_",
        "天气",
        "é",
        "'s",
        "\0",
        ",",
        "mcp__",
        "١",
        "ß",
        "ー",
    ]
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 500))):
        query = "".join(rng.choices(pieces, k=rng.randint(1, 8)))
        found = search(query, 8)
        assert len(set(found)) == len(found) <= 8, query
        assert search(query, 3) == found[:3], query


def real(name, file):
    return [json.loads(line) for line in shared("data", "tool-search", name, file).read_bytes().splitlines()]


@pytest.mark.parametrize(("name", "floor"), [("mcp-tools", 70), ("livemcpbench", 66), ("metatool", 62)])
def test_real_catalogues(name, floor):
    rows = real(name, "tools.jsonl")
    tools = [tool(r["server"], r["name"], r["description"], **r["inputSchema"].get("properties", {})) for r in rows]
    index, queries = Index(tools), real(name, "queries.jsonl")[:1000]
    hits = sum(not set(query["relevant"]).isdisjoint(ids(index.search(query["query"]))) for query in queries)
    assert 100 * hits / len(queries) >= floor
    for each in tools:
        assert index.search(each.name)[0].name == each.name
        assert index.search(each.raw_name)[0].raw_name == each.raw_name
