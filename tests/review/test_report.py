"""The report as a file, and as a page in a real Chromium."""

import json
import re

import pytest

from tests.support import crowds
from tests.support.components import need
from tests.support.project import Project
from tests.support.servers import definition, entry

pytestmark = pytest.mark.slow

ACTIVE = "document.getElementById(document.activeElement.getAttribute('aria-activedescendant'))"


@pytest.fixture(scope="module")
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=need("chromium"))
        page = chromium.new_page()  # one for all tests: a renderer takes longer to start than a test to run
        page.set_default_timeout(20_000)
        yield page
        chromium.close()


@pytest.fixture(scope="module")
def reports():
    return {}


@pytest.fixture
def visit(page, reports, tmp_path):
    """Open the report of a kind of project. It must raise no error and ask for nothing but itself."""
    page.set_viewport_size({"width": 1280, "height": 800})
    page.emulate_media(color_scheme="light")
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: faults.append(message.text),
        "request": lambda request: request.is_navigation_request() or faults.append(request.url),
    }
    for listener in listeners.items():
        page.on(*listener)

    def open_report(kind, address=""):
        if kind not in reports:
            kind(project := Project(tmp_path / "shop"))
            reports[kind] = tmp_path / "report.html"
            assert project.cli("report", "--offline", "-o", reports[kind]).returncode == 0
        page.goto("about:blank")
        page.goto(reports[kind].as_uri() + address)
        return page

    open_report.faults = faults
    yield open_report
    for listener in listeners.items():
        page.remove_listener(*listener)
    assert faults == []


def tools_shown(page):
    return page.locator("#grid [role=rowheader] code").all_inner_texts()


def cursor(page):
    """The heading of the active cell's row, and what a screen reader calls the cell."""
    return page.evaluate(f"[{ACTIVE}.parentNode.firstChild.innerText, {ACTIVE}.ariaLabel ?? {ACTIVE}.innerText]")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_the_keyboard_alone_reaches_a_trail_with_its_rule_place_and_remedy(visit):
    page = visit(crowds.team)
    press(page, "/", *"purge", "Enter")
    assert cursor(page) == ["purge", "Removed"]
    assert page.evaluate(f"getComputedStyle({ACTIVE}).outlineStyle") == "solid"
    press(page, "ArrowRight", "Enter")
    assert page.inner_text(".verdict") == "Removed for dba"
    assert page.locator(".stops dd").all_inner_texts() == [
        "mcp__wiki__purge",
        "capgraph.toml:3",
        "remove or narrow that deny rule; then add mcp__wiki__purge to the agent's tools (.claude/agents/dba.md:4)",
    ]
    press(page, "Escape", "ArrowUp", "Enter")
    assert page.locator(".verdict").count() == 0 and tools_shown(page) == []
    assert page.get_attribute("#grid-body [role=rowheader]", "aria-expanded") == "false"
    page.focus("#tab-matrix")
    press(page, "ArrowLeft")
    assert "Wrte" in page.inner_text("#findings") and "capgraph.toml:5" in page.inner_text("#findings")


def test_the_flow_and_the_filters_follow_the_chosen_agent(visit):
    page = visit(crowds.team)
    page.select_option("#agent", "dba")
    assert "as background" in page.inner_text("#launch") and "recorded" in page.inner_text("#facts")
    assert page.locator(".stage b").all_inner_texts()[-3:] == ["1", "3", "3"]
    for control, expected in (("Deny rules", ["purge"]), ("Own servers", ["query", "drop"]), ("refused", ["drop"])):
        page.click(f"button:has-text('{control}')")
        assert tools_shown(page) == expected
        page.click("#clear")
    page.click("#differing")
    assert "Write" in tools_shown(page) and "Read" not in tools_shown(page)
    page.click("#grid [role=rowheader][title=Write]")
    assert "add Write to the agent's tools" in page.inner_text(".stops")
    page.fill("#search", "no such thing")
    assert page.is_visible("#no-match")


def test_cost_and_delegation_lead_back_to_the_matrix(visit):
    page = visit(crowds.team)
    page.fill("#search", "wiki find")
    tokens = page.inner_text("#cell-2-1")
    page.click("#tab-cost")
    assert page.locator("#cost tr:has-text('wiki') td").all_inner_texts()[:3] == ["1", "0", tokens]
    page.click("#tab-delegation")
    lead = page.locator(".delegator:has(summary bdi:text-is('lead'))")
    assert "if run as the main thread" in lead.locator("summary").inner_text()
    assert lead.locator("tr:has(th:has-text('dba')) .names").inner_text() == "mcp__db__query"
    lead.get_by_text("mcp__db__query").click()
    assert cursor(page) == ["query", "Loaded"] and page.inner_text(".verdict") == "Loaded for dba"


def test_dark_and_narrow_keep_the_shapes_and_the_chosen_cell_in_view(visit):
    page = visit(crowds.team)
    paper = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(paper)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(paper) != light
    page.click("#theme")
    assert page.evaluate(paper) == light
    shapes = page.locator("#states .mark").evaluate_all(
        "marks => marks.map(getComputedStyle).map(s => [s.clipPath, s.scale, s.backgroundImage == 'none'].join())"
    )
    assert len(set(shapes)) == 4

    page.set_viewport_size({"width": 360, "height": 700})
    page.focus("#grid")
    press(page, "Control+End", "Enter")
    cell, sheet = page.locator("#grid .active").bounding_box(), page.locator("#inspector").bounding_box()
    assert cell["y"] >= 0 and cell["y"] + cell["height"] <= sheet["y"] and cell["x"] + cell["width"] <= 361
    for tab in ("matrix", "cost", "delegation", "findings"):
        page.click(f"#tab-{tab}")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_every_view_has_an_address(visit):
    page = visit(crowds.team)
    page.select_option("#agent", "reader")
    press(page, "/", *"wiki find", "Enter", "Enter")
    assert page.inner_text(".verdict") == "Visible, refused for reader"
    page.click("#tab-cost")
    page.reload()
    assert page.is_visible("#cost")
    page.go_back()
    page.reload()
    assert (page.inner_text(".verdict"), tools_shown(page)) == ("Visible, refused for reader", ["find"])
    page.go_back(), page.go_back()
    assert (page.input_value("#agent"), page.input_value("#search")) == ("reader", "")
    assert "Write" in tools_shown(visit(crowds.team, "#agent=gone&tool=%&states=x&tab=none"))


def test_a_trail_goes_on_to_the_call_and_a_remedy_names_every_obstacle(visit):
    notes = visit(crowds.guarded, "#agent=reviewer&tool=Bash").inner_text("#inspector")
    assert all(part in notes for part in ("refuses Bash(git push *)", "read-only", "reviewer.md:4", "not confined"))
    remedy = visit(crowds.guarded, "#agent=reviewer&tool=Write").inner_text(".stops")
    assert "add Write to the agent's tools; then take readOnly off the agent (.claude/agents/reviewer.md:4)" in remedy
    for tool, state in (("commit", "Visible, refused"), ("add", "Visible, refused"), ("log", "Loaded")):
        page = visit(crowds.guarded, f"#agent=fixer&tool=mcp__git__{tool}")
        assert page.inner_text(".verdict") == f"{state} for fixer"
        assert ("never callable" in page.inner_text("#inspector")) == (tool != "log")
    page.click("#tab-delegation")
    assert page.inner_text(".delegator tr:has(th:has-text('fixer')) .number") == "2"


def test_search_takes_rules_plurals_and_servers_that_have_no_tools(visit):
    page = visit(crowds.guarded)
    for query, expected in (
        ("mcp__git__*", {"log", "commit", "add"}),
        ("write files", {"Write"}),
        ("Bash(ls)", {"Bash"}),
    ):
        page.fill("#search", query)
        assert expected <= set(tools_shown(page)) and "Read" not in tools_shown(page)
    for query in ("tracker", "mcp__tracker__*", "mcp__tracker__find"):
        page.fill("#search", query)
        assert page.is_hidden("#no-match") and "snapshot" in page.inner_text("#inspector")


def test_print_has_every_tool_and_a_phone_every_column(visit):
    page = visit(crowds.team)
    total = int(page.inner_text("#shown").split()[0])
    page.set_viewport_size({"width": 390, "height": 400})
    page.click("#grid-body .group")
    page.emulate_media(media="print")
    page.wait_for_selector("#grid [role=rowheader][title=Write]")
    assert len(tools_shown(page)) == total
    page.emulate_media(media="screen")
    for tab in ("cost", "delegation"):
        page.click(f"#tab-{tab}")
        page.wait_for_selector(f"#{tab} td")
        assert page.locator(f"#{tab} td").evaluate_all(
            "all => all.every(td => td.getBoundingClientRect().right <= 390)"
        )


def test_it_says_when_and_how_it_was_made(project, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "86400")
    html = Project(project.root).cli("report", "--headless", "--deny", "Bash(rm *)", "-o", "-", trust=False).stdout
    assert "Made 1970-01-02 00:00 UTC by `capgraph report --headless --deny 'Bash(rm *)'`" in html


def test_a_crowd_stays_small_and_only_what_is_in_view_is_drawn(visit, reports):
    page = visit(crowds.crowd)
    assert reports[crowds.crowd].stat().st_size < 600_000
    page.fill("#search", "查询")
    assert page.inner_text("#shown").startswith("3,000 of ")
    assert page.get_attribute("#grid", "aria-rowcount") == "3101"
    press(page, "Enter", "Control+End", "Enter")
    assert page.inner_text(".verdict") == "Visible, refused for Plan"
    assert page.locator("#grid [role=row]").count() < 50
    page.locator("#grid").evaluate("grid => { grid.scrollTop = 0 }")
    page.wait_for_selector("#cell-1-0")
    assert cursor(page)[0].startswith("查询_99_")  # scrolled out of view, and still there for a screen reader


def test_untrusted_text_stays_text(visit):
    page = visit(crowds.hostile)
    assert "\\u202e" in page.inner_text("#server") and "<!--<script>" in page.inner_text("#server")
    page.select_option("#server", "plain")
    assert set(crowds.HOSTILE[:3]) < set(tools_shown(page))
    for row in range(len(crowds.HOSTILE)):
        page.click(f"#cell-{row + 2}-2")
        assert not re.search("[\x1b\u202e\u200b]", page.text_content("#inspector"))
    page.select_option("#agent", "odd")
    for tab in ("cost", "delegation", "findings", "matrix"):
        page.click(f"#tab-{tab}")
        assert page.evaluate("document.documentElement.scrollWidth") <= 1280
    assert page.title() == "shop · capgraph report"
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


def test_the_policy_stops_requests_and_markup(visit):
    page = visit(crowds.team)
    fetched = page.evaluate("fetch('data:,x').then(() => 'fetched', () => 'blocked')")
    parsed = page.evaluate("() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.name } }")
    assert (fetched, parsed) == ("blocked", "TypeError")
    assert any("default-src 'none'" in fault for fault in visit.faults)
    visit.faults.clear()


def test_it_holds_no_secret_and_no_private_path(project, home, tmp_path):
    secret, pasted = "s3cr3t-Value-0042", "ghp_pasted1234567890"
    tools = [definition("find", f"Searches {project.root}/docs and {home}/notes with {secret}.")]
    servers = {"wiki": entry(tools) | {"env": {"API_KEY": secret}}, "gone": {"command": f"{home}/bin/gone"}}
    project.write(".mcp.json", {"mcpServers": servers})
    project.agent("caller", tools=[f"Bash(curl -H 'Authorization: Bearer {pasted}' *)"])
    outside = tmp_path / "elsewhere.json"
    outside.write_text(json.dumps({"permissions": {"deny": ["Write"]}}))
    html = Project(project.root).cli("report", "--settings", outside, "-o", "-").stdout
    assert "Searches ./docs and ~/notes with ***." in html
    assert "Bearer ***" in html and "elsewhere.json:1" in html
    assert [text for text in (secret, pasted, str(home), str(tmp_path)) if text in html] == []


def test_a_file_that_cannot_be_written_is_named(project):
    path = project.write("file") / "report.html"
    done = Project(project.root).cli("report", "-o", path)
    assert done.returncode == 2 and f"Cannot write {path}" in done.stderr
