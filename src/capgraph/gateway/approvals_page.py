"""The approvals page, and the JSON routes behind it.

The page's files are public and hold no data. Every route that reads or answers an approval takes a bearer token, which
a browser never sends by itself, and refuses any other origin. So no other site can drive or frame the page.
"""

from functools import cache
from importlib.resources import files
from typing import TypeVar
from urllib.parse import urlencode, urljoin

from msgspec import DecodeError, Struct, json, to_builtins

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.text import escaped
from capgraph.core.tools import Json
from capgraph.executor.approvals import as_pending
from capgraph.gateway.access import Access
from capgraph.gateway.gateway import Gateway
from capgraph.gateway.http_server import HttpError, HttpRequest
from capgraph.gateway.oauth import AuthError, Issuer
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

    async def serve(self, request: HttpRequest) -> None:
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

    def _is_same_origin(self, request: HttpRequest) -> bool:
        """Trust `Sec-Fetch-Site` where the browser sends it. Otherwise any `Origin` must match the `Host`."""
        if site := request.headers.get("sec-fetch-site"):
            return site in ("same-origin", "none")
        origin = request.headers.get("origin")
        return origin is None or origin.partition("://")[2] == request.headers.get("host")

    async def _approver(self, request: HttpRequest) -> str:
        if self._access.local_user:  # an agent runs as that user too
            raise AuthError(403, "This gateway has no principals. Answer with `capgraph approvals`.")
        grant = await self._access.grant(request.headers.get("authorization", ""))
        if not (grant.principal and self._access.may_approve(grant)):
            raise AuthError(403, "This account is not among gateway.approvers.")
        return grant.principal.name

    def _may_allow(self, approver: str, approval: StoredApproval) -> bool:
        """By default nobody may allow their own call here, since the agent that made it holds the same token."""
        return approval.principal != approver or self._gateway.settings.self_approval == "page"

    async def _pending(self, approver: str) -> Json:
        approvals = await self._store.run(self._store.approvals.pending)
        return {"principal": approver, "approvals": [self._shown(approver, each) for each in approvals]}

    def _shown(self, approver: str, approval: StoredApproval) -> Json:
        """An approval for the page, with escapes for the characters that could hide or reorder others."""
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
            raise AuthError(403, "You may not allow a call of your own (gateway.self_approval).")
        try:
            await self._store.run(approvals.answer, id, allowed, by=approver, message=answer.message)
        except NotPending:
            raise HttpError(409, "That approval is no longer waiting: it is answered or expired.") from None
        return {"id": id, "allowed": allowed}

    # Signing in at the issuer. The page adds the state and the PKCE challenge, and keeps the token.

    def _sign_in_client(self) -> tuple[Issuer, dict[str, str]] | None:
        """The issuer, and the parameters that identify the page to it."""
        issuer = self._access.issuer
        if not (issuer and issuer.settings.client_id and (resource := issuer.settings.resource)):
            return None
        return issuer, {"redirect_uri": urljoin(resource.rstrip("/"), "approvals"), "resource": resource}

    async def _sign_in_url(self) -> str | None:
        if not (found := self._sign_in_client()):
            return None
        issuer, page = found
        endpoint = await issuer.endpoint("authorization_endpoint")
        scope = " ".join(dict.fromkeys(("openid", *self._gateway.settings.oauth.scopes)))
        query = urlencode({"client_id": issuer.settings.client_id, **page, "response_type": "code", "scope": scope})
        return f"{endpoint}{'&' if '?' in endpoint else '?'}{query}"

    async def _redeem(self, given: _SignInCode) -> Json:
        if not (found := self._sign_in_client()):
            raise HttpError(404, "Signing in needs `client_id` under [gateway.oauth].")
        issuer, page = found
        try:
            granted = await issuer.request_token(
                grant_type="authorization_code", code=given.code, code_verifier=given.verifier, **page
            )
        except CapgraphError as error:
            raise HttpError(502, f"The issuer gave no token: {error}") from None
        return {"access_token": granted["access_token"]}


async def _body(request: HttpRequest, kind: type[T]) -> T:
    try:
        return json.decode(await request.json_body(_MAX_BODY) or b"{}", type=kind)
    except (DecodeError, UnicodeError) as error:
        raise HttpError(400, str(error)) from None


@cache
def _file(name: str) -> bytes:
    return files("capgraph.gateway").joinpath("page", name).read_bytes()
