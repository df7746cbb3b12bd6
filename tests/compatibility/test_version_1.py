"""Files that the first release wrote must open whole for ever. Never edit or record again the samples in v1/."""

import json
import re
import shutil
from pathlib import Path

import pytest

from capgraph import CapgraphError, Session
from capgraph.config.load import load_config
from capgraph.system.folders import user_folder
from tests.compatibility.record import TYPED, VECTOR, configure, connect
from tests.endurance.stored import audited, command, records, state, token_file, typed_history, vector_cache
from tests.support.components import need
from tests.support.models import FORMATS, MockModel, call
from tests.support.project import InProcess
from tests.support.runs import Run

SAMPLES = Path(__file__).with_name("v1")


def place(project, name):
    """Put a sample where the product looks for it."""
    elsewhere = {
        "capgraph.snapshot.json": project.root / name,
        "tokens.json": token_file().path,
        "embeddings.txt": user_folder("cache", "embeddings", "v1", "model.log"),
        "running-command.json": user_folder("state", "sandbox", "running", "sample"),
        **{f"{format}.jsonl": state(project, "conversations", "sample", "main.jsonl") for format in FORMATS},
    }
    path = Path(elsewhere.get(name) or state(project, name))
    path.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copyfile(SAMPLES / name, path))


def lines(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def holds(read, written):
    """All that was written is in what was read. A later version may add fields."""
    if isinstance(written, dict):
        return all(key in read and holds(read[key], value) for key, value in written.items())
    if isinstance(written, list):
        return len(read) == len(written) and all(map(holds, read, written))
    return read == written


async def test_trust_and_approvals_still_apply(project):
    configure(project)
    for name in ("trust.json", "approvals.json"):
        place(project, name)
    assert "is trusted" in project.cli("trust", "--list", trust=False).stdout
    async with Session.from_project(project) as session:
        agent = await session.agent()
        assert agent.check("Bash", "make all").verdict == agent.check("Write", "docs/a.md").verdict == "allow"


def test_the_snapshot_is_what_would_be_recorded_today(project):
    configure(project)
    place(project, "capgraph.snapshot.json")
    command(project, "snapshot", "--check")
    command(project, "check", "--offline", "mcp__wiki__find", "{}")


@pytest.mark.spec("R42")
@pytest.mark.parametrize("format", FORMATS)
async def test_a_transcript_is_read_whole_and_resumes(project, format):
    configure(project)
    path = place(project, f"{format}.jsonl")
    assert holds(records(project, "sample"), lines(path))
    with MockModel([call("mcp__wiki__structured", pages=3), "Back."]) as model:
        async with Session.from_project(project, trust=True) as session:
            run = Run(session, await session.resume("sample"), model, format)
            assert (await run("Go on.")).text == "Back."
    first, second = model.requests
    assert all(text in first.text for text in ("NOTES", "Let me look.", "it failed", "Permission denied", "Seen."))
    assert (len(first.all_results), first.images, second.result.is_error) == (7, 1, False)
    assert (run.agent.graph.state("WebFetch"), run.agent.graph.state("NotebookEdit")) == ("loaded", "removed")
    assert path.read_bytes().startswith((SAMPLES / f"{format}.jsonl").read_bytes())


def test_the_logs_go_on_with_every_field_that_they_had(project):
    need("bwrap")
    old = {name: lines(place(project, name)) for name in ("audit.jsonl", "network.jsonl")}
    assert audited(project) == old["audit.jsonl"]
    connect(project)
    for name, before in old.items():
        added = lines(state(project, name))[len(before) :]
        fields = {line["outcome"]: line.keys() for line in before}
        assert added and all(line.keys() >= fields[line["outcome"]] for line in added)


async def test_tokens_history_and_embeddings_are_read(project):
    values = json.loads(place(project, "tokens.json").read_bytes())["values"]
    lasting = {key: value for key, (value, expiry) in values.items() if expiry is None}
    assert lasting and {key: await token_file().get(key) for key in lasting} == lasting

    place(project, "history.jsonl")
    assert typed_history(project).load_history_strings() == TYPED[::-1]

    place(project, "embeddings.txt")
    with vector_cache() as cache:
        assert cache.get("a tool's text") == VECTOR


def test_a_crashed_commands_record_still_guards_every_path_that_it_lists(project):
    """The sample's project is moved to this one, and every path that was absent then appears."""
    configure(project)
    record = place(project, "running-command.json")
    record.write_text(record.read_text().replace("/mnt/project", str(project.root)))
    guards = json.loads(record.read_text())["guards"]
    planted = [*map(Path, guards["absent"]), Path(guards["tops"][0], "nested", ".mcp.json")]
    for path in planted:
        path.parent.mkdir(parents=True, exist_ok=True)
    for path in planted:
        path.touch()
    warnings = InProcess(project.root).cli("check", "Bash", "ls").stderr
    assert [path for path in planted if f"{path} appeared while a sandboxed command ran" not in warnings] == []
    assert not record.exists()


READERS = {
    "trust.json": lambda project: command(project, "trust", "--yes"),
    "approvals.json": lambda project: load_config(project.root).trust.remember(["Read"]),
    "capgraph.snapshot.json": lambda project: command(project, "snapshot"),
    "anthropic.jsonl": lambda project: command(project, "run", "Go on.", "--resume", "sample"),
    "audit.jsonl": audited,
    "history.jsonl": lambda project: typed_history(project).load_history_strings(),
    "tokens.json": lambda project: token_file().want(["more"]),
    "running-command.json": lambda project: command(project, "check", "Bash", "ls"),
}


@pytest.mark.parametrize("name", READERS)
def test_a_newer_version_is_refused_by_name_and_left_as_it_is(project, name):
    configure(project)
    path = place(project, name)
    path.write_bytes(newer := re.sub(rb'("version": ?)1', rb"\g<1>9", path.read_bytes()))
    with pytest.raises(CapgraphError, match="newer") as raised:
        READERS[name](project)
    assert path.name in str(raised.value) and "upgrade" in str(raised.value).lower()
    assert path.read_bytes() == newer
