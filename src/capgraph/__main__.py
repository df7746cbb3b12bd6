"""The process: what has to hold from before the first slow import."""

import gc
import os
import sys
from collections.abc import Sequence

__all__ = ["main"]

_BLOCK, _INTERRUPTED = 2, 130


def main() -> None:
    gc.set_threshold(100_000)  # importing makes many objects and no garbage
    if _command(sys.argv[1:]) == "hook":
        _run_as_hook()
        return
    try:
        if sys.argv[1:3] == ["exec", "--call"] and len(sys.argv) == 5:
            _run_ticket(*sys.argv[3:])
        _run()
    except KeyboardInterrupt:  # during the imports, before click is there to catch it
        sys.exit(_INTERRUPTED)


def _command(arguments: Sequence[str]) -> str | None:
    after = zip(("", *arguments), arguments, strict=False)
    return next((word for before, word in after if before != "-C" and not word.startswith("-")), None)


def _run() -> None:
    from capgraph.cli.main import main

    try:
        main()
    finally:
        gc.freeze()  # or the interpreter would search them all for garbage on its way out


def _run_ticket(id: str, script: str) -> None:
    """A host starts every shell command this way, so it does without click."""
    from capgraph.hosts.confined import main

    main(id, script)


def _run_as_hook() -> None:
    """A host lets the call go on after any status but 2, so every failure has to end in that one."""
    import signal

    if sys.stdout is None:
        _block("stdout is closed")
    try:
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda *_: _block("interrupted"))
        _run()
    except SystemExit as ending:
        if ending.code:
            _block()
    except BaseException as error:
        _block(f"{type(error).__name__}: {error}")


def _block(why: str = "") -> None:
    """Python's own exit would turn a failure to flush into another status."""
    try:
        if why:
            os.write(2, f"error: capgraph could not judge the call ({why})\n".encode(errors="replace"))
        sys.stderr.flush()
    finally:
        os._exit(_BLOCK)


if __name__ == "__main__":
    main()
