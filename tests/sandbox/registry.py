"""A PyPI and an npm registry on loopback. They repack the real packages that the tests have installed."""

import io
import json
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution
from urllib.parse import unquote

from tests.support.components import TOOLS

MODULES = TOOLS / "node_modules"


def wheel_name(name):
    found = distribution(name)
    return f"{found.name.replace('-', '_')}-{found.version}-py3-none-any.whl"


@cache
def wheel(name):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for file in distribution(name).files:
            if ".." not in file.parts and file.suffix != ".pyc":
                archive.write(file.locate(), file)
    return packed.getvalue()


def versions(name):
    manifests = (path for top in ("", "*/node_modules/") for path in MODULES.glob(f"{top}{name}/package.json"))
    return {json.loads(path.read_bytes())["version"]: path for path in manifests}


def packument(name, url):
    listed = {
        version: json.loads(path.read_bytes()) | {"dist": {"tarball": f"{url}/tarball/{name}/{version}"}}
        for version, path in versions(name).items()
    }
    return json.dumps({"name": name, "dist-tags": {"latest": max(listed)}, "versions": listed}).encode()


@cache
def tarball(name, version):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
        folder = versions(name)[version].parent
        archive.add(folder, "package", filter=lambda entry: None if "/node_modules" in entry.name else entry)
    return packed.getvalue()


def answer(path, url):
    match unquote(path).strip("/").split("/"):
        case ["simple", name]:
            return "text/html", f'<a href="/wheel/{name}/{wheel_name(name)}">{wheel_name(name)}</a>'.encode()
        case ["wheel", name, _]:
            return "application/zip", wheel(name)
        case ["npm", *name]:
            return "application/json", packument("/".join(name), url)
        case ["tarball", *name, version]:
            return "application/gzip", tarball("/".join(name), version)
    raise LookupError(path)


@contextmanager
def registry():
    """Gives its address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            try:
                kind, body = answer(self.path, url)
            except (LookupError, ValueError, ImportError):
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Type", kind), self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return self.wfile.write(body)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as web:
        url = f"http://127.0.0.1:{web.server_port}"
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield url
        web.shutdown()
