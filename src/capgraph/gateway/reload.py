"""Following edits to the configuration, without ever taking a half-saved file for a looser policy.

The files are checked before every request, so an edit binds the very next call. A file in mid-save may be empty, gone,
or a valid first half, and each of those reads as a sound policy with restrictions missing. So a file that has lost all
its content is a broken edit, and an edit that loosens anything applies only once its files have been left alone.
"""

import asyncio
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import repeat

from msgspec.structs import replace

from capgraph.config.load import Config
from capgraph.config.settings_file import SETTINGS
from capgraph.core.agents import MAIN
from capgraph.core.diagnostics import ConfigError, Diagnostic, Source
from capgraph.core.keys import loosens
from capgraph.core.rules import Rule
from capgraph.policy.comparison import Covering, TableChange, table_changes
from capgraph.policy.policy import Policy
from capgraph.system.folders import user_folder
from capgraph.system.reading import stamp_of, start_of

_POLL_SECONDS = 0.5
_SETTLE_SECONDS = 0.05
_LOOSER_SETTLE_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 3.0
_RULE_LISTS = ("permissions.allow", "permissions.ask", "permissions.deny", "rules", "quotas", "tools")
_BLANK = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"
"""The bytes of white space and of a byte order mark, in any Unicode encoding."""
_RESTORE = "restore it. To drop what it held, leave `{}` or a comment in it, or restart"


class _FileStamps:
    """A snapshot of some files' `stat`s. Most files are absent, so check only their highest missing folder."""

    def __init__(self, files: Iterable[str]) -> None:
        stamps = {path: stamp_of(path) for path in files}
        self._present = [path for path, stamp in stamps.items() if stamp]
        self._stamps = [stamps[path] for path in self._present]
        self._absent = [path for path, stamp in stamps.items() if not stamp]
        self._missing = set(map(_first_missing, self._absent))

    def has_changed(self) -> bool:
        if any(map(os.access, self._missing, repeat(os.F_OK))):  # unlike `stat`, it raises nothing
            self._missing = set(map(_first_missing, self._absent))
            if any(map(stamp_of, self._absent)):
                return True
        return [*map(stamp_of, self._present)] != self._stamps


class Reloader:
    def __init__(
        self,
        config: Config,
        load: Callable[[], Config],
        apply: Callable[[Config], None],
        report: Callable[[Diagnostic], None],
        agent: str | None,
    ) -> None:
        """`load` reads the configuration, errors and all. `apply` either succeeds, or raises and changes nothing."""
        self.stale = False
        """The files are broken, so an older configuration is in force."""
        self._config, self._load, self._apply, self._report = config, load, apply, report
        self._agent = agent
        self._files = config.files
        self._with_content = _with_content(config)
        self._seen: _FileStamps | None = _FileStamps(self._files)
        self._checked_at = 0.0
        self._unfinished = False
        """The files were still being written at the last try, so the next poll tries again."""
        self._reloading: asyncio.Task[None] | None = None

    async def current(self, since: float = math.inf) -> None:
        """Return once the configuration in force is what the files say, or they are known to be broken.

        Any check of the files made after `since`, on the clock of `perf_counter`, is recent enough. So requests that
        arrived together share one check.
        """
        if self._checked_at <= since and not self._reloading:
            self._checked_at = time.perf_counter()
            if self._seen is None or self._seen.has_changed():
                self._reloading = asyncio.create_task(self._reload())
        if self._reloading:
            await asyncio.shield(self._reloading)

    async def poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self._unfinished and not any(map(_is_being_written, self._files)):
                self._seen = None
            await self.current()

    async def _reload(self) -> None:
        self._unfinished = False
        try:
            async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                config = await self._settled()
            self._adopt(config)
        except TimeoutError:
            self._unfinished = True
            self._reject([Diagnostic("warning", "the configuration is still being written")])
        except Exception as error:
            self._reject(error.diagnostics if isinstance(error, ConfigError) else [Diagnostic("error", str(error))])
        finally:
            self._reloading = None

    async def _settled(self) -> Config:
        """The configuration, from files that did not change around the time that it was read."""
        while True:
            self._seen = seen = _FileStamps(self._files)
            await asyncio.sleep(_SETTLE_SECONDS)
            watched, config = self._files, self._load().require_sound()
            self._files = tuple(dict.fromkeys((*config.files, *self._with_content)))
            if watched != self._files or seen.has_changed():
                continue
            if lost := [*self._lost_files()]:
                self._add_restrictions(config)
                raise ConfigError(lost)
            if _may_be_looser(self._config, config):
                self._add_restrictions(config)
                if any(map(_is_being_written, self._files)):
                    raise TimeoutError
                await asyncio.sleep(_LOOSER_SETTLE_SECONDS)
            if not seen.has_changed():
                return config

    def _lost_files(self) -> Iterator[Diagnostic]:
        """The files that have lost all their content. An agent's file counts only if some client may act as it."""
        settings, agents = self._config.gateway, self._config.agents
        served = {self._agent or MAIN.name, *(token.agent for token in settings.tokens.values())}
        served.update(choice.agent for choice in settings.oauth.agents)
        names = {
            os.path.basename(agent.source.file) for name, agent in agents.items() if name in served and agent.source
        }
        for path in self._with_content:
            if not _has_content(path) and (not path.endswith(".md") or os.path.basename(path) in names):
                state = "empty" if os.path.exists(path) else "gone"
                yield Diagnostic("error", f"the file is {state}", Source(path), _RESTORE)

    def _add_restrictions(self, edited: Config) -> None:
        """Apply an edit's new deny and ask rules at once, even while the rest of the edit has to wait."""
        old = self._config.policy
        deny, ask = _missing(edited.policy.deny, old.deny), _missing(edited.policy.ask, old.ask)
        if deny or ask:
            self._apply(config := replace(self._config, policy=old | Policy(deny=deny, ask=ask)))
            self._config = config

    def _adopt(self, config: Config) -> None:
        self._apply(config)
        before, self._config, self._with_content, self.stale = self._config, config, _with_content(config), False
        self._report(Diagnostic("note", "the configuration changed, and was reloaded"))
        for warning in _warnings(before, config):
            self._report(Diagnostic("warning", warning))

    def _reject(self, errors: Collection[Diagnostic]) -> None:
        self.stale = True
        for error in errors:
            self._report(error)
        self._report(Diagnostic("warning", "the edit is not applied, and the last good policy stays in force"))


def _may_be_looser(before: Config, after: Config) -> bool:
    """Whether the edit could be a half-saved file. Any change to agents or servers counts, as both hold limits."""
    changes = (change for change in SETTINGS.changes(before, after) if change[0].key not in _RULE_LISTS)
    return (
        any(loosens(field.declared.looser, old, new) for field, old, new in changes)
        or any(_dropped(before.policy, after.policy))
        or bool(_loosened_tables(before, after))
        or len(after.hooks) < len(before.hooks)
        or before.agents != after.agents
        or [replace(each, source=None) for each in before.servers]
        != [replace(each, source=None) for each in after.servers]
    )


def _missing(rules: Iterable[Rule], among: Iterable[Rule]) -> list[Rule]:
    """The rules that are not `among` the others. Compared by text, since an edit above a rule moves its line."""
    texts = {rule.text for rule in among}
    return [rule for rule in rules if rule.text not in texts]


def _dropped(before: Policy, after: Policy) -> tuple[list[Rule], list[Rule]]:
    """The deny rules that are gone, and the ask rules that are gone without becoming denies."""
    return _missing(before.deny, after.deny), _missing(before.ask, (*after.ask, *after.deny))


def _loosened_tables(before: Config, after: Config) -> list[TableChange]:
    covering = Covering(after.workspace, (server.name for server in after.servers), sandboxed=after.sandbox.enabled)
    return [change for change in table_changes(before.policy, after.policy, covering) if change.widens]


def _warnings(before: Config, after: Config) -> Iterator[str]:
    yield from (f"no longer in force: {each.before}" for each in _loosened_tables(before, after) if not each.after)
    for what, rules in zip(("denied", "an ask rule"), _dropped(before.policy, after.policy), strict=True):
        if rules:
            yield f"no longer {what}: {', '.join(map(str, rules))}"
    for field, _, _ in SETTINGS.changes(before, after):
        if field.declared.restart:
            yield f"the change to `{field.key}` applies only after a restart"


def _with_content(config: Config) -> list[str]:
    """The files that must not become empty. Our own state is exempt: saves are atomic, and a loss only tightens."""
    state = user_folder("state") + os.sep
    return [path for path in config.files if not path.startswith(state) and _has_content(path)]


def _has_content(path: str) -> bool:
    return bool((start_of(path, 4096) or b"").strip(_BLANK))


def _is_being_written(path: str) -> bool:
    """Linux refuses a read lease on a file that any process has open for writing. Elsewhere we cannot tell."""
    if sys.platform != "linux" or not os.path.isfile(path):
        return False
    import fcntl

    try:
        with open(path, "rb") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a writer who comes now would send SIGIO, which kills
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _first_missing(path: str) -> str:
    """The path, or the highest of its folders that does not exist either."""
    folder = os.path.dirname(path)
    return path if folder == path or os.access(folder, os.F_OK) else _first_missing(folder)
