"""Logging in to a remote server, by the SDK's OAuth flow."""

import asyncio
import os
import shlex
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

import httpx2
from mcp.client import oauth as sdk

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.settings import OAuthSettings, ServerConfig
from capgraph.mcp.errors import ServerError
from capgraph.mcp.tokens import TokenFile

LOGIN_SECONDS = 300

_ADVICE = {"issuer_mismatch": ". If you trust that metadata, give its address as `oauth.authServerMetadataUrl`."}


class LoginError(CapgraphError):
    """No new tokens were stored. Any earlier ones are as they were."""


async def login(config: ServerConfig, *, open_url: Callable[[str], object]) -> None:
    """Have the user authorise us in a browser, and keep the tokens.

    `open_url` is given the page to show. It may block.
    """
    if config.held:
        raise LoginError(f"Server {config.name} is {config.held}: {config.held_reason} ({config.held_remedy})")
    if not config.url:
        raise LoginError(f"Server {config.name} is not a remote one, so there is nothing to log in to")
    if "authorization" in map(str.lower, config.headers):
        raise LoginError(f"Server {config.name} has an Authorization header. Remove it, or a login would go unused")

    try:
        challenge = None
        if wanted := TokenFile(config.url).read().wanted_scopes:
            asked = {"error": "insufficient_scope", "scope": " ".join(wanted)}
            challenge = sdk.Challenge(server_url=config.url, params=asked)
        await sdk.authorize_in_browser(
            _auth(config), challenge, open_url=lambda url: asyncio.to_thread(open_url, url), timeout=LOGIN_SECONDS
        )
    except sdk.PreRegistrationRequiredError as error:
        raise LoginError(
            f"{error.issuer} does not register clients by itself. Register one there, and give server "
            f"{config.name} its `oauth.clientId` and `oauth.callbackPort`"
        ) from None
    except ServerError as error:
        raise LoginError(f"Server {config.name} {error}") from None
    except (sdk.OAuthError, httpx2.InvalidURL, ValueError, OSError) as error:
        advice = _ADVICE.get(getattr(error, "reason", ""), "")
        raise LoginError(f"Could not log in to server {config.name}: {error}{advice}") from None


def login_remedy(config: ServerConfig) -> str:
    return f"run `capgraph login {shlex.quote(config.name)}`"


def stored_auth(config: ServerConfig) -> sdk.UserAuth | None:
    """Sends and refreshes the tokens of an earlier login, if there was one. It never opens a browser."""
    return _auth(config) if TokenFile(config.url or "").read().values else None


def _auth(config: ServerConfig) -> sdk.UserAuth:
    url, options = config.url or "", config.oauth
    settings = sdk.ServerSettings(
        scopes=options.scopes.split() if options.scopes else None,
        redirect_uri=f"http://localhost:{options.callback_port}/callback" if options.callback_port else None,
        allow_fixed_redirect_uri=bool(options.callback_port),
    )
    app = sdk.OAuthApp("capgraph", store=TokenFile(url), server_settings={url: settings}, steps=_Steps(options))
    return app.auth(url, user_id="local")


class _Steps(sdk.OAuthSteps):
    """The SDK's flow, with the metadata and the registered client that a server's entry may give."""

    def __init__(self, options: OAuthSettings) -> None:
        self._options = options

    async def discover(self, ctx: sdk.StepContext, /) -> sdk.Discovery:
        if not (url := self._options.metadata_url):
            return await super().discover(ctx)
        _require_tls(url, ctx.server_url)
        try:
            async with httpx2.AsyncClient() as client:
                document = (await client.get(url)).raise_for_status().content
            metadata = sdk.AuthorizationServerMetadata.model_validate_json(document)
        except (httpx2.HTTPError, ValueError):
            raise sdk.OAuthError("`oauth.authServerMetadataUrl` gave no authorisation server metadata") from None
        _require_tls(metadata.token_endpoint, metadata.authorization_endpoint, metadata.registration_endpoint)
        return sdk.Discovery(authorization_server=metadata, resource=ctx.server_url)

    async def get_client(
        self, ctx: sdk.StepContext, discovery: sdk.Discovery, scopes: Sequence[str], /
    ) -> sdk.RegisteredClient:
        if not self._options.client_id:
            return await super().get_client(ctx, discovery, scopes)
        return sdk.RegisteredClient(
            issuer=discovery.authorization_server.issuer,  # an entry names none, so trust the one discovered
            client_id=self._options.client_id,
            client_secret=os.environ.get("MCP_CLIENT_SECRET"),
        )


def _require_tls(*urls: str | None) -> None:
    for parts in map(urlsplit, filter(None, urls)):
        if parts.scheme != "https" and parts.hostname not in ("localhost", "127.0.0.1", "::1"):
            raise sdk.OAuthError(f"{parts.hostname} must be reached by HTTPS")
