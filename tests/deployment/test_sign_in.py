"""Sign-in and token exchange, against oidc-provider."""

import asyncio
import json
import re
import time
from subprocess import PIPE

import httpx2
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.gateway import LEGACY, Posting, audit_lines, over_http, text_of
from tests.support.http_servers import serving
from tests.support.project import Project
from tests.support.servers import definition, entry, until

pytestmark = pytest.mark.deployment

PLAIN = ("--tool-search", "off")


def claims_of(token):
    return jwt.decode(token, options={"verify_signature": False})


@pytest.fixture
def wiki(project, issuer):
    project.write(".mcp.json", {"mcpServers": {"wiki": entry(["echo", "publish"])}})
    project.permissions(allow=["mcp__wiki"])
    project.write("capgraph.toml", issuer.settings())


async def test_a_host_finds_the_issuer_and_signs_in_by_itself(project, issuer, wiki, tmp_path):
    """The host is another capgraph, whose login is the official SDK's."""
    host = Project(tmp_path / "host")
    host.write(".mcp.json", {"mcpServers": {"company": {"type": "http", "url": issuer.resource}}})
    async with (
        over_http(project, *PLAIN, port=issuer.port),
        httpx2.AsyncClient(follow_redirects=True, trust_env=False) as browser,
    ):
        login = await asyncio.create_subprocess_exec(
            *host.command("login", "company", "--no-browser"), stdout=PIPE, stderr=PIPE
        )
        said = (await login.stderr.readline()).decode()
        page = await browser.get(re.search(r"open: (\S+)", said)[1])
        await browser.get(page.url, params={"account": "ada"})
        assert b"".join(await login.communicate()) == b"Signed in to company.\n"
        done = await asyncio.to_thread(
            host.cli, "call", "--allow", "mcp__company", "mcp__company__wiki__echo", '{"text": "hi"}'
        )
    assert done.stdout.strip() == "hi"
    assert {line["principal"] for line in audit_lines(project)} == {"ada"}


async def test_which_tokens_pass_and_as_which_agent(project, issuer, wiki):
    good = issuer.token("ada")
    claims, kid = claims_of(good), {"kid": jwt.get_unverified_header(good)["kid"]}
    other_key = rsa.generate_private_key(65537, 2048)
    head, _, signature = good.split(".")

    def amended(**changes):
        return httpx2.get(
            f"{issuer.url}/test/amend", params={"token": good, "changes": json.dumps(changes)}, trust_env=False
        ).text

    refused = {
        "another issuer": (amended(iss="https://other.example"), 401),
        "no expiry": (amended(exp=None), 401),
        "no subject": (amended(sub=None), 401),
        "not yet valid": (amended(nbf=claims["exp"]), 401),
        "another audience": (issuer.token("ada", audience="https://other.example/mcp"), 401),
        "another key": (jwt.encode(claims, other_key, "RS256", kid), 401),
        "another algorithm": (jwt.encode(claims, "a" * 32, "HS256", kid), 401),
        "no signature": (jwt.encode(claims, None, "none"), 401),
        "other claims": (f"{head}.{issuer.token('cy').split('.')[1]}.{signature}", 401),
        "no token at all": ("a.b.c", 401),
        "no scope": (issuer.token("ada", scope="openid"), 403),
        "no group": (issuer.token("eve"), 403),
    }
    async with over_http(project, *PLAIN) as served, Posting(served.url, token=good, version=LEGACY) as ada:

        async def attempt(token):
            async with Posting(served.url, token=token) as client:
                return await client.post(id=1, method="tools/list")

        assert {why: (token, (await attempt(token)).status_code) for why, (token, _) in refused.items()} == refused
        assert (await attempt(amended(aud=["other", issuer.resource], scope=None, scp=["tools"]))).status_code == 200
        challenge = (await attempt(refused["no scope"][0])).headers["www-authenticate"]
        assert 'error="insufficient_scope"' in challenge and 'scope="tools"' in challenge

        assert set(await ada.tools()) == {"wiki__echo", "wiki__publish"}
        assert [tool["name"] for tool in (await attempt(issuer.token("bo"))).json()["result"]["tools"]] == [
            "wiki__echo"
        ]
        for account, status in (("ada", 200), ("cy", 404)):  # a session outlives its token, and is one person's
            headers = {"authorization": f"Bearer {issuer.token(account)}"}
            assert (await ada.post(headers, id=1, method="ping")).status_code == status

        brief = issuer.token("ada", seconds=3)
        assert (await attempt(brief)).status_code == 200
        await until(lambda: time.time() > claims_of(brief)["exp"])
        assert (await attempt(brief)).status_code == 401

        issuer.rotate()
        assert [(await attempt(token)).status_code for token in (issuer.token("ada"), good)] == [200, 401]
        last = issuer.token("ada")
        issuer.process.kill()
        assert (await attempt(last)).status_code == 200
    assert good not in served.said


async def test_an_issuer_that_calls_itself_something_else_is_not_believed(project, issuer, wiki):
    project.write("capgraph.toml", issuer.settings().replace(issuer.url, f"{issuer.url}/"))
    async with over_http(project) as served, Posting(served.url, token=issuer.token("ada")) as ada:
        assert (await ada.post(id=1, method="tools/list")).status_code == 503
        assert (await ada.http.get(served.url.replace("/mcp", "/health"))).json()["issuer"] == "unreachable"
        await served.says("it calls itself")


class Crm:
    """A server that opens a session for each connection, and notes the token of every request."""

    def __init__(self):
        self.tokens, self.ended, self.revoked = {}, [], set()

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        token, session = headers["authorization"].removeprefix("Bearer "), headers.get("mcp-session-id")
        message = json.loads((await receive())["body"] or "{}")
        method, who, status = message.get("method"), claims_of(token)["sub"], 200
        session = f"session-{len(self.tokens)}" if method == "initialize" else session
        if session:
            self.tokens.setdefault(session, set()).add(token)
        results = {
            "initialize": {
                "protocolVersion": LEGACY,
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "crm", "version": "1"},
            },
            "tools/list": {"tools": [definition("whoami"), definition("purge"), definition(f"only_{who}")]},
            "tools/call": {"content": [{"type": "text", "text": who}]},
        }
        reply = {"result": results[method]} if method in results else {"error": {"code": -32601, "message": "no"}}
        if token in self.revoked:
            status = 401
        elif scope["method"] == "DELETE":
            self.ended.append(session)
        elif "id" not in message:
            status = 202 if method else 405
        head = [(b"content-type", b"application/json"), *([(b"mcp-session-id", session.encode())] if session else [])]
        await send({"type": "http.response.start", "status": status, "headers": head})
        body = json.dumps({"jsonrpc": "2.0", "id": message.get("id"), **reply}).encode()
        await send({"type": "http.response.body", "body": body if status == 200 else b""})


async def test_each_person_reaches_a_server_with_their_own_token_over_their_own_session(project, issuer, monkeypatch):
    monkeypatch.setenv("CI_TOKEN", "a-token-of-some-length")
    crm, tokens = Crm(), {account: issuer.token(account) for account in ("ada", "bo", "dee")}
    async with serving(crm) as origin:
        settings = (
            issuer.settings("upstream_idle_seconds = 1") + '[gateway.tokens.cy]\nagent = "main"\nenv = "CI_TOKEN"\n'
        )
        server = f'[mcp.crm]\nurl = "{origin}/mcp"\noauth = {{ exchange = true, audience = "crm" }}\n'
        project.write("capgraph.toml", settings + server)
        project.permissions(allow=["mcp__crm"], deny=["mcp__crm__purge"])
        async with (
            over_http(project, *PLAIN) as served,
            Posting(served.url, token=tokens["ada"], version=LEGACY) as ada,
            Posting(served.url, token=tokens["bo"]) as bo,
            Posting(served.url, token=tokens["dee"]) as dee,
            Posting(served.url, token="a-token-of-some-length") as ci,
        ):
            assert not crm.tokens
            answers = await asyncio.gather(*(client.call("crm__whoami") for client in [ada, bo] * 20))
            assert [text_of(answer) for answer in answers] == ["ada", "bo"] * 20
            assert [set(await each.tools()) for each in (ada, bo)] == [
                {"crm__whoami", f"crm__only_{who}"} for who in ("ada", "bo")
            ]
            namesake = {"authorization": f"Bearer {issuer.token('cy')}"}
            assert "Rename that token" in (await bo.post(namesake, id=1, method="tools/list")).text
            assert not await dee.tools() and not await ci.tools()
            await served.says("got no token for you from the issuer: invalid_grant")

            crm.revoked.update(*crm.tokens.values())
            assert text_of(await ada.call("crm__whoami")) == "ada"
            crm.revoked.clear()

            await until(lambda: set(crm.ended) == set(crm.tokens))
            assert text_of(await bo.call("crm__whoami")) == "bo"
    for seen in crm.tokens.values():
        assert len({claims_of(token)["sub"] for token in seen}) == 1
        assert {claims_of(token)["aud"] for token in seen} == {"crm"} and not seen & set(tokens.values())
