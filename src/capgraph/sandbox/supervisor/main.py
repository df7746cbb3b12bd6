"""Start the command, answer its trapped calls until it ends, and end as it did."""

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import errno
import marshal
import os
import select

from . import kernel
from .contexts import suppress
from .files import FileCalls
from .kernel import CONTINUE, Listener, TrappedCall
from .mounts import MountKeeper
from .protocol import FORWARDED, Instructions, receive, record, request, send
from .sockets import SocketCalls

_IDLE_MILLISECONDS, _UNSETTLED_MILLISECONDS, _SETTLING_MILLISECONDS = 250, 2, 50


class Supervisor:
    def __init__(self, given: Instructions) -> None:
        self._given = given
        os.set_inheritable(given.journal, False)
        os.set_inheritable(given.channel, False)
        self._channel = _socket.socket(fileno=given.channel)
        self._proc = os.open("/proc", os.O_PATH)
        self._sockets = SocketCalls(given, self._channel)
        self._files = FileCalls(given, self._channel, self._proc)
        self._mounts: MountKeeper | None = None
        self._poll = select.poll()
        self._execs_to_skip = 2 if given.namespaces else 1
        """Until the command's own `execve`, the trapped calls are the supervisor's and bubblewrap's."""
        self._child = self._group = self._init = 0
        self._errors, self._errors_sink = os.pipe()
        """Takes bubblewrap's own output, when the command gets its streams from the supervisor."""
        self._early_signals: list[int] = []

    def run(self) -> int:
        """Gives the child's wait status."""
        given = self._given
        if given.network >= 0:
            kernel.join(given.network)
            os.close(given.network)
        if given.namespaces and given.proxy:  # the proxy's socket must be made inside the namespace
            proxy = _socket.socket()
            proxy.bind(given.proxy)
            proxy.listen(128)
            send(self._channel, ["proxy"], proxy.fileno())
            proxy.close()
        for number in (getattr(_signal, name) for name in FORWARDED):
            if _signal.getsignal(number) != _signal.SIG_IGN:
                _signal.signal(number, self._forward)
        if (notifications := self._start()) is None:
            self._take_signals(self._child)
            return os.waitpid(self._child, 0)[1]
        record(given.journal, "supervised")
        listener = Listener(notifications, given.calls, self._proc)
        self._poll.register(notifications, select.POLLIN)
        self._poll.register(given.channel, select.POLLIN)
        self._serve(listener, until=kernel.open_process(self._child))
        status = os.waitpid(self._child, 0)[1]
        if self._mounts:
            self._await_sandbox(listener, self._mounts, status)
        elif not given.namespaces:
            self._forward(_signal.SIGKILL)
        elif given.lingers and status:
            record(given.journal, "failed", os.fsdecode(os.read(self._errors, 4096)).strip())
        return status

    def _start(self) -> int | None:
        """Gives the descriptor on which the child's trapped calls arrive, if this kernel lets us have one."""
        ours, theirs = _socket.socketpair()
        self._child = os.fork()
        if not self._child:
            try:
                _become_command(self._given, theirs, self._errors_sink)
            except OSError as error:
                record(self._given.journal, "failed", f"cannot start {self._given.argv[0]}: {error.strerror}")
            finally:
                os._exit(1)
        theirs.close()
        os.close(self._errors_sink)
        os.fchdir(self._proc)
        return receive(ours)[1]

    def _serve(self, listener: Listener, *, until: int) -> None:
        """Answer calls until the process with the pidfd `until` has ended."""
        wait = _IDLE_MILLISECONDS
        self._poll.register(until, select.POLLIN)
        while until not in (ready := dict(self._poll.poll(wait))):
            if self._mounts and (not ready or self._mounts.table in ready):
                # The kernel drops a mount just before its file is replaced, so look again in a moment.
                wait = _UNSETTLED_MILLISECONDS if ready else min(wait * 4, _IDLE_MILLISECONDS)
                self._mounts.restore()
            if self._channel.fileno() in ready:
                self._on_message()
            if ready.get(listener.descriptor, 0) & select.POLLIN and (call := listener.receive()):
                self._dispatch(call)
        self._poll.unregister(until)

    def _on_message(self) -> None:
        """capgraph sends a new path to close. Any other message, or capgraph's death, ends the command."""
        try:
            path, access = receive(self._channel)[0]
        except (OSError, ValueError):
            self._poll.unregister(self._channel.fileno())
            os.kill(self._init or self._child, _signal.SIGKILL)
            return
        self._given.zones[path] = access
        if self._mounts:
            self._mounts.restore()

    def _dispatch(self, call: TrappedCall) -> None:
        if self._execs_to_skip:
            self._execs_to_skip -= call.name == "execve"
            if self._execs_to_skip:
                call.answer(errno.EPERM if call.name == "connect" else CONTINUE)
                return
            self._enter_sandbox(call)
        if call.name == "connect" or (call.name == "execve" and self._is_git(call)):
            _thread.start_new_thread(self._answer, (call,))  # both may have to wait for capgraph
        elif call.name == "execve":
            call.answer(CONTINUE)
        else:
            self._answer(call)

    def _is_git(self, call: TrappedCall) -> bool:
        with suppress(OSError):
            return bool(self._files.git_arguments(call))
        return False

    def _answer(self, call: TrappedCall) -> None:
        """Fail closed: a system call that cannot be examined gets an error."""
        result = errno.EPERM
        try:
            if call.name == "execve":
                may_start = request(self._channel, "git", *self._files.git_arguments(call))[0]
                result = CONTINUE if may_start else errno.EPERM
            elif call.name in ("connect", "listen", "bind"):
                result = getattr(self._sockets, call.name)(call)
            else:
                result = self._files.handle(call)
        except (OSError, ValueError) as error:
            result = getattr(error, "errno", None) or errno.EINVAL
        finally:
            call.answer(result)

    def _enter_sandbox(self, call: TrappedCall) -> None:
        """The command is about to start. Join its namespaces, to see files and the network as it does."""
        if self._given.namespaces:
            self._init = call.status("PPid")
            self._init_handle = kernel.open_process(self._init)
            for stream in (0, 1, 2) if self._given.lingers else ():
                call.give(stream)
            kinds = ("mnt",) if self._given.network >= 0 else ("net", "mnt")
            for namespace in [os.open(f"{call.thread}/ns/{kind}", os.O_RDONLY) for kind in kinds]:
                kernel.join(namespace)
            os.fchdir(self._proc)
            self._mounts = MountKeeper(self._given, self._proc)
            self._poll.register(self._mounts.table, select.POLLPRI)
        self._take_signals(os.getpgid(call.thread))

    def _take_signals(self, group: int) -> None:
        self._group = group
        for number in self._early_signals:
            self._forward(number)

    def _forward(self, number: int, frame: object = None) -> None:
        """Send a signal to the command's whole process group, as a terminal would."""
        if not self._group:
            self._early_signals.append(number)
            return
        with suppress(OSError):  # the kernel ignores SIGTSTP for a group that has no terminal
            os.killpg(self._group, _signal.SIGSTOP if number == _signal.SIGTSTP else number)

    def _await_sandbox(self, listener: Listener, mounts: MountKeeper, status: int) -> None:
        """Wait for the sandbox's init process, which ends only when every other process in the sandbox has."""
        ended = select.poll()
        ended.register(self._init_handle, select.POLLIN)
        if self._given.lingers and not ended.poll(_SETTLING_MILLISECONDS) and self._has_survivors():
            self._release_descriptors()
            send(self._channel, ["status", str(os.waitstatus_to_exitcode(status))])
            self._serve(listener, until=self._init_handle)
        if ended.poll(1000):
            mounts.report_use()

    def _has_survivors(self) -> bool:
        with suppress(OSError), open(f"{self._init}/task/{self._init}/children") as children:
            return bool(children.read())
        return True

    def _release_descriptors(self) -> None:
        """Whoever reads the command's output waits until every copy of its pipes is closed."""
        for descriptor in map(int, os.listdir("self/fd")):
            with suppress(OSError):
                if os.get_inheritable(descriptor):
                    os.dup2(self._errors, descriptor)


def _become_command(given: Instructions, parent: _socket.socket, errors: int) -> None:
    with open("/proc/self/environ", "rb") as inherited:  # Python adds to os.environ in the C locale
        entries = map(os.fsdecode, inherited.read().split(b"\0"))
    env = dict(entry.split("=", 1) for entry in entries if "=" in entry) | given.late_env
    os.setpgid(0, 0)
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        _signal.signal(number, _signal.SIG_DFL)
    kernel.give_up_privileges(given.ruleset)
    if given.ruleset >= 0:
        os.close(given.ruleset)
    try:
        notifications = [kernel.install_filter(given.seccomp_call, given.traps, listening=True)]
    except OSError:  # too old a kernel, or another supervisor has this process already
        notifications = []
    send(parent, ["started"], *notifications)
    kernel.install_filter(given.seccomp_call, given.bans if notifications else given.unsupervised_bans)
    argv = given.argv
    if given.lingers and notifications:
        # bubblewrap would hold the streams open while anything runs, so the command gets them from the supervisor.
        for stream in (0, 1, 2):
            os.dup2(errors, stream)
    elif given.namespaces:
        argv = [argv[0], "--die-with-parent", *argv[1:]]
    os.execve(_on_path(argv[0], env), argv, env)


def _on_path(program: str, env: dict[str, str]) -> str:
    places = [] if "/" in program else env.get("PATH", os.defpath).split(":")
    paths = (os.path.join(place, program) for place in places)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), program)


def main(instructions: int) -> None:
    with open(instructions, "rb") as file:
        given = Instructions(**marshal.load(file))
    try:
        status = os.waitstatus_to_exitcode(Supervisor(given).run())
    except OSError as error:
        record(given.journal, "failed", f"its supervisor stopped: {error}")
        status = 1
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            _signal.signal(-status, _signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
