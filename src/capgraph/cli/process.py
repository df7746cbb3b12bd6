"""The entry point. It runs before any slow import, so that a hook fails closed from its first moment."""

import gc
import os
import sys

_BLOCK, _INTERRUPTED = 2, 130
DEADLINE_SECONDS = 50
"""A host may let the call go on when its hook times out, which Gemini CLI's does after a minute. So we refuse first."""


def main() -> None:
    gc.set_threshold(100_000)  # importing makes many objects and no garbage
    command = _command(sys.argv[1:])
    if command == "hook":
        _run_as_hook()
    try:
        if _is_ticket():
            _run_ticket()
        if call := _plain_check(sys.argv[1:]):
            from capgraph.cli import checking

            checking.main(*call)
        else:
            _run()
    except KeyboardInterrupt:  # during the imports, before click is there to catch it
        sys.exit(_INTERRUPTED)
    except SystemExit as ending:
        if command == "check" and isinstance(ending.code, int):
            _end_at_once(ending.code)
        raise


def _end_at_once(status: int) -> None:
    """Skip Python's freeing of every module, for a command that has closed all that it opened."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:  # Python's own exit reports it
        return
    os._exit(status)


def _command(arguments: list[str]) -> str | None:
    after = zip(("", *arguments), arguments, strict=False)
    return next((word for before, word in after if before != "-C" and not word.startswith("-")), None)


def _plain_check(arguments: list[str]) -> tuple[str | None, str, str] | None:
    """The folder, tool and input of `[-C FOLDER] check TOOL INPUT`. Any other arguments are for click to parse."""
    match arguments:
        case ["check", tool, text]:
            folder = None
        case ["-C", folder, "check", tool, text] if os.path.isdir(folder) and os.access(folder, os.R_OK):
            pass
        case _:
            return None
    is_literal = os.name != "nt"  # there click expands `~` and wildcards
    return (folder, tool, text) if is_literal and "-" not in (tool[:1], text[:1]) else None


def _run() -> None:
    from capgraph.cli.main import main

    try:
        main()
    finally:
        gc.freeze()  # or Python would scan every object for garbage as it exits


def _is_ticket() -> bool:
    return sys.argv[1:3] == ["exec", "--call"] and len(sys.argv) == 5


def _run_ticket() -> None:
    """A host starts every shell command this way, so it does without click."""
    from capgraph.cli import resident

    try:
        status = resident.run_there(with_signals=True) if resident.is_wanted() else None
    except ConnectionError:  # a signal has ended it
        status = _INTERRUPTED
    os._exit(hosted_status() if status is None else status)


def _run_as_hook() -> None:
    """A host lets the call go on after any status but 2, so every failure has to end in that one."""
    import signal

    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: os._exit(_blocked("interrupted")))
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGALRM, lambda *_: os._exit(_blocked(f"no verdict within {DEADLINE_SECONDS} s")))
        signal.alarm(DEADLINE_SECONDS)
    try:
        from capgraph.cli import resident

        is_wanted = resident.is_wanted()
        status = resident.run_there() if is_wanted else None
        if status is None:
            status = hosted_status()
            if status == 0 and is_wanted:
                resident.start_if_busy()
    except BaseException as error:
        status = _blocked(f"{type(error).__name__}: {error}")
    os._exit(status)  # Python's own exit is slow, and would turn a failure to flush into another status


def hosted_status() -> int:
    """Run the hook, or the command of a ticket, in this process, to the end of its output."""
    if _is_ticket():
        from capgraph.hosts.exec import main

        return main(*sys.argv[3:])
    if sys.stdout is None:
        return _blocked("stdout is closed")
    try:
        from capgraph.cli import hooking

        try:
            if host := hooking.installed_host(sys.argv[1:]):
                hooking.main(host)
            else:
                _run()
        except SystemExit as ending:
            if ending.code:
                return _blocked()
        sys.stdout.flush()
    except BaseException as error:
        return _blocked(f"{type(error).__name__}: {error}")
    return 0


def _blocked(why: str = "") -> int:
    try:
        if why:
            os.write(2, f"error: capgraph could not judge the call ({why})\n".encode(errors="replace"))
        sys.stderr.flush()
    except (OSError, AttributeError, RuntimeError):  # stderr is closed, or the signal came during a write to it
        return _BLOCK
    return _BLOCK
