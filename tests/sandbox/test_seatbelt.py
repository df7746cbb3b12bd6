"""The profile as text, which any machine can check. On a Mac the other tests of this folder run against it too."""

import re

import pytest

from capgraph.core.settings import SandboxSettings
from capgraph.sandbox.layout import lay_out
from capgraph.sandbox.seatbelt import profile

pytestmark = pytest.mark.spec("R48")

ROOT = '/w/a ")(allow default)\n;é'
LAYOUT = lay_out(
    writable=[ROOT], frozen=[f"{ROOT}/.git/config"], denied=[f"{ROOT}/.env"], forbidden=[f"{ROOT}/.claude"]
)


def rules_after_the_base(settings=None, port=None):
    text, parameters = profile(LAYOUT, settings or SandboxSettings(), port)
    filled = re.sub(r'\(param "(\w+)"\)', lambda found: parameters[found[1]].replace(ROOT, "ROOT"), text)
    return filled.partition('(/|$)"))\n')[2].splitlines()


def test_paths_are_parameters_and_never_text():
    text, parameters = profile(LAYOUT, SandboxSettings(allow_unix_sockets=(f"{ROOT}/s",)), 8080)
    assert text.startswith("(version 1)\n(deny default)") and text.count("(") == text.count(")")
    assert "/w/" not in text and "allow default" not in text
    assert set(re.findall(r'\(param "(\w+)"\)', text)) == set(parameters)


def test_what_restricts_comes_after_what_it_narrows():
    assert rules_after_the_base() == [
        "(allow file-read* file-write* (subpath ROOT))",
        "(allow file-read* (subpath ROOT/.git/config))",
        "(deny file-write* (subpath ROOT/.git/config))",
        "(deny file-read* file-write* (subpath ROOT/.env))",
        "(allow file-read-metadata (subpath ROOT/.env))",
        "(deny file-write* (subpath ROOT/.claude))",
        "(deny file-write-unlink (literal ROOT/.git))",
    ]


def test_the_network_is_the_proxys_port_or_nothing():
    assert "network" not in profile(LAYOUT, SandboxSettings(), None)[0]
    network = [rule for rule in rules_after_the_base(port=8080) if "network" in rule]
    assert network == ['(allow network-outbound (remote tcp "localhost:8080"))']


@pytest.mark.parametrize(
    ("path", "is_granted"),
    [
        ("/private/var/folders/ab/c_d0000gn/T/tmp.Xq3ZtY9wLp", True),
        ("/private/var/folders/ab/c_d0000gn/T/tmp.Xq3ZtY9wLp/build/a.o", True),
        ("/private/var/folders/ab/c_d0000gn/T/com.example.app/state", False),
        ("/private/var/folders/ab/c_d0000gn/C/tmp.Xq3ZtY9wLp", False),
    ],
)
def test_of_the_users_temp_folder_only_what_mktemp_makes_can_be_written(path, is_granted):
    [pattern] = re.findall(r'allow file-write\* \(regex #"(.*?)"', profile(LAYOUT, SandboxSettings(), None)[0])
    assert bool(re.search(pattern, path)) == is_granted


def test_terminals_certificates_and_a_server_of_its_own():
    assert (
        '(literal "/dev/ptmx")' in (offline := profile(LAYOUT, SandboxSettings(), None)[0]) and "trustd" not in offline
    )
    rules = rules_after_the_base(SandboxSettings(allow_local_binding=True), 8080)
    assert '(allow mach-lookup (global-name "com.apple.trustd.agent"))' in rules
    assert '(allow network-outbound (remote ip "localhost:*"))' in rules
