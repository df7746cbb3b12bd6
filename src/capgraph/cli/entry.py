"""The entry point. It imports nothing slow, so that a hook fails closed from its first moment.

Three command lines run before every call of an agent, and importing click would be a tenth of their time: `check TOOL
INPUT`, the `hook` that `install` writes, and `exec --call`. So the entry point recognises exactly those, and runs their
modules directly. Every other command line goes to `main`, for click to parse.
"""

import _signal  # type: ignore[import-not-found]  # built in, whereas `signal` would have to be imported
import gc
import os
import sys
from importlib import import_module
from types import ModuleType

_BLOCK, _INTERRUPTED = 2, 130
DEADLINE_SECONDS = 50
"""A host may run the call if the hook times out, as Gemini CLI does after a minute. So we refuse before then."""


def load(name: str) -> ModuleType:
    """Import the module that runs a command. Importing them all would cost more than any command does."""
    return import_module(f"capgraph.{name}")


def main() -> None:
    gc.set_threshold(100_000)  # importing makes many objects and no garbage
    if (command := _command()) == "hook":
        os._exit(_hook())  # Python's own exit is slow, and would turn a failure to flush into another status
    try:
        if _is_exec_call():
            os._exit(_exec_call())
        _import_msgspec()
        if call := _plain_check():
            load("cli.check").main(*call)
        else:
            load("cli.main").main()
    except KeyboardInterrupt:  # during the imports, before click is there to catch it
        sys.exit(_INTERRUPTED)
    except SystemExit as ending:
        if command == "check" and isinstance(ending.code, int) and _flush():
            os._exit(ending.code)  # `check` has closed all that it opened, so skip the freeing of every module
        raise
    finally:
        gc.freeze()  # or Python would scan every object for garbage as it exits


def run_here() -> int:
    """Run the hook or `exec --call` in this process, and return its status. The resident process calls this too."""
    _import_msgspec()
    if _is_exec_call():
        return int(load("hosts.exec").main(*sys.argv[3:]))
    if sys.stdout is None:
        return _block("stdout is closed")
    try:
        match sys.argv[1:]:
            case ["hook"]:
                load("cli.hook").main("claude")
            case ["hook", "--host", host]:
                load("cli.hook").main(host)
            case _:
                load("cli.main").main()
    except SystemExit as ending:
        if ending.code:
            return _block()
    except BaseException as error:
        return _block(f"{type(error).__name__}: {error}")
    return 0 if _flush() else _block("its reply could not be written")


def _import_msgspec() -> None:
    """Import msgspec as if `typing_extensions` were not installed.

    msgspec prefers that optional package for the sake of older Pythons, and importing it adds 8 ms to every command.
    """
    if sys.modules.setdefault("typing_extensions", None) is None:  # type: ignore[arg-type]  # None fails an import
        try:
            import msgspec  # noqa: F401
        finally:
            del sys.modules["typing_extensions"]


def _command() -> str | None:
    pairs = zip(("", *sys.argv[1:]), sys.argv[1:], strict=False)
    return next((word for before, word in pairs if before != "-C" and not word.startswith("-")), None)


def _plain_check() -> tuple[str | None, str, str] | None:
    """The folder, tool and input of `[-C FOLDER] check TOOL INPUT`."""
    match sys.argv[1:]:
        case ["check", tool, text]:
            folder = None
        case ["-C", folder, "check", tool, text] if os.path.isdir(folder) and os.access(folder, os.R_OK):
            pass
        case _:
            return None
    is_literal = os.name != "nt"  # on Windows, click expands `~` and wildcards
    return (folder, tool, text) if is_literal and "-" not in (tool[:1], text[:1]) else None


def _is_exec_call() -> bool:
    return sys.argv[1:3] == ["exec", "--call"] and len(sys.argv) == 5


def _exec_call() -> int:
    try:
        status: int | None = resident.forward(with_signals=True) if (resident := _resident_client()) else None
    except ConnectionError:  # a signal has ended the command
        return _INTERRUPTED
    return run_here() if status is None else status


def _hook() -> int:
    """A host lets the call go on after any status but 2, so every failure has to end in status 2."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"):
        if hasattr(_signal, name):
            _signal.signal(getattr(_signal, name), lambda *_: os._exit(_block("interrupted")))
    if hasattr(_signal, "alarm"):
        _signal.signal(_signal.SIGALRM, lambda *_: os._exit(_block(f"no verdict within {DEADLINE_SECONDS} s")))
        _signal.alarm(DEADLINE_SECONDS)
    try:
        if (resident := _resident_client()) and (forwarded := resident.forward()) is not None:
            return int(forwarded)
        if (status := run_here()) == 0 and resident:
            resident.start_if_busy()
    except BaseException as error:
        return _block(f"{type(error).__name__}: {error}")
    return status


def _resident_client() -> ModuleType | None:
    is_wanted = sys.platform == "linux" and os.environ.get("CAPGRAPH_RESIDENT") != "0"
    return load("cli.resident.client") if is_wanted and None not in (sys.stdin, sys.stdout, sys.stderr) else None


def _block(why: str = "") -> int:
    try:
        if why:
            os.write(2, f"error: capgraph could not judge the call ({why})\n".encode(errors="replace"))
        sys.stderr.flush()
    except (OSError, AttributeError, RuntimeError):  # stderr is closed, or the signal came during a write to it
        return _BLOCK
    return _BLOCK


def _flush() -> bool:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        return False
    return True
