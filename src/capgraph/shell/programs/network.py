"""Which commands use the network, and the hosts that their words name. Only `[flow]` needs to know."""

import re
from collections.abc import Sequence

from capgraph.shell.words import known, shown, word_set

CLIENTS = word_set("curl wget http https httpie xh aria2c lynx links w3m")
"""Programs whose operands are URLs, with or without a scheme."""
REMOTE_SHELLS = word_set("ssh sftp ftp telnet nc ncat netcat socat dig nslookup host ping")
"""Programs that take a host as an operand."""
COPIERS = word_set("scp rsync git")
"""Programs that take `host:path` as an operand."""
FETCHING = {
    "git": word_set("clone fetch pull ls-remote"),
    **dict.fromkeys(("gh", "glab"), word_set("api issue pr mr gist release search repo run")),
}
"""These subcommands print untrusted text, from a host that the project's settings name."""
URL = r"(?i)(?:^|[=\s])(?!file:)[a-z][a-z0-9+.-]*://(?:[^/?#\s]*@)?(\[[^\]]*\]|[^/?#:\s]+)"
BARE_HOST = r"(?:[^/@\s]*@)?([^/?#:@\s]+)(?::\d+)?(?:[/?#].*)?"
LOOPBACK = r"localhost|127(?:\.\d+){3}|\[::1\]|0\.0\.0\.0"
FILE_OPTIONS = word_set("""
    -o --output -O --output-document -d --data --data-raw --data-binary --data-urlencode -F --form -H --header -T -u
    --upload-file -X --request -A --user-agent -w --write-out -m --max-time -K --config -c -b -i -p -l -P --json --retry
""")
"""Options whose value is not a host, unless it is a whole URL."""
SWITCHES = {"curl": word_set("-O -i -l -p"), "wget": word_set("-c -b -d -m -p -F -H"), "nc": word_set("-l -u -d")}


def network_use(family: str, words: Sequence[str], nature: str) -> tuple[bool, tuple[str, ...]]:
    """Whether the command uses the network, and the hosts. A computed host shows as `…`, which nothing vouches for."""
    if nature not in ("other", "runner") or (family == "git" and tuple(words[:1]) in (("commit",), ("tag",))):
        return False, ()
    hosts = [host for word in words if "://" in word and " " not in word for host in re.findall(URL, word)]
    if family in CLIENTS or family in REMOTE_SHELLS:
        valued = FILE_OPTIONS - SWITCHES.get(family, frozenset())
        pairs = zip(("", *words), words, strict=False)
        operands = [word for before, word in pairs if before not in valued and not word.startswith("-")]
        bare = (re.fullmatch(BARE_HOST, word) for word in operands if "://" not in word)
        named = [
            found[1]
            for found in bare
            if found and (re.search(r"[.]|^\d{6}|^localhost$", found[1]) or not known(found[1]))
        ]
        hosts += named if family in CLIENTS else (named or operands)[:1]
        hosts = hosts or (["…"] if operands or {"-K", "--config", "-i", "--input-file"}.intersection(words) else [])
    elif family in COPIERS:
        remote = r"(?:[^/@\s]*@)?([^/:@\s]+):(?!//).*" if family != "git" else r"[^/@\s]+@([^/:@\s]+):.*"
        hosts += (found[1] for word in words if not word.startswith("-") and (found := re.fullmatch(remote, word)))
    remote_hosts = tuple(shown(host) for host in dict.fromkeys(hosts) if not re.fullmatch(LOOPBACK, host))
    return bool(remote_hosts or (words and words[0] in FETCHING.get(family, ()))), remote_hosts
