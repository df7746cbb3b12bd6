"""Loading a test project's configuration, and looking at what was reported."""

from capgraph.config.load import Overrides, load_config


def managed(project):
    """Stands in for the machine's managed folder, so that no test reads or writes the real one."""
    return type(project)(project.root.parent / "managed")


def load(project, *, trusted=True, **overrides):
    return load_config(project, Overrides(**overrides), trusted=trusted, managed_folder=str(managed(project).root))


def texts(rules):
    return None if rules is None else [rule.text for rule in rules]


def reported(config, level):
    return [str(found) for found in config.diagnostics if found.level == level]


def only(config, level):
    (found,) = reported(config, level)
    return found


def servers(config):
    return {server.name: server for server in config.servers}
