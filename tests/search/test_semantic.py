import asyncio
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from capgraph.core.diagnostics import CapgraphError, MissingExtra
from capgraph.core.settings import SearchSettings
from capgraph.tools.builtins import ToolSearch
from tests.search.catalog import TOOLS, graph_of, ids, tool
from tests.support.components import REPOSITORY, missing

PARAPHRASE = "will I need an umbrella in Paris"
GRAPH = graph_of()
MODEL, FILES = "Xenova/all-MiniLM-L6-v2", ("tokenizer.json", "onnx/model_quantized.onnx")


@pytest.fixture(scope="module")
def folder():
    """The real default model, as a folder."""
    from huggingface_hub import hf_hub_download

    for local in (True, False):
        with suppress(OSError):
            paths = [hf_hub_download(MODEL, name, local_files_only=local) for name in FILES]
            return str(Path(paths[0]).parent)
    return missing(f"{MODEL} cannot be downloaded")


@pytest.fixture
def embedded(folder, monkeypatch):
    """Every text that the model has been run on, as its tokenizer spells it."""
    from onnxruntime import InferenceSession
    from tokenizers import Tokenizer

    texts, run, tokenizer = [], InferenceSession.run, Tokenizer.from_file(f"{folder}/tokenizer.json").compile()

    def recorded(self, outputs, feed):
        texts.append(tokenizer.decode(feed["input_ids"][0]))
        return run(self, outputs, feed)

    monkeypatch.setattr(InferenceSession, "run", recorded)
    return texts


def searcher(model=None):
    return ToolSearch(SearchSettings(semantic=True, embedding_model=model))


async def test_meaning_adds_to_words_and_overrides_no_rule(folder):
    search = searcher()
    await search.ready(GRAPH)
    assert ids(await search.find(GRAPH, PARAPHRASE))[0] == "sky/get_forecast"
    assert ids(await search.find(GRAPH, "删除文件夹\ud800"))[0] == "fs/remove_directory"
    assert ids(await search.find(GRAPH, "status"))[0] == "git/status"
    assert {found.server for found in await search.find(GRAPH, "+slack weather")} == {"slack"}
    assert ids(await search.find(GRAPH, "select:git_log")) == ["git/git_log"]
    assert await search.find(GRAPH, "photosynthesis in mosses") == []
    await search.aclose()


async def test_results_are_lexical_until_the_model_is_there(folder, monkeypatch):
    arrived = threading.Event()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: arrived.wait() and f"{folder}/{name}")
    search = searcher()
    assert ids(await search.find(GRAPH, "weather")) == ["sky/get_forecast"]
    assert await search.find(GRAPH, PARAPHRASE) == []
    impatient = asyncio.create_task(search.ready(GRAPH))
    await asyncio.sleep(0)
    impatient.cancel()
    arrived.set()
    await search.ready(GRAPH)
    assert await search.find(GRAPH, PARAPHRASE)
    await search.aclose()


async def test_only_changed_tools_are_embedded_again(folder, embedded):
    for tools in (TOOLS, (*TOOLS[1:], tool("git", "git_log", "Now says otherwise."))):
        embedded.clear()
        search = searcher(folder)
        await search.ready(graph_of(tools))
        await search.aclose()
    assert embedded == ["git log : now says otherwise.", "now says otherwise.", "git log"]


@pytest.mark.parametrize("files", [(), ("tokenizer.json",), ("tokenizer.json", "model.onnx")])
async def test_a_broken_model_is_reported_and_words_still_work(tmp_path, files):
    for name in files:
        (tmp_path / name).write_text("rubbish")
    search = searcher(str(tmp_path))
    with pytest.raises(CapgraphError, match=r"cannot be used: .* Set embedding_model"):
        await search.ready(GRAPH)
    assert ids(await search.find(GRAPH, "weather")) == ["sky/get_forecast"]
    await search.aclose()


async def test_a_failure_that_nobody_awaits_is_logged_once(tmp_path, caplog):
    search = searcher(str(tmp_path))
    await search.find(GRAPH, "weather")
    while not caplog.messages:
        await asyncio.sleep(0.01)
    with pytest.raises(CapgraphError):
        await search.ready(graph_of(TOOLS[1:]))
    await search.aclose()
    assert ["matches words only" in message for message in caplog.messages] == [True]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(MissingExtra, match="semantic"):
        searcher().warm(GRAPH)


def test_a_process_may_end_in_the_middle_of_indexing(folder, home):
    script = f"""if True:
        import pathlib, time
        from tests.search.test_semantic import graph_of, searcher
        from tests.search.catalog import many
        search = searcher({folder!r})
        search.warm(graph_of(many(20_000)))
        while not list(pathlib.Path.home().rglob("*.log")):
            time.sleep(0.01)
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert len(next(home.rglob("*.log")).read_bytes().splitlines()) < 20_000
