"""The approvals page, and the JSON routes behind it.

The page's files are public and hold no data. Every route that reads or answers an approval takes a bearer token, which
a browser never sends by itself, and refuses any other origin. So no other page can drive it, nor frame it.
"""

from functools import cache
from importlib.resources import files
from typing import TypeVar
from urllib.parse import urlencode, urljoin, urlsplit

from msgspec import DecodeError, Struct, json, to_builtins

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.text import escaped
from capgraph.core.tools import Json
from capgraph.executor.approvals import as_pending
from capgraph.gateway.access import Access, Denied
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.listener import HttpError, Request
from capgraph.store.approvals import NotPending, StoredApproval

T = TypeVar("T")

_FILES = {"": ("index.html", "html"), "/page.css": ("page.css", "css"), "/page.js": ("page.js", "javascript")}
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "cross-origin-opener-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}
_MAX_BODY = 16_384


class _AnswerBody(Struct):
    message: str | None = None


class _SignInCode(Struct):
    code: str
    verifier: str


class ApprovalsPage:
    def __init__(self, gateway: Gateway, access: Access) -> None:
        self._gateway, self._access, self._store = gateway, access, gateway.runtime.store

    async def serve(self, request: Request) -> None:
        request.reply_headers.update(_HEADERS)
        route = request.path.removeprefix("/approvals")
        if route == "/":
            raise HttpError(308, "The page is at /approvals", {"location": "../approvals"})
        if request.method == "GET" and route in _FILES:
            name, kind = _FILES[route]
            return request.respond(200, _file(name), f"text/{kind}; charset=utf-8")
        if not self._is_same_origin(request):
            raise HttpError(403, "Approvals cannot be reached from another origin")
        match request.method, route.split("/")[1:]:
            case "GET", ["pending"]:
                result = await self._pending(await self._approver(request))
            case "POST", [id, "allow" | "deny" as verb]:
                approver = await self._approver(request)
                result = await self._answer(approver, id, verb == "allow", await _body(request, _AnswerBody))
            case "GET", ["sign-in"]:
                result = {"url": await self._sign_in_url()}
            case "POST", ["sign-in"]:
                result = await self._redeem(await _body(request, _SignInCode))
            case _:
                raise HttpError(404, "Use GET /approvals/pending, or POST /approvals/ID/allow or /approvals/ID/deny")
        return request.reply(200, result)

    def _is_same_origin(self, request: Request) -> bool:
        """A browser says so itself where it can. Otherwise any `Origin` must be the host that was asked."""
        if site := request.headers.get("sec-fetch-site"):
            return site in ("same-origin", "none")
        origin = request.headers.get("origin")
        return origin is None or origin.partition("://")[2] == request.headers.get("host")

    async def _approver(self, request: Request) -> str:
        if self._access.local_user:  # an agent runs as that user too
            raise Denied(403, "This gateway has no principals. Answer with `capgraph approvals`.")
        grant = await self._access.grant(request.headers.get("authorization", ""))
        if not (grant.principal and self._access.may_approve(grant)):
            raise Denied(403, "This account is not among gateway.approvers.")
        return grant.principal.name

    def _may_allow(self, approver: str, approval: StoredApproval) -> bool:
        """By default not one's own: the agent that made the call holds the same token."""
        return approval.principal != approver or self._gateway.settings.self_approval == "page"

    async def _pending(self, approver: str) -> Json:
        approvals = await self._store.run(self._store.approvals.pending)
        return {"principal": approver, "approvals": [self._shown(approver, each) for each in approvals]}

    def _shown(self, approver: str, approval: StoredApproval) -> Json:
        """In the texts, characters that could hide or reorder others are spelt out."""
        preview, account = approval.extra.get("preview"), approval.extra.get("account")
        return {
            **to_builtins(as_pending(approval)),
            "account": account and escaped(account),
            "reasons": [escaped(reason) for reason in approval.reasons],
            "sources": approval.extra.get("sources", []),
            "input_text": escaped(json.format(json.encode(approval.input)).decode(), keep="\n"),
            "preview": preview and escaped(preview, keep="\n\t"),
            "may_allow": self._may_allow(approver, approval),
        }

    async def _answer(self, approver: str, id: str, allowed: bool, answer: _AnswerBody) -> Json:
        approvals = self._store.approvals
        approval = await self._store.run(approvals.get, id)
        if approval and allowed and not self._may_allow(approver, approval):
            raise Denied(403, "You may not allow a call of your own (gateway.self_approval).")
        try:
            await self._store.run(approvals.answer, id, allowed, by=approver, message=answer.message)
        except NotPending:
            raise HttpError(409, "That approval is no longer waiting: it is answered or expired.") from None
        return {"id": id, "allowed": allowed}

    # Signing in at the issuer. The page adds the state and the PKCE challenge, and keeps the token.

    def _client(self) -> dict[str, str] | None:
        issuer = self._gateway.issuer
        if not (issuer and issuer.settings.client_id and (resource := issuer.settings.resource)):
            return None
        page = (
            urljoin(resource.rstrip("/"), "approvals")
            if urlsplit(resource).path.strip("/")
            else f"{resource.rstrip('/')}/approvals"
        )
        return {"client_id": issuer.settings.client_id, "redirect_uri": page, "resource": resource}

    async def _sign_in_url(self) -> str | None:
        if not (self._gateway.issuer and (client := self._client())):
            return None
        endpoint = await self._gateway.issuer.endpoint("authorization_endpoint")
        scope = " ".join(dict.fromkeys(("openid", *self._gateway.settings.oauth.scopes)))
        query = urlencode({**client, "response_type": "code", "scope": scope})
        return f"{endpoint}{'&' if '?' in endpoint else '?'}{query}"

    async def _redeem(self, given: _SignInCode) -> Json:
        if not (self._gateway.issuer and (client := self._client())):
            raise HttpError(404, "Signing in needs `client_id` under [gateway.oauth].")
        try:
            granted = await self._gateway.issuer.grant(
                grant_type="authorization_code",
                code=given.code,
                code_verifier=given.verifier,
                redirect_uri=client["redirect_uri"],
                resource=client["resource"],
            )
        except CapgraphError as error:
            raise HttpError(502, f"The issuer gave no token: {error}") from None
        return {"access_token": granted["access_token"]}


async def _body(request: Request, kind: type[T]) -> T:
    try:
        return json.decode(await request.json_body(_MAX_BODY) or b"{}", type=kind)
    except (DecodeError, UnicodeError) as error:
        raise HttpError(400, str(error)) from None


@cache
def _file(name: str) -> bytes:
    return files("capgraph.gateway").joinpath("page", name).read_bytes()
