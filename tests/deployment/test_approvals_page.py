"""The approvals page in Chromium. With SCREENSHOTS set to a folder, it saves what it shows there."""

import os

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.components import need
from tests.support.gateway import Posting, audit_lines, over_http, text_of
from tests.support.http_servers import serving
from tests.support.servers import ServerLog, entry

pytestmark = pytest.mark.deployment

HOSTILE = {
    "title": "<img src=x onerror=\"document.title='run'\">",
    "to": "gpj.\u202eexe",
    "body": "x" * 300,
    "n": 2**60 + 1,
}


async def blank(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/html")]})
        await send({"type": "http.response.body", "body": b"<p>Another origin"})


async def save(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        await page.screenshot(path=f"{folder}/{name}.png", full_page=True)


async def test_an_approver_signs_in_and_answers_by_keyboard(project, issuer, tmp_path):
    log = ServerLog(tmp_path / "log")
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(["echo", "publish"], log=log)}})
    project.permissions(ask=["mcp__wiki__publish"])
    project.write("capgraph.toml", issuer.settings())
    async with (
        over_http(project, "--tool-search", "off", port=issuer.port) as served,
        Posting(served.url, token=issuer.token("ada")) as ada,
        Posting(served.url, token=issuer.token("cy")) as cy,
        serving(blank) as elsewhere,
        async_playwright() as driver,
    ):
        chromium = await driver.chromium.launch(executable_path=need("chromium"))
        page = await chromium.new_page(viewport={"width": 390, "height": 740})
        faults, address, keys = [], served.url.replace("/mcp", "/approvals"), page.keyboard
        page.on("pageerror", lambda error: faults.append(error))
        expect.set_options(timeout=20_000)
        await page.goto(address + "/")
        await page.get_by_label("Access token").fill(issuer.token("ada"))
        await keys.press("Enter")
        await expect(page.get_by_role("status")).to_contain_text("not among gateway.approvers")
        await save(page, "sign-in")
        await page.get_by_role("button", name="company account").press("Enter")
        await page.get_by_label("Account").fill("cy")
        await keys.press("Enter")
        await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
        assert page.url == address

        await ada.call("wiki__publish", **HOSTILE)
        await ada.call("wiki__publish", page="Pricing")
        await cy.call("wiki__publish", page="Mine")
        cards = page.get_by_role("article")
        await expect(cards).to_have_count(3)
        shown = await cards.first.inner_text()
        for part in (
            "ada@example.com wants to use mcp__wiki__publish",
            "<img src=x",
            "\\u202e",
            str(2**60 + 1),
            ".claude/settings.json:",
        ):
            assert part in shown
        assert await page.evaluate("document.documentElement.scrollWidth") <= 390
        await expect(cards.last.get_by_role("button", name="Allow once")).to_be_disabled()
        await save(page, "phone")
        await page.set_viewport_size({"width": 1100, "height": 800})
        await page.emulate_media(color_scheme="dark")
        await save(page, "desktop")

        await page.get_by_role("heading", level=1).focus()
        for key in ("Tab", "Tab", "Tab"):  # sign out, the note, deny
            await keys.press(key)
            if await page.evaluate("document.activeElement.tagName") == "INPUT":
                await keys.type("not that one")
        await keys.press("Enter")
        await expect(cards).to_have_count(2)
        for key in ("Enter", "Tab", "Tab", "Tab", "Enter"):  # a repeated Enter answers nothing
            await keys.press(key)
        await expect(page.get_by_role("status")).to_have_text("Allowed mcp__wiki__publish.")
        await expect(page).to_have_title("(1) Approvals · capgraph")

        assert "not approved by cy: not that one" in text_of(await ada.call("wiki__publish", **HOSTILE))
        assert [(await ada.call("wiki__publish", page="Pricing"))["isError"] for _ in range(2)] == [False, True]

        [waiting] = [each for each in project.json("approvals")["approvals"] if each["principal"] == "ada"]
        await page.goto(elsewhere)
        script = """([url, token]) => fetch(url, {
            method: "POST", body: "{}", headers: {"content-type": "application/json", authorization: `Bearer ${token}`},
        }).then(() => "sent", () => "blocked")"""
        assert await page.evaluate(script, [f"{address}/{waiting['id']}/allow", issuer.token("cy")]) == "blocked"
        await page.set_content(f'<iframe src="{address}"></iframe>')
        await expect(page.frame_locator("iframe").get_by_role("heading", name="Approvals")).to_have_count(0)
        await chromium.close()
    assert not faults and log.calls == ["publish"] and waiting in project.json("approvals")["approvals"]
    assert [line["approved_by"] for line in audit_lines(project) if line["outcome"] == "allowed"] == ["cy"]
