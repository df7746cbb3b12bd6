#!/usr/bin/env python3
"""Serve SmolLM2-360M with llama.cpp on loopback, setting both up under .tools/ the first time.

With a command, run it against the model and stop. Without one, serve until interrupted. The command finds the server
in LOCAL_MODEL_URL. The model is enough to test plumbing, and far too small for real work.
"""

import argparse
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

HERE = Path(__file__).resolve().parent
HOME = HERE.parents[1] / ".tools" / "local-model"
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
CONVERTER_NEEDS = ("huggingface_hub", "gguf", "safetensors", "ml_dtypes")
START_TIMEOUT = 120


def say(text):
    print(f"local-model: {text}", file=sys.stderr, flush=True)


def step(*command):
    if subprocess.run([str(word) for word in command], stdout=sys.stderr).returncode:
        sys.exit(f"local-model: {Path(command[0]).name} failed; its output is above")


def llama_server():
    """The path of llama-server, installed from conda-forge if this machine has none."""
    ours = HOME / "llama/bin/llama-server"
    if found := (ours.exists() and ours) or shutil.which("llama-server"):
        return found
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if installer is None:
        sys.exit("local-model: put llama.cpp's llama-server on PATH, or micromamba or conda so that it can be fetched")
    say("installing llama.cpp")
    step(installer, "create", "-q", "-y", "-p", HOME / "llama", "-c", "conda-forge", "llama.cpp=*=cpu*")
    return ours


def weights():
    """The path of the model, downloaded and converted if it is not there yet."""
    gguf, work = HOME / "smollm2-360m.gguf", HOME / "work"
    if not gguf.exists():
        say(f"downloading and converting {MODEL} (0.7 GB)")
        step(sys.executable, "-m", "venv", work / "venv")
        step(work / "venv/bin/pip", "install", "-q", *CONVERTER_NEEDS)
        step(work / "venv/bin/hf", "download", MODEL, *MODEL_FILES, "--local-dir", work / "model")
        step(work / "venv/bin/python", HERE / "to_gguf.py", work / "model", work / "draft.gguf")
        (work / "draft.gguf").replace(gguf)
        shutil.rmtree(work)
    return gguf


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until_healthy(server, url, log):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + START_TIMEOUT
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return direct.open(f"{url}/health", timeout=2).close()
        except OSError:
            time.sleep(0.2)
    sys.exit(f"local-model: llama-server did not start; see {log}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, help="default: 18080 when serving, any free one for a command")
    parser.add_argument("--threads", type=int, default=max(1, (os.cpu_count() or 2) // 2))
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.command[:1] == ["--"]:
        del options.command[0]
    if options.command and not shutil.which(options.command[0]):
        parser.error(f"no such program: {options.command[0]}")

    HOME.mkdir(parents=True, exist_ok=True)
    port = options.port or (free_port() if options.command else 18080)
    url, log = f"http://127.0.0.1:{port}", HOME / "server.log"
    command = [llama_server(), "-m", weights(), "--host", "127.0.0.1", "--port", port, "-t", options.threads]
    command += ["-c", 8192, "-np", 1, "--cache-ram", 0, "--jinja", "--chat-template-file", HERE / "tools.jinja"]
    command += ["--temp", 0, "--predict", 256]  # left to itself, this model rambles

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the server is stopped below
    with log.open("wb") as output:
        environment = {**os.environ, "MKL_NUM_THREADS": "1"}
        server = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment)
    try:
        wait_until_healthy(server, url, log)
        if options.command:
            return subprocess.run(options.command, env={**os.environ, "LOCAL_MODEL_URL": url}).returncode
        model = f"--provider openai-chat --base-url {url}/v1 --model smollm2"
        say("serving until Ctrl-C. In a folder with a short note.txt, try:")
        say(f'capgraph run --simple {model} "What does note.txt say?"')
        return server.wait()
    except KeyboardInterrupt:
        return 130
    finally:
        server.kill()
        server.wait()


if __name__ == "__main__":
    sys.exit(main())
