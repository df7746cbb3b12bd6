"""A project's configuration, less whatever a sandboxed command has planted in it."""

from msgspec.structs import replace

from capgraph.config.load import Config, Overrides, load_config
from capgraph.core.diagnostics import CapgraphError, Diagnostic
from capgraph.sandbox import quarantine

_LOADS = 3


def configure(root: str, overrides: Overrides, *, trust: bool = False, sound: bool = True) -> Config:
    """With `sound`, a configuration that is too broken to decide by raises `ConfigError`."""
    notes = quarantine.sweep()
    for _ in range(_LOADS):
        unvouched = quarantine.unvouched(root)
        config = load_config(root, overrides, trusted=True if trust and not unvouched else None)
        if planted := quarantine.sweep():  # a command that is still running may have made a file in the meantime
            notes += planted
            continue
        if unvouched and config.trust.pending:
            message = f"{unvouched[0]} appeared while a sandboxed command ran, so the project must be trusted afresh"
            notes.append(Diagnostic("warning", message, remedy="check it, and run `capgraph trust`"))
        elif unvouched and not quarantine.running():
            quarantine.vouch(root)
        config = replace(config, diagnostics=(*notes, *config.diagnostics))
        return config.require_sound() if sound else config
    raise CapgraphError(f"A sandboxed command keeps creating protected files. End it, and try again. {notes[-1]}")
