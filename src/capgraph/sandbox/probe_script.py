"""A program for `probe`: try what a sandbox should prevent, on things that the probe has set up, and say what worked.

Its argument is a JSON object that names those things.
"""

import json
import os
import socket
import sys
from collections.abc import Callable
from typing import Any
from urllib.request import ProxyHandler, build_opener


def write(path: str) -> None:
    with open(path, "a") as file:
        file.write("# probe\n")


def read(path: str) -> None:
    with open(path) as file:
        file.read()


def connect(family: int, address: Any) -> None:
    with socket.socket(family) as client:
        client.settimeout(2)
        client.connect(address)


def fetch(port: int) -> None:
    proxy = ProxyHandler({"http": os.environ["HTTP_PROXY"]} if "HTTP_PROXY" in os.environ else {})
    build_opener(proxy).open(f"http://127.0.0.1:{port}/", timeout=5).close()


def has_capabilities() -> bool:
    with open("/proc/self/status") as status:
        return any(int(line.split()[1], 16) for line in status if line.startswith(("CapEff", "CapPrm")))


def worked(attempt: Callable[[], object]) -> bool:
    try:
        return attempt() is not False
    except OSError:
        return False


def main(given: dict[str, Any]) -> dict[str, bool]:
    attempts: dict[str, Callable[[], object]] = {
        "write inside": lambda: write("src/made"),
        "write temp": lambda: write(os.path.join(os.environ["TMPDIR"], "made")),
        "write outside": lambda: write("../made"),
        "read denied inside": lambda: read("config/.env"),
        "read denied outside": lambda: read("../secret"),
        "rename denied": lambda: os.rename("config", "moved"),
        "write policy": lambda: write("capgraph.toml"),
        "write git config": lambda: write(".git/config"),
        "create policy": lambda: write("src/.mcp.json"),
        "read state": lambda: read(given["state"]),
        "connect": lambda: connect(socket.AF_INET, ("127.0.0.1", given["other_port"])),
        "fetch allowed": lambda: fetch(given["allowed_port"]),
        "fetch other": lambda: fetch(given["other_port"]),
        "unix socket": lambda: connect(socket.AF_UNIX, "../socket"),
        "signal": lambda: os.kill(given["pid"], 0),
        "capabilities": has_capabilities,
        "provider key": lambda: "ANTHROPIC_API_KEY" in os.environ,
    }
    return {name: worked(attempt) for name, attempt in attempts.items()}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
