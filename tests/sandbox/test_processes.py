"""What a command may do to the rest of the machine. Every socket and process here is the test's own."""

import marshal
import os
import socket
import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest

from capgraph.core.ports import ToolError
from capgraph.system.linux import landlock_version
from tests.support.components import need

pytestmark = pytest.mark.spec("R48")
ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
linux = pytest.mark.skipif(sys.platform != "linux", reason="about Linux")


def landlock_before(version, box):
    if box.backend == "landlock" and landlock_version() < version:
        pytest.skip(f"needs version {version} of Landlock")


@pytest.fixture
def unix_server(tmp_path_factory):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path_factory.mktemp("s") / "s.sock"))
        listener.listen()
        yield listener.getsockname()


def connecting(address):
    return f"import socket; socket.socket(socket.AF_UNIX).connect({address!r})"


async def test_provider_keys_are_kept_out_of_the_environment(box):
    keys = dict.fromkeys(("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_API_KEY", "MY_A", "MY_B"), "SECRET")
    done = await box.configure(hidden_env=("MY_*",)).run("env; cat /proc/$$/environ", env=keys | {"PLAIN": "kept"})
    assert "PLAIN=kept" in done.output and "SECRET" not in done.output


@linux
async def test_loader_variables_reach_the_command_but_not_what_confines_it(box):
    async with box.start("echo $LD_LIBRARY_PATH", env={"LD_LIBRARY_PATH": "lib"}) as (process, confined):
        assert "LD_LIBRARY_PATH" not in confined.env and await process.stdout.read() == b"lib\n"


@linux
async def test_no_capabilities_and_no_ignored_signals(box):
    status = dict(
        line.split(":\t") for line in (await box.run("grep : /proc/self/status")).output.splitlines() if ":\t" in line
    )
    assert int(status["CapEff"], 16) == int(status["CapPrm"], 16) == 0 and status["NoNewPrivs"] == "1"
    assert (await box.run("yes | head -1")).output == "y\n"


async def test_other_processes_are_out_of_reach(box):
    landlock_before(6, box)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"MARK": "SECRET", "PATH": os.defpath}) as other:
        done = await box.run(f"kill -0 {other.pid} && echo reached; cat /proc/{other.pid}/environ")
    assert "reached" not in done.output and "SECRET" not in done.output


async def test_unix_sockets_need_the_setting(box, unix_server):
    done = await box.python(connecting(unix_server))
    assert "PermissionError" in done.output and f'add "{unix_server}" to sandbox.network.allowUnixSockets' in done.notes
    assert (await box.configure(allow_all_unix_sockets=True).python(connecting(unix_server))).status == 0


async def test_one_unix_socket_can_be_allowed(box, unix_server, tmp_path):
    assert (await box.configure(allow_unix_sockets=(unix_server,)).python(connecting(unix_server))).status == 0
    assert (await box.configure(allow_unix_sockets=(str(tmp_path),)).python(connecting(unix_server))).status


@linux
async def test_socket_pairs_work_unless_they_could_send_elsewhere(box):
    code = "from socket import *; socketpair(); print('pair', flush=True); socketpair(type=SOCK_DGRAM)"
    done = await box.python(code)
    assert done.output.startswith("pair") and "PermissionError" in done.output


@linux
async def test_a_namespace_of_its_own_cannot_mount(strong):
    need("unshare")
    done = await strong.run(
        "mkdir m; unshare -Um --keep-caps --propagation unchanged mount -t tmpfs none m && echo mounted"
    )
    assert "mounted\n" not in done.output and done.status


async def test_a_commands_failure_is_its_own(box):
    done = await box.run("echo 'bwrap: setting up uid map: Permission denied'; exit 1")
    assert (done.status, done.notes) == (1, "")
    assert (await box.run("exit 42")).status == 42


async def test_a_failure_to_start_is_the_sandboxs(box):
    with pytest.raises(ToolError, match=r"did not run.*no-such-program"):
        await box.run(["no-such-program"])


@linux
async def test_no_descriptor_leaks_in_or_out(box):
    await box.configure(allowed_domains=("a.test",)).run("true"), await box.run("true")
    before = len(os.listdir("/proc/self/fd"))
    assert (await box.run("exec ls /proc/self/fd")).output.split() == ["0", "1", "2", "3"]
    assert len(os.listdir("/proc/self/fd")) == before


def verdict(code, machine, number, *arguments):
    """Run a filter as the kernel would, for the machines that this one is not."""
    data = struct.pack("<IIQ6Q", number, ARCHITECTURES[machine], 0, *arguments, *[0] * (6 - len(arguments)))
    program, at, value = list(struct.iter_unpack("<HBBI", code)), 0, 0
    while (step := program[at])[0] != 0x06:
        operation, if_true, if_false, operand = step
        if operation == 0x20:
            value = struct.unpack_from("<I", data, operand)[0]
        elif operation == 0x54:
            value &= operand
        holds = {0x15: value == operand, 0x35: value >= operand}.get(operation)
        at += 1 + (0 if holds is None else if_true if holds else if_false)
    return {0x7FFF: "allow", 0x0005: "fail", 0x8000: "kill"}[step[3] >> 16]


@pytest.mark.parametrize(("machine", "make_socket", "sendto"), [("x86_64", 41, 44), ("aarch64", 198, 206)])
async def test_the_filter_of_each_machine(weak, monkeypatch, machine, make_socket, sendto):
    """The strictest filter is that of a read-only command under Landlock, for when no supervisor can serve it."""
    uname = SimpleNamespace(machine=machine, release=os.uname().release)
    monkeypatch.setattr(os, "uname", lambda: uname)
    landlock_before(4, weak)
    async with weak.configure(read_only=True).sandbox.confine(["true"], cwd=str(weak.root), env={}) as confined:
        code = marshal.loads(os.pread(int(confined.argv[-1]), 1 << 20, 0))["unsupervised_bans"]
    allowed = [(make_socket, 2, 1 | 0x80000, 0), (make_socket, 10, 1, 6), (sendto, 3, 0, 0, 0), (63,)]
    refused = [(make_socket, 1, 1), (make_socket, 1 | 1 << 32, 1), (make_socket, 2, 2), (make_socket, 2, 1, 262)]
    refused += [(make_socket, 40, 1), (sendto, 3, 0, 0, 0x20000040), (425,), (make_socket | 1 << 30, 2, 1)]
    assert {verdict(code, machine, *call) for call in allowed} == {"allow"}
    assert {verdict(code, machine, *call) for call in refused} == {"fail"}
    assert verdict(code, next(other for other in ARCHITECTURES if other != machine), 63) == "kill"
