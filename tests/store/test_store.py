import os
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from decimal import Decimal
from pathlib import Path

import pytest
from redis import Redis

from capgraph import Busy, CapgraphError, StoreDown
from capgraph.store.quotas import Charge, OverQuota
from capgraph.store.store import Store
from capgraph.system.folders import project_folder
from tests.hosts.events import send
from tests.support.project import InProcess
from tests.support.redis import running_redis

ROOT = "/project"
RELEASED = Path(__file__).parents[1] / "compatibility/v1/anthropic.jsonl"
HOLDER = """
import sys
from capgraph.store.store import Store
lease = Store("/project", sys.argv[1] or None, lease_seconds=1).conversations().open("c")
lease.append("main", b"first")
print(flush=True)
input()
lease.append("main", b"late")
"""


@pytest.fixture
def redis():
    with running_redis() as redis:
        yield redis


@pytest.fixture(params=["embedded", "redis"])
def url(request):
    return request.getfixturevalue("redis").url if request.param == "redis" else None


@pytest.fixture
def store(url):
    with closing(Store(ROOT, url)) as store:
        yield store


def racing(url, work, times):
    """Each run has a connection of its own, as a process would."""

    def run(_):
        with closing(Store(ROOT, url)) as store, suppress(CapgraphError):
            return work(store)

    with ThreadPoolExecutor(8) as pool:
        return [result for result in pool.map(run, range(times)) if result]


def ask(store, key="k", seconds=60, **more):
    return store.approvals.request(key, tool="refund", input={"amount": 5}, seconds=seconds, **more)


def holder(url):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    process = subprocess.Popen([sys.executable, "-c", HOLDER, url or ""], **pipes)
    process.stdout.readline()
    return process


def open_when_free(store):
    while True:
        with suppress(Busy):
            return store.conversations().open("c")
        time.sleep(0.02)


def test_an_approval_is_listed_answered_and_taken_once(store, url):
    asked = ask(store, principal="ada")
    assert ask(store) == asked
    assert store.approvals.pending() == [asked]
    assert (store.approvals.take("k"), store.approvals.peek("k"), store.approvals.peek("j")) == (None, asked, None)
    assert len(racing(url, lambda each: each.approvals.answer(asked.id, True, by="bo"), 8)) == 1
    assert store.approvals.pending() == []
    assert store.approvals.take("another") is None
    [taken] = racing(url, lambda each: each.approvals.take("k"), 8)
    assert (taken.principal, taken.answer.allowed, taken.answer.by) == ("ada", True, "bo")


@pytest.mark.parametrize("how", ["withdrawn", "expired"])
def test_an_old_id_does_not_answer_a_later_request(store, how):
    old = ask(store, seconds=0.01 if how == "expired" else 60)
    time.sleep(0.02) if how == "expired" else store.approvals.withdraw("k")
    assert store.approvals.pending() == []
    new = ask(store)
    for id in (old.id, new.id[:12], "", "\udcff"):
        with pytest.raises(CapgraphError, match="is answered or expired"):
            store.approvals.answer(id, True)
    assert store.approvals.pending() == [new]


def test_racing_reservations_never_pass_the_limit(store, url):
    assert len(racing(url, lambda each: each.quotas.reserve([Charge("c", "refund", 0.1, 1.5)]), 40)) == 15
    assert store.quotas.used("c") == {"refund": Decimal("1.5")}


def test_a_reservation_is_all_or_nothing_and_can_be_given_back(store):
    first = store.quotas.reserve([Charge("ada", "refund", 400, 500, 3600)])
    for amount in (101, -1, float("nan"), float("inf")):
        with pytest.raises(OverQuota) as over:
            store.quotas.reserve([Charge("c", "calls", 1, 9), Charge("ada", "refund", amount, 500, 3600)])
        assert over.value.left == 100
    assert store.quotas.used("c") == {}
    store.quotas.release(first)
    store.quotas.reserve([Charge("ada", "refund", 500, 500, 3600)])


def test_use_stops_counting_when_its_window_has_passed(store):
    store.quotas.reserve([Charge("ada", "brief", 1, 1, 0.01), Charge("ada", "lasting", 1, 1)])
    time.sleep(0.02)
    assert store.quotas.used("ada") == {"lasting": 1}


def test_labels_accumulate_and_keep_their_first_source(store, url):
    store.labels.add("c", {"untrusted": "WebFetch"})
    racing(url, lambda each: each.labels.add("c", {"untrusted": "later", os.urandom(8).hex(): "x"}), 16)
    assert (len(store.labels.of("c")), store.labels.of("c")["untrusted"]) == (17, "WebFetch")
    assert store.labels.of("other") == {}


def test_a_conversation_belongs_to_its_principal(store):
    ada = store.conversations("ada")
    with closing(ada.open("c")) as lease:
        lease.append("main", b"1")
        lease.append("child", b"2")
    with pytest.raises(StoreDown, match="no longer holds"):
        lease.append("main", b"3")
    assert (ada.read("c"), ada.read("c", "child"), ada.latest(5)) == ([b"1"], [b"2"], ["c"])
    for other in map(store.conversations, (None, "bo", "")):
        assert (other.exists("c"), other.read("c"), other.latest(5)) == (False, [], [])
    if path := ada.path("c"):
        sideways = os.path.relpath(os.path.dirname(path), project_folder(ROOT, "conversations"))
        assert not store.conversations().exists(sideways)
    with pytest.raises(CapgraphError, match="cannot name"):
        ada.open("../c")


def test_a_dead_worker_loses_its_lease(store, url):
    with holder(url) as process:
        with pytest.raises(Busy):
            store.conversations().open("c")
        process.kill()
    open_when_free(store).close()
    assert store.conversations().read("c") == [b"first"]


def test_a_worker_that_wakes_after_its_lease_ran_out_writes_nothing(redis):
    store = Store(ROOT, redis.url)
    with holder(redis.url) as process:
        process.send_signal(signal.SIGSTOP)
        with closing(open_when_free(store)):
            process.send_signal(signal.SIGCONT)
            assert b"LeaseLost" in process.communicate(b"\n")[1]
    assert store.conversations().read("c") == [b"first"]


def test_a_released_transcript_opens_and_goes_on(store):
    path = Path(project_folder(ROOT, "conversations", "old", "main.jsonl"))
    path.parent.mkdir(parents=True)
    path.write_bytes(RELEASED.read_bytes())
    conversations, lines = store.conversations(), RELEASED.read_bytes().splitlines()
    assert (conversations.latest(1), conversations.read("old")) == (["old"], lines)
    for more in (b"1", b"2"):
        with closing(conversations.open("old")) as lease:
            lease.append("main", more)
    assert conversations.read("old") == [*lines, b"1", b"2"]


def test_pruning_spares_what_is_open_waiting_or_new(store):
    conversations = store.conversations("ada")
    leases = {name: conversations.open(name) for name in ("old", "waiting", "open")}
    for lease in leases.values():
        lease.append("main", b"1")
    leases["old"].close()
    leases["waiting"].close()
    ask(store, conversation="waiting")
    store.labels.add(conversations.key("old"), {"untrusted": "x"})
    assert store.prune(time.time() - 60) == []
    assert store.prune(time.time() + 1) == [conversations.key("old")]
    assert (set(conversations.latest(9)), store.labels.of(conversations.key("old"))) == ({"waiting", "open"}, {})
    leases["open"].close()


def test_prune_counts_conversations_of_two_principals_that_share_an_id(project):
    with closing(Store(str(project.root))) as store:
        for principal in ("ada", "bo"):
            with closing(store.conversations(principal).open("chat")) as lease:
                lease.append("main", b"1")
    assert "Deleted 2 conversations " in InProcess(project.root).cli("prune", "--older-than", 0).stdout


def test_pruning_takes_the_labels_and_quota_use_of_a_hosts_old_conversation(project, url, monkeypatch):
    project = InProcess(project.root)
    quota = '[[quotas]]\ntool = "WebFetch"\nmax = 1'
    project.write("capgraph.toml", f"flow.enabled = true\n{f'store.url = {url!r}' if url else ''}\n{quota}")
    project.permissions(allow=["WebFetch"])

    def fetch(conversation, days_ago=0):
        given = {"url": "https://a.test/", "prompt": "Read it."}
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda now=time.time: now() - days_ago * 86_400)
            return send(project, "claude", "WebFetch", given, session_id=conversation).verdict

    ages = {"old": 40, "recent": 20, "today": 0}
    assert [fetch(*each) for each in ages.items()] == ["allow"] * 3
    with closing(Store(str(project.root), url)) as store:
        for days, kept in ((30, ["recent", "today"]), (0, ["today"])):
            assert "Deleted 1 conversation " in project.cli("prune", "--older-than", days).stdout
            assert [each for each in ages if store.labels.of(f"claude-{each}")] == kept
            assert [each for each in ages if store.quotas.used(f"claude-{each}")] == kept
    assert [fetch(each) for each in ages] == ["allow", "allow", "deny"]


def test_pruning_spares_the_labels_of_a_conversation_that_waits_or_keeps_its_transcript(store, monkeypatch):
    conversations = store.conversations("ada")
    keys = [conversations.key(name) for name in ("open", "waiting", "neither")]
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1.0)
        for key in keys:
            store.touch(key)
    for key in keys:
        store.labels.add(key, {"untrusted": "x"})
    ask(store, conversation="waiting")
    with closing(conversations.open("open")) as lease:
        lease.append("main", b"1")
        store.prune(time.time() + 1)
    assert [bool(store.labels.of(key)) for key in keys] == [True, True, False]


def test_reading_creates_nothing_and_what_is_created_is_private(home):
    store = Store(ROOT)
    assert (store.approvals.pending(), store.approvals.take("k"), store.labels.of("c")) == ([], None, {})
    assert not list(home.iterdir())
    ask(store)
    assert os.stat(project_folder(ROOT, "store.sqlite")).st_mode & 0o077 == 0


def test_a_newer_format_is_refused_by_name(url):
    ask(Store(ROOT, url))
    if url:
        Redis.from_url(url).set("capgraph:format", 2)
    else:
        sqlite3.connect(project_folder(ROOT, "store.sqlite")).execute("PRAGMA user_version = 2")
    with pytest.raises(StoreDown, match="format version 2 is newer"):
        Store(ROOT, url).labels.of("c")


def test_a_damaged_file_is_not_taken_for_an_empty_store():
    os.makedirs(project_folder(ROOT))
    Path(project_folder(ROOT, "store.sqlite")).write_text("not a database " * 99)
    with pytest.raises(StoreDown, match=r"store\.sqlite"):
        Store(ROOT).labels.of("c")


def test_it_fails_while_redis_is_down_and_then_recovers(redis):
    store = Store(ROOT, redis.url)
    ask(store)
    redis.stop()
    for operation in (store.approvals.pending, lambda: ask(store), lambda: store.conversations().open("c")):
        with pytest.raises(StoreDown):
            operation()
    redis.start()
    assert ask(store) in store.approvals.pending()
