"""capgraph's upstream side as a client for the official conformance suite, which appends a URL:

conformance client --command "python -m tests.support.conformance_client" --scenario tools_call
"""

import asyncio
import json
import os
import sys
from urllib.parse import urljoin

from capgraph.core.ports import ToolError
from capgraph.core.settings import OAuthSettings, ServerConfig
from capgraph.mcp.oauth import SECRET_VARIABLE, login
from tests.support.http_servers import browse
from tests.support.pools import context, running, status

LOGINS = 3


async def accept(params):
    return {"action": "accept", "content": {}}


async def use(config):
    """Call every tool. False when a login is wanted."""
    async with running(config) as pool:
        if status(pool).state == "failed":
            sys.exit(status(pool).detail)
        for info in pool.catalogue.tools:
            arguments = {"a": 1, "b": 2} if info.raw_name == "add_numbers" else {}
            try:
                await pool.tool(info.name).run(arguments, context(accept))
            except ToolError as error:
                if "capgraph login" in str(error):
                    return False
                raise
        return status(pool).state == "connected"


def settings(scenario, url):
    """What a user would write under `oauth` for the scenarios that need it."""
    if scenario == "auth/basic-cimd":
        return OAuthSettings(client_id="https://conformance-test.local/client-metadata.json")
    if scenario == "auth/2025-03-26-oauth-metadata-backcompat":
        return OAuthSettings(metadata_url=urljoin(url, "/.well-known/oauth-authorization-server"))
    return None


async def main(url):
    given = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    if "client_secret" in given:
        os.environ[SECRET_VARIABLE] = given["client_secret"]
    oauth = settings(os.environ.get("MCP_CONFORMANCE_SCENARIO"), url) or OAuthSettings(client_id=given.get("client_id"))
    config = ServerConfig(name="suite", transport="http", url=url, oauth=oauth)
    for _ in range(LOGINS):
        if await use(config):
            return
        await login(config, open_url=browse, timeout=10)
    sys.exit("the server keeps asking for a login")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[-1]))
