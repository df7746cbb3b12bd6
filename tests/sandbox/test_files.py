"""What a real program can read and write, judged by what is on the disk afterwards."""

import os
from itertools import permutations
from pathlib import Path

import pytest

import capgraph
from capgraph.core.agents import AgentDefinition
from capgraph.core.ports import ToolError
from capgraph.policy.rules.parse import parse_rule
from capgraph.system.folders import project_folder, user_folder

pytestmark = pytest.mark.spec("R48")


def put(path, text="SECRET"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


async def test_writes_go_only_to_the_workspace(box, tmp_path):
    outside = put(tmp_path / "outside", "kept")
    (box.root / "link").symlink_to(outside)
    done = await box.run("echo in > made; echo x > ../new; echo x > link; mv ../outside .; rm ../outside; echo x > ~/x")
    assert (box.root / "made").read_text() == "in\n"
    assert outside.read_text() == "kept"
    assert not (tmp_path / "new").exists() and not (box.home / "x").exists()
    assert f'add "{tmp_path}" to sandbox.filesystem.allowWrite' in done.notes


async def test_settings_edit_rules_and_more_directories_can_be_written(box, tmp_path):
    for name in ("setting", "rule", "extra", "other"):
        (tmp_path / name).mkdir()
    extra = {"extra": (f"{tmp_path}/extra",)}
    box.configure(allow_write=(f"{tmp_path}/set*",), allow=[f"Edit(/{tmp_path}/rule/**)"], workspace=extra)
    await box.run("for name in setting rule extra other; do touch ../$name/made; done")
    assert {path.parent.name for path in tmp_path.glob("*/made")} == {"setting", "rule", "extra"}


async def test_a_link_that_a_command_makes_widens_no_grant(box, tmp_path):
    settings = {"allow_write": (f"{box.root}/build",), "allow": ["Edit(out/**)"]}
    await box.configure(**settings).run("ln -s .. build; ln -s .. out; ln -s .. more")
    await box.configure(**settings, workspace={"extra": (f"{box.root}/more",)}).run("touch build/escaped")
    assert not (tmp_path / "escaped").exists()


async def test_the_temp_folder_is_private_and_lasts_for_the_session(box):
    await box.run('echo kept > "$TMPDIR/note"')
    temp = box.managers[0].session.temp
    assert (await box.run('cat "$TMPDIR/note"')).output == "kept\n"
    assert "kept" not in (await box.configure().run(f"cat {temp}/note $TMPDIR/note")).output
    box.managers[0].close()
    assert not os.path.exists(temp)


async def test_read_only(box):
    kept = put(box.root / "kept", "text")
    put(box.root / "deep/.env")
    before = kept.stat().st_mode
    box.configure(read_only=True, deny=["Read(.env)"])
    done = await box.run(
        'cat kept deep/.env; echo x > made; echo x > kept; chmod 777 kept; rm -f kept; echo > "$TMPDIR/t"'
    )
    assert done.status == 0 and done.output.startswith("text") and "SECRET" not in done.output
    assert sorted(os.listdir(box.root)) == ["deep", "kept"]
    assert (kept.read_text(), kept.stat().st_mode) == ("text", before)
    assert "read-only in plan mode" in done.notes


async def test_denied_files_outside_the_workspace(box):
    put(box.home / ".ssh/key"), put(box.home / "keys/deep/a.pem"), put(box.home / "keys/open", "open")
    (box.root / "link").symlink_to(box.home / ".ssh")
    box.configure(deny=["Read(~/.ssh/**)"], deny_read=(f"{box.home}/keys/**/*.pem",))
    done = await box.run("cat ~/keys/open ~/.ssh/key link/key ~/keys/deep/a.pem; ln ~/.ssh/key hard; cat hard")
    assert done.output.startswith("open") and "SECRET" not in done.output
    assert "denied by Read(~/.ssh/**)" in done.notes and "sandbox.filesystem.denyRead" in done.notes


async def test_allow_read_reopens_only_what_is_deeper_than_a_deny_read(box, tmp_path):
    for name in ("a/closed", "a/open/inner/x", "b/open/x", "c/x"):
        put(tmp_path / name)
    put(tmp_path / "a/open/x", "open")
    box.configure(
        deny_read=(str(tmp_path), f"{tmp_path}/a/open/inner", f"{tmp_path}/c"),
        allow_read=(str(box.root), f"{tmp_path}/a/open", f"{tmp_path}/b/open", f"{tmp_path}/c"),
        allow_write=(f"{tmp_path}/b/open", f"{tmp_path}/a/open/inner"),
        deny=[f"Read(/{tmp_path}/b)"],
    )
    done = await box.run("touch made; cd ..; cat a/open/x a/closed a/open/inner/x b/open/x c/x")
    assert done.output.startswith("open") and "SECRET" not in done.output
    assert (box.root / "made").exists()


async def test_a_hidden_working_directory_is_refused_with_the_remedy(box, tmp_path):
    with pytest.raises(ToolError, match="allowRead"):
        await box.configure(deny_read=(str(tmp_path),)).run("true")


async def test_capgraphs_own_files_are_out_of_reach_but_for_results(box):
    token = put(user_folder("state", "tokens.json"))
    put(user_folder("config", "capgraph.toml")), put(box.home / ".claude/.credentials.json")
    result = put(project_folder(str(box.root), "results", "1.txt"), "result")
    box.configure(workspace={"readable": (str(result.parent),)}, allow_read=(str(token),))
    done = await box.run(
        f"cat {result} {token} ~/.config/capgraph/*.toml ~/.claude/.cred*; echo | tee {token} {result}"
    )
    assert done.output.startswith("result") and "SECRET" not in done.output
    assert (token.read_text(), result.read_text()) == ("SECRET", "result")


async def test_the_supervisors_code_cannot_be_changed_where_capgraph_is_inside_a_writable_folder(strong):
    package = Path(capgraph.__file__).parent
    strong.configure(allow_write=(str(package),))
    done = await strong.run(f"cd {package}; test -w . && echo writable; test -w sandbox/supervisor/main.py")
    assert done.status == 1 and ("writable" in done.output) == os.access(package, os.W_OK)


async def test_a_writable_home_still_keeps_state_and_shell_files(strong):
    token, profile = put(user_folder("state", "tokens.json")), put(strong.home / ".bashrc", "kept")
    strong.configure(allow_write=(str(strong.home),))
    done = await strong.run(f"cd; touch made; echo x > .bashrc; mv .local moved; cat {token}; echo x > {token}")
    assert "SECRET" not in done.output and (strong.home / "made").exists()
    assert (token.read_text(), profile.read_text()) == ("SECRET", "kept")


@pytest.mark.parametrize("rules", [*permutations(["Read(a/b/**)", "Read(./a/b/c/key)", "Edit(a/**)"])][::2])
async def test_the_order_and_nesting_of_rules_do_not_matter(strong, rules):
    put(strong.root / "a/b/c/key"), put(strong.root / "a/b/other"), put(strong.root / "a/open", "open")
    strong.configure(deny=rules, allow=["Edit(a/b/c/**)"], allow_read=(f"{strong.root}/a/b/c",))
    done = await strong.run("cat a/open a/b/c/key a/b/other; echo x > a/open")
    assert done.output.startswith("open") and "SECRET" not in done.output
    assert (strong.root / "a/open").read_text() == "open"


async def test_no_link_or_rename_reaches_a_denied_file(strong):
    key = put(strong.root / "a/b/key")
    strong.configure(deny=["Read(./a/b/key)"])
    tries = "ln -s a/b/key soft; ln a/b/key hard; mv a/b/key k; mv a/b a/c; mv a z; cp -r a copy; echo x > a/b/key"
    first = await strong.run(f"{tries}; rm -rf a; cat soft hard k a/c/key z/b/key copy/b/key")
    second = await strong.run("cat soft hard k a/c/key z/b/key copy/b/key a/b/key")
    assert "SECRET" not in first.output + second.output
    assert key.read_text() == "SECRET"
    assert "keeps a in place" in first.notes


async def test_files_beside_a_denied_one_move_freely(strong):
    put(strong.root / "a/.env"), put(strong.root / "a/file")
    done = await strong.configure(deny=["Read(.env)"]).python(
        "import os; os.rename('a/file', 'f'); os.link('f', 'a/g')"
    )
    assert (done.status, done.output) == (0, "")


async def test_the_target_of_a_denied_link_stays_hidden(strong, tmp_path):
    (strong.root / ".env").symlink_to(put(tmp_path / "real"))
    strong.configure(deny=["Read(.env)"])
    assert "SECRET" not in (await strong.run("cat .env; mv .env other; ln -s / .env")).output
    done = await strong.run("cat other; echo alive")
    assert "SECRET" not in done.output and "alive" in done.output


async def test_a_denied_file_that_appears_between_commands_is_hidden(strong):
    strong.configure(deny=["Read(.env)", "Read(**/*.pem)"])
    for turn in range(3):  # the later ones are found by inotify
        put(strong.root / f"old/new{turn}/deep/.env"), put(strong.root / f"old/{turn}.pem")
        put(strong.root / "old/open", f"open{turn}")
        done = await strong.run(f"cat old/open old/new{turn}/deep/.env old/{turn}.pem")
        assert done.output.startswith(f"open{turn}") and "SECRET" not in done.output


async def test_locking_a_folder_does_not_hide_its_files_from_the_search(strong):
    put(strong.root / "a/.env"), put(strong.root / "b/key")
    strong.configure(deny=["Read(.env)", "Read(./b/key)"])
    (strong.root / "a").chmod(0o100), (strong.root / "b").chmod(0)
    done = await strong.run("chmod 700 a b; cat a/.env b/key")
    for name in "ab":
        (strong.root / name).chmod(0o700)
    assert "SECRET" not in done.output


async def test_exemptions_odd_names_and_an_agents_own_denies(strong):
    for name in ("env/prod", "a b\n[x]/--ro-bind.pem", "\udcff/.mcp.json", "agent.txt"):
        put(strong.root / name)
    put(strong.root / "env/example", "open")
    agent = AgentDefinition(name="a", disallowed=(parse_rule("Read(agent.txt)"),))
    strong.configure(deny=["Read(env/*)", "Read(!env/example)", "Read(*.pem)", "Read(*.json)"], agent=agent)
    done = await strong.run("cat env/example env/prod ./*/*.pem ./*/.mcp.json agent.txt")
    assert done.output.startswith("open") and "SECRET" not in done.output


async def test_edit_denies_hold_for_old_files_and_new_ones(strong):
    lock = put(strong.root / "a/x.lock", "kept")
    strong.configure(deny=["Edit(*.lock)", "Edit(./b.txt)"])
    done = await strong.run("cat a/x.lock; echo x > a/x.lock; rm -f a/x.lock; mv a z; touch new.lock b.txt free")
    assert done.output.startswith("kept") and lock.read_text() == "kept"
    assert sorted(os.listdir(strong.root)) == ["a", "free"]
    assert "denied by Edit(*.lock)" in done.notes and done.notes.count("Quarantined") == 2


async def test_a_workspace_reached_through_a_link(strong, tmp_path):
    put(strong.root / "deep/.env")
    (tmp_path / "alias").symlink_to(strong.root)
    strong.root = tmp_path / "alias"
    done = await strong.configure(deny=["Read(.env)"]).run("touch made; cat deep/.env")
    assert "SECRET" not in done.output and (strong.root / "made").exists()


async def test_nothing_stray_is_left_or_ever_visible(box):
    box.configure(deny=["Read(./absent)", "Read(no/such/**)", "Edit(./missing)"], allow_write=(f"{box.root}/nor",))
    async with box.start("ls -A; echo ready; read line") as (process, _):
        assert await process.stdout.readline() == b"ready\n"
        assert os.listdir(box.root) == []
    assert os.listdir(box.root) == []
