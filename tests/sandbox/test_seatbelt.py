"""The profile as text, which any machine can check. On a Mac the other tests of this folder run against it too."""

import re

import pytest

pytestmark = pytest.mark.spec("R48")


@pytest.fixture
def project(project):
    """Its name would end a rule and start another, if a path were ever part of the text."""
    project.root /= 'a ")(allow default)\n;é'
    project.write(".env"), project.write(".git/config")
    return project


async def test_paths_are_parameters_and_never_text(mac, tmp_path):
    text, parameters, _ = await mac.configure(deny=["Read(./.env)"], allow_unix_sockets=(f"{mac.root}/s",)).profile()
    assert text.startswith("(version 1)\n(deny default)") and text.count("(") == text.count(")")
    assert str(tmp_path) not in text and "allow default" not in text
    assert set(re.findall(r'\(param "(\w+)"\)', text)) == set(parameters)


async def test_what_restricts_comes_after_what_it_narrows(mac):
    profile = await mac.configure(deny=["Read(./.env)"]).profile()
    rules = [rule.replace(str(mac.root), "ROOT") for rule in profile.rules]
    assert [rule for rule in rules if re.search(r"ROOT(/\.git|/\.git/config|/\.env|/\.claude)?\)", rule)] == [
        "(allow file-read* file-write* (subpath ROOT))",
        "(allow file-read* (subpath ROOT/.git/config))",
        "(deny file-write* (subpath ROOT/.git/config))",
        "(deny file-read* file-write* (subpath ROOT/.env))",
        "(allow file-read-metadata (subpath ROOT/.env))",
        "(deny file-write* (subpath ROOT/.claude))",
        "(deny file-write-unlink (literal ROOT/.git))",
    ]


async def test_the_network_is_the_proxys_port_or_nothing(mac):
    profile = await mac.profile()
    network = [rule for rule in profile.rules if "(allow network" in rule and mac.managers[0].session.temp not in rule]
    assert network == [f'(allow network-outbound (remote tcp "localhost:{profile.proxy_port}"))']
    assert "network" not in (await mac.configure(read_only=True).profile()).text


async def test_of_the_users_temp_folder_only_what_mktemp_makes_can_be_written(mac):
    [pattern] = re.findall(r'allow file-write\* \(regex #"(.*?)"', (await mac.profile()).text)
    is_granted = {
        "/private/var/folders/ab/c_d0000gn/T/tmp.Xq3ZtY9wLp": True,
        "/private/var/folders/ab/c_d0000gn/T/tmp.Xq3ZtY9wLp/build/a.o": True,
        "/private/var/folders/ab/c_d0000gn/T/com.example.app/state": False,
        "/private/var/folders/ab/c_d0000gn/C/tmp.Xq3ZtY9wLp": False,
    }
    assert {path: bool(re.search(pattern, path)) for path in is_granted} == is_granted


async def test_terminals_certificates_and_a_server_of_its_own(mac):
    offline = (await mac.configure(read_only=True).profile()).text
    assert '(literal "/dev/ptmx")' in offline and "trustd" not in offline
    rules = (await mac.configure(allow_local_binding=True).profile()).rules
    assert '(allow mach-lookup (global-name "com.apple.trustd.agent"))' in rules
    assert '(allow network-outbound (remote ip "localhost:*"))' in rules
