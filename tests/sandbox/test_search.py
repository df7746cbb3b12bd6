"""Finding denied files without reading the tree for each command, checked against reading it."""

import os
import random
import shutil
import sys

import pytest

from capgraph.policy.protections import ASKED_READS
from capgraph.policy.rules.paths import PathRules
from capgraph.system.files import LocalFiles
from capgraph.system.name_index import NameIndex

pytestmark = pytest.mark.spec("R48")

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 80))
NAMES = ("a", "b", "c", "k.pem", ".env")


def everything(root):
    return sorted(path for path, _ in LocalFiles().walk(root))


def change(root, chance):
    paths = everything(root)
    folder = chance.choice([root, *(path for path in paths if os.path.isdir(path) and not os.path.islink(path))])
    new, old = os.path.join(folder, chance.choice(NAMES)), chance.choice(paths or [f"{root}/a"])
    steps = (
        *[lambda: os.makedirs(os.path.join(new, chance.choice(NAMES)))] * 3,
        *[lambda: os.close(os.open(new, os.O_CREAT | os.O_EXCL))] * 3,
        *[lambda: os.rename(old, new)] * 3,
        lambda: os.unlink(old),
        lambda: (shutil.rmtree(old), os.mkdir(old)),
    )
    try:
        chance.choice(steps)()
    except OSError:
        change(root, chance)


def no_inotify(*arguments):
    raise OSError


@pytest.mark.parametrize("watched", [True, False])
def test_the_index_keeps_up_with_any_change(project, monkeypatch, watched):
    if not watched:
        monkeypatch.setattr("capgraph.system.folder_watcher.libc_call", no_inotify)
    monkeypatch.setattr("capgraph.system.name_index.LISTINGS_WORTH_SAVING", 0)
    root, chance = str(project.root), random.Random(48)
    index = NameIndex()
    for _ in range(ROUNDS):
        for _ in range(chance.randrange(6)):
            change(root, chance)
        if chance.random() < 0.03:  # a new process, with the index from the cache
            index.close()
            index = NameIndex()
            change(root, chance)
        assert sorted(index.find([root], ["*.pem", ".env"]).paths) == [
            p for p in everything(root) if p.endswith(("pem", "env"))
        ]
    index.close()


def test_only_folders_that_changed_are_read_again(project, monkeypatch):
    for number in range(60):
        project.write(f"{number}/file")
    monkeypatch.setattr("capgraph.system.folder_watcher.TICK_NANOSECONDS", 0)
    first = NameIndex()
    first.find([str(project.root)], [".env"]), first.close()
    read, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: read.append(folder) or scandir(folder))
    index = NameIndex()
    assert [index.find([str(project.root)], [".env"]).paths for _ in range(4)] == [[]] * 4 and read == []
    secret = project.write("7/.env")
    assert index.find([str(project.root)], [".env"]).paths == [str(secret)] and read == [str(secret.parent)]
    index.close()


@pytest.mark.skipif(sys.platform != "linux", reason="about inotify")
def test_more_changes_than_inotify_can_queue(project):
    moving = project.write("busy/a")
    project.write("quiet/file")
    index = NameIndex()
    for _ in range(4):
        index.find([str(project.root)], [".env"])
    with open("/proc/sys/fs/inotify/max_queued_events") as limit:
        for _ in range(min(int(limit.read()), 100_000) // 4 + 1):
            os.rename(moving, f"{moving}2"), os.rename(f"{moving}2", moving)
    secret = project.write("quiet/.env")
    assert index.find([str(project.root)], [".env"]).paths == [str(secret)]
    index.close()


async def test_the_sandbox_hides_exactly_the_files_that_the_policy_denies(mac, project):
    """The layout is the same for every backend, and Seatbelt's profile spells it out with no command run."""
    root, chance, hidden = str(project.root), random.Random(48), 0
    for _ in range(120):
        change(root, chance)
    files = [path for path in everything(root) if os.path.isfile(path)]
    for _ in range(ROUNDS):
        parts = (*NAMES, "*", "**", "*.pem", "[ab]", "?")
        patterns = ("/".join(chance.choices(parts, k=chance.randint(1, 3))) for _ in range(chance.randint(1, 3)))
        texts = [chance.choice(("", "", "./", "!")) + pattern + chance.choice(("", "", "/")) for pattern in patterns]
        profile = await mac.configure(deny=[f"Read({text})" for text in texts if text != "*"]).profile()
        rules = PathRules((*mac.policy.deny, *ASKED_READS), mac.workspace, granting=False)
        denied = [path for path in files if rules.match(path)]
        covered = profile.unreadable(files)
        wider = any(text.endswith("**/") for text in texts)  # the matcher takes `d/**/` to cover the folder `d` too
        assert set(covered) >= set(denied) if wider else covered == denied, mac.policy
        hidden += len(denied)
    assert hidden
