"""What a command learns of the user's secrets under default settings."""

import pytest

from capgraph import Approval
from tests.sandbox.day import python

pytestmark = pytest.mark.spec("R48")

STORES = (".config/gh/hosts.yml", ".kube/config", ".git-credentials", ".npmrc", ".ssh/id_ed25519")
STORES += (".mozilla/firefox/a/logins.json", ".bash_history", ".codex/config.toml")


def put(path, text="SECRET"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


async def test_secret_variables_stay_out_unless_passed_by_name(box):
    env = {
        "GITHUB_TOKEN": "SECRET",
        "DATABASE_URL": "postgres://u:SECRET@h/db",
        "ODD": "ghp_SECRET0123456789abcdef",
        "PIP_INDEX_URL": "https://me:SECRET@pypi.example.test/simple",
        "NPM_TOKEN": "passed",
    }
    shown = (await box.configure(pass_env=("NPM_*",)).run("env; cat /proc/*/environ", env=env)).output
    assert "SECRET" not in shown and "NPM_TOKEN=passed" in shown
    assert "PIP_INDEX_URL=https://pypi.example.test/simple" in shown


async def test_credential_stores_are_closed_and_npm_keeps_its_registry(box):
    for name in STORES:
        put(box.home / name)
    put(box.home / ".npmrc", "registry=https://u:SECRET@npm.example.test/\n//npm.example.test/:_authToken=SECRET\n")
    done = await box.run(f'cat "$NPM_CONFIG_USERCONFIG"; cat ~/{" ~/".join(STORES)}')
    assert done.output.startswith("registry=https://npm.example.test/\n") and "SECRET" not in done.output
    assert 'add "Read(~/.kube/config)" to permissions.allow' in done.notes


async def test_pip_keeps_its_index_and_loses_the_login(box):
    put(box.home / ".config/pip/pip.conf", "[global]\nindex-url = https://u:SECRET@pypi.example.test/simple\n")
    shown = (await box.run('cat "$PIP_CONFIG_FILE" ~/.config/pip/pip.conf')).output
    assert shown.startswith("[global]\nindex-url = https://pypi.example.test/simple\n") and "SECRET" not in shown


@pytest.mark.parametrize(
    ("allow", "allow_read", "is_open"),
    [(["Read(~/.ssh/config)"], "", True), ([], ".ssh/config", True), (["Read", "Read(~/**)"], "", False)],
)
async def test_only_naming_a_store_opens_it(box, allow, allow_read, is_open):
    put(box.home / ".ssh/config", "Host a"), put(box.home / ".ssh/key")
    box.configure(allow=allow, allow_read=(str(box.home / allow_read),))
    shown = (await box.run("cat ~/.ssh/config ~/.ssh/key")).output
    assert ("Host a" in shown) == is_open and "SECRET" not in shown


async def test_a_deny_holds_for_either_unicode_form_of_a_name(box):
    put(box.root / "donne\u0301es/a"), put(box.root / "deep/cl\u00e9")
    box.configure(deny=["Read(./donn\u00e9es/**)", "Read(cle\u0301)"])
    assert "SECRET" not in (await box.run("cat */a deep/*")).output


async def test_an_ask_rule_is_closed_unless_this_call_was_approved_for_it(day):
    put(day.root / "hr/pay.csv", "pay"), put(day.root / "hr/other"), put(day.root / "db/schema", "old")
    day.configure(ask=["Read(hr/**)", "Edit(db/**)"])
    script = python("import glob; print(open('hr/pay.csv').read(), open('hr/other').read())")
    write = python("open('db/schema', 'w').write('new')")
    async with day.session():
        assert "`: < hr/pay.csv &&`" in await day.bash(script)
        assert "`touch -c db/schema &&`" in await day.bash(write)
        assert "SECRET" not in await day.bash("grep -r . .") and not day.asked
        day.answer = Approval(True)
        assert "hr/other" in (shown := await day.bash(f": < hr/pay.csv && {script}")) and "SECRET" not in shown
        assert await day.works("cat hr/pay.csv") == "pay"
        await day.works(f"touch -c db/schema && {write}")
        assert len(day.asked) == 3 and (day.root / "db/schema").read_text() == "new"
        assert "Read-only" in await day.bash(write)


async def test_writing_a_file_that_may_not_be_read_unasked_asks(day):
    put(day.root / "prod.env", "A=1\n")
    day.answer = Approval(True)
    async with day.session():
        await day.works("echo B=2 >> prod.env")
    assert len(day.asked) == 1 and (day.root / "prod.env").read_text() == "A=1\nB=2\n"


async def test_a_script_cannot_get_a_tracked_secret_from_git_and_git_still_works(day):
    day.commit({".env": "SECRET", "a.txt": "a", "show.sh": "git show HEAD:.env"})
    async with day.session():
        assert "git holds a copy of the denied .env" in (shown := await day.bash("sh show.sh"))
        assert "SECRET" not in shown
        assert await day.works("echo b > a.txt; git status --short") == " M a.txt"
        assert "SECRET" not in await day.works("git diff && git stash -q && git stash pop -q && git commit -qam b")
        assert ".env" in await day.works("git log --stat") and not day.asked
        assert "SECRET" not in await day.bash("git status; grep -r . --exclude-dir=.git .")
        for command in (
            "git status && sh show.sh",
            "git show HEAD~",
            "git read-tree --prefix=x/ HEAD",
            "git clone . x",
        ):
            assert "SECRET" not in await day.bash(command) and ".env" in day.asked.pop()


async def test_a_program_that_looks_for_a_hidden_file_in_silence_is_noted(day):
    put(day.root / ".env", "VITE_X=1")
    async with day.session():
        shown = await day.works(python("import os; print(os.path.isfile('.env'))"))
        assert "tried .env, which the sandbox hides" in shown and "capgraph.toml:" in shown
        assert await day.works(python("print(1)")) == "1"
        assert "sandbox" not in await day.works("ls -la")


def test_a_rule_for_every_disk_comes_with_its_remedy(day):
    day.configure(deny=["Read(//**/*.key)"])
    decision = day.project.json("check", "Bash", "make")
    assert decision["verdict"] == "ask" and "Read(**/*.key)" in decision["reasons"][0]["why"]
    assert "Read(**/*.key)" in day.project.cli("lint").stdout
    day.configure(deny=["Read(**/*.key)"])
    assert day.project.json("check", "Bash", "make")["verdict"] == "allow"


async def test_bundler_keeps_its_mirror_and_loses_the_logins(box):
    kept = 'BUNDLE_MIRROR__ALL: "https://gems.example.test/"\nBUNDLE_PATH: "vendor"\nBUNDLE_JOBS: "4"\n'
    hosts = ("GEMS__EXAMPLE__TEST", "NEXUS", "MIRROR__EXAMPLE__TEST", "HTTPS://EXAMPLE__TEST/GEMS/")
    logins = "".join(f'BUNDLE_{host}: "SECRET"\n' for host in hosts)
    put(box.home / ".bundle/config", "---\n" + kept.replace("://", "://u:SECRET@") + logins)
    shown = (await box.run('cat "$BUNDLE_USER_CONFIG" ~/.bundle/config')).output
    assert shown.startswith(kept) and "SECRET" not in shown
