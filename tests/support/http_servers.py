"""MCP servers on the loopback interface: the official SDK's, and a small one behind OAuth."""

import asyncio
import base64
import hashlib
import json
import secrets
import socket
import sys
import threading
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx2
import uvicorn

from tests.support.project import InProcess
from tests.support.servers import definition, until


@asynccontextmanager
async def serving(app):
    """Serve an ASGI application in this loop, and give its origin."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
        task = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task


async def browse(url):
    """A user who opens the page and agrees."""
    async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as browser:
        await browser.get(url)


async def log_in(project, server, *, browser=browse, trust=True):
    """Run `capgraph login` in this process, with a user at the `browser`. Returns its error, which is empty if none."""
    with mock.patch("webbrowser.open", lambda url: asyncio.run(browser(url))):
        done = await asyncio.to_thread(InProcess(project.root).cli, "login", server, trust=trust)
    return done.stderr if done.returncode else ""


class GuardedServer(ThreadingHTTPServer):
    """A legacy MCP server that is its own authorisation server. Refresh tokens work once each.

    Tool `whoami` needs any token, and `admin` the scope of that name.
    `trouble` is a status, or the very bytes, with which every MCP request is answered.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/mcp"
        self.access, self.refresh, self.codes = {}, {}, {}
        self.sessions, self.grants, self.calls = set(), [], []
        self.registers, self.consents, self.trouble = True, True, None

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # a client may hang up in the middle of a reply
            super().handle_error(request, address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=None, **headers):
        data = b"" if body is None else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"content_type": "application/json", "content_length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)

    def route(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        fields = json.loads(body) if body.startswith("{") else dict(parse_qsl(body or url.query))
        name = url.path.removeprefix("/.well-known").split("/")[1].replace("-", "_")
        getattr(self, f"{self.command.lower()}_{name}", lambda fields: self.reply(405))(fields)

    do_GET = do_POST = do_DELETE = route

    def get_oauth_protected_resource(self, fields):
        server = self.server
        self.reply(200, {"resource": server.url, "authorization_servers": [server.origin], "scopes_supported": ["use"]})

    def get_oauth_authorization_server(self, fields):
        origin = self.server.origin
        metadata = {
            "issuer": origin,
            "authorization_endpoint": f"{origin}/authorize",
            "token_endpoint": f"{origin}/token",
        }
        if self.server.registers:
            metadata["registration_endpoint"] = f"{origin}/register"
        self.reply(
            200, {**metadata, "response_types_supported": ["code"], "code_challenge_methods_supported": ["S256"]}
        )

    def post_register(self, fields):
        self.reply(201, {**fields, "client_id": "registered", "token_endpoint_auth_method": "none"})

    def get_authorize(self, fields):
        self.server.codes[code := secrets.token_hex()] = fields
        outcome = {"code": code} if self.server.consents else {"error": "access_denied"}
        self.reply(302, location=f"{fields['redirect_uri']}?{urlencode({**outcome, 'state': fields['state']})}")

    def post_token(self, fields):
        server = self.server
        server.grants.append(fields)
        if fields["grant_type"] == "refresh_token":
            scope = server.refresh.pop(fields["refresh_token"], None)
        else:
            asked = server.codes.pop(fields["code"])
            proof = base64.urlsafe_b64encode(hashlib.sha256(fields["code_verifier"].encode()).digest()).rstrip(b"=")
            scope = asked.get("scope", "") if proof.decode() == asked["code_challenge"] else None
        if scope is None:
            return self.reply(400, {"error": "invalid_grant"})
        access, refresh = secrets.token_hex(), secrets.token_hex()
        server.access[access] = server.refresh[refresh] = scope
        tokens = {"access_token": access, "refresh_token": refresh, "scope": scope}
        return self.reply(200, {**tokens, "token_type": "Bearer", "expires_in": 3600})

    def post_mcp(self, message):
        server, method = self.server, message.get("method")
        scope = server.access.get(self.headers.get("authorization", "").removeprefix("Bearer "))
        if isinstance(server.trouble, bytes):
            return self.wfile.write(server.trouble)
        if server.trouble:
            return self.reply(server.trouble)
        if scope is None:
            return self.reply(401, www_authenticate="Bearer")
        session = self.headers.get("mcp-session-id")
        if method == "initialize":
            server.sessions.add(session := secrets.token_hex())
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
        elif session not in server.sessions:
            return self.reply(404 if session else 400)
        elif "id" not in message:
            return self.reply(202)
        elif method == "tools/list":
            result = {"tools": [definition("whoami"), definition("admin"), definition("broken", schema=5)]}
        elif message["params"]["name"] == "admin" and "admin" not in scope:
            return self.reply(403, www_authenticate='Bearer error="insufficient_scope", scope="admin"')
        else:
            server.calls.append(message["params"]["name"])
            result = {"content": [{"type": "text", "text": scope}]}
        return self.reply(200, {"jsonrpc": "2.0", "id": message["id"], "result": result}, mcp_session_id=session)
