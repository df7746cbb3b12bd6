"""An approval that a running call needs, on 2026-07-28, where repeating the call would repeat its effects."""

import hashlib

from tests.support.components import need
from tests.support.gateway import ACCEPT, ASKABLE, Posting, over_http, text_of
from tests.support.http_servers import GuardedServer

TOKEN = "ann-0123456789abcdef"
SETTINGS = f"""
sandbox.enabled = true
permissions.allow = ["Bash"]
gateway.tokens.ann = {{ agent = "main", sha256 = "{hashlib.sha256(TOKEN.encode()).hexdigest()}" }}
"""


async def test_the_call_waits_and_is_not_run_again(project):
    need("bwrap"), need("curl")
    project.write("capgraph.toml", SETTINGS)
    project.write(
        "visit.sh",
        """
        echo ran >> runs
        for origin; do
            curl -sfo /dev/null --noproxy '' "$origin/.well-known/oauth-authorization-server" && echo allow || echo deny
        done
        """,
    )
    with GuardedServer() as first, GuardedServer() as second:
        command = f"sh visit.sh {first.origin} {second.origin}"
        async with (
            over_http(project, "--builtins") as served,
            Posting(served.url, token=TOKEN, capabilities=ASKABLE) as client,
        ):
            for actions, verdicts in ((("accept", "decline"), "allow\ndeny"), (("?", "accept"), "deny\nallow")):
                runs = project.write("runs")
                result = await client.call("Bash", command=command)
                for server, action in zip((first, second), actions, strict=True):
                    [question] = result["inputRequests"].values()
                    assert f"127.0.0.1:{server.server_port}" in question["params"]["message"].partition("Why")[2]
                    answer = ACCEPT | {"action": action}
                    result = (await client.repeat(result, "Bash", answer, command=command))["result"]
                assert text_of(result).endswith(verdicts) and runs.read_text() == "ran\n"
