"""What is known about programs, in the shape of `[programs.NAME]`. `entries.Program` lists the keys.

An option that is left out is read as taking no value, which errs towards seeing more paths. So list an option under
`text` only if it always takes a value, and never leave out one that reads, writes or runs something.
This is Python, not TOML, so that it loads from bytecode. It is one file, so that there is one place to look.
"""

from typing import Any

Entry = dict[str, Any]


def _each(names: str, entry: Entry) -> dict[str, Entry]:
    return dict.fromkeys(names.split(), entry)


def _reader(operands: str = "read*", **keys: Any) -> Entry:
    return {"nature": "reads", "operands": operands, **keys}


def _editor(operands: str = "write*", **keys: Any) -> Entry:
    return {"nature": "edits", "operands": operands, **keys}


def _wrapper(operands: str = "command", **keys: Any) -> Entry:
    return {"nature": "wrapper", "operands": operands, **keys}


def _runner(operands: str = "command", **keys: Any) -> Entry:
    return {"nature": "runner", "operands": operands, **keys}


def _formatter(files: str, **keys: Any) -> Entry:
    """An entry for a formatter. It always rewrites its operands, unless `in_place` lists the options that make it."""
    always = {} if "in_place" in keys else {"operands": "edit*", "dry": "--check --diff --check-only -check"}
    return {"files": files, **always, **keys}


CUSTOMARY = {
    "text": "--exclude --exclude-dir --ignore --ignore-pattern --message --title",
    "output": "--out -out --output --output-file --outfile --outFile --out-file --output-dir --outdir --outDir"
    " --out-dir --output-path --dest --destination --log-file --logfile --junitxml --junit-xml",
    "fixes": "--write --fix --in-place --inplace",
    "dry": "--dry-run",
}
"""What these options mean to any program of the nature `other`, unless its entry lists them."""

_NAMES: Entry = {"operands": "text*"}
_RECURSIVE = "-r -R --recursive"
_FORCE = "-f=--force"
_OWNERSHIP: Entry = {"operands": "text write*", "recursive": "-R --recursive", "synonyms": "-R=--recursive"}
_COPIES: Entry = {"operands": "path* output"}
_INFORMS: Entry = {"informs": "--version"}
_FD_EXEC = "-x -X --exec --exec-batch"

# Programs that only read.
_READERS = {
    **_each(
        ": true false echo printf pwd whoami id uname nproc seq sleep expr basename dirname which type tr yes tty"
        " groups uptime locale getconf free df cal dirs umask times help pgrep realpath readlink"
        " ulimit clear tput printenv",
        _reader("text*"),
    ),
    **_each(
        "cat tac nl rev strings od hexdump fold fmt expand unexpand paste join comm cmp column pr zcat bzcat xzcat",
        _reader(),
    ),
    **_each(
        "md5sum sha1sum sha256sum sha512sum shasum b2sum cksum", _reader(strict=True, switches="-b -t --tag", text="-a")
    ),
    **_each("head tail", _reader(text="-n -c --lines --bytes")),
    **_each("egrep fgrep rgrep zgrep", {"like": "grep"}),
    **_each("gawk mawk nawk", {"like": "awk"}),
    "gsed": {"like": "sed"},
    "ls": _reader("list*", implied=".", text="-I -w --ignore --width"),
    "stat": _reader("text*"),
    "du": _reader("text*", read="-X --exclude-from --files0-from"),
    "tree": _reader("list*", implied=".", text="-L -I -P", write="-o", risky="-R --fromfile"),
    "file": _reader(read="-m --magic-file", listing="-f --files-from", risky="-C --compile"),
    "wc": _reader(listing="--files0-from"),
    "cut": _reader(text="-d -f -c -b --delimiter --fields --characters --bytes"),
    "base64": _reader(text="-w --wrap", write="-o --output"),
    "xxd": _reader("read write", text="-l -s -c -g -len -cols -seek"),
    "uniq": _reader("read write*", text="-f -s -w"),
    "shuf": _reader(text="-n -i", read="--random-source", write="-o --output"),
    "iconv": _reader(text="-f -t", write="-o --output"),
    "date": _reader(
        "text*", strict=True, text="-d --date -r", read="-f --file", attached="-I --iso-8601", switches="-u --utc -R"
    ),
    "arch": _reader("command"),  # on macOS, `arch` runs a command
    "hostname": _reader("", strict=True, switches="-f -s -i -I"),
    "ps": {"operands": "text*"},
    "sort": _reader(
        text="-k -t -S --key --field-separator",
        read="--random-source",
        write="-o --output -T --temporary-directory",
        script="--compress-program",
        listing="--files0-from",
    ),
    "diff": _reader(
        "tree*",
        text="-I -L -F -W -U -C --label",
        read="-X --exclude-from",
        listing="--from-file --to-file",
        skip="-x --exclude",
        prune="-x --exclude",
    ),
    "grep": _reader(
        "text read*",
        implied=".",
        text="-e --regexp -m --max-count -A -B -C -d -D --after-context --before-context --context --label",
        read="-f --file --exclude-from",
        instead="-e --regexp -f --file",
        recursive=f"{_RECURSIVE} --dereference-recursive",
        follow="-R --dereference-recursive",
        only="--include",
        skip="--exclude",
        prune="--exclude-dir",
    ),
    "rg": _reader(
        text="-e --regexp -g --glob --iglob -t --type -T --type-not --type-add -m --max-count -A -B -C --context -r"
        " --replace -M --max-columns -j --threads -d --max-depth --color --sort -E --encoding --max-filesize",
        read="-f --file --ignore-file",
        instead="-e --regexp -f --file --files",
        script="--pre --hostname-bin",
        risky="--pre",
        follow="-L --follow",
    ),
    **_each("ag ack", {"operands": "text tree*", "implied": ".", "script": "--pager"}),
    "fd": _reader("text list*", text="-e -t -d -E --extension --type --exclude", command=_FD_EXEC, risky=_FD_EXEC),
    "fdfind": {"like": "fd"},
    "jq": _reader("text read*", text="--indent", read="-f --from-file -L", instead="-f --from-file"),
    "yq": {"operands": "path*", "in_place": "-i --inplace --in-place"},
    "find": _reader(),
    "sed": _reader(
        "text read*",
        text="-e --expression -l",
        read="-f --file",
        instead="-e --expression -f --file",
        in_place="-i -I --in-place",
        attached="-i -I --in-place",
    ),
    "awk": _reader(
        "text read*",
        strict=True,
        text="-F -v -e --field-separator --assign --source",
        read="-f --file -i --include -E",
        instead="-f --file -e --source -E",
    ),
    **_each("less more bat", {"operands": "read*"}),
    **_each("man info tldr whatis whereis apropos service", _NAMES),
}

# Programs that write files.
_WRITERS = {
    "rm": _editor("remove*", recursive=_RECURSIVE, synonyms=f"-r=-R=--recursive {_FORCE}"),
    **_each("rmdir unlink", _editor("remove*")),
    "mkdir": _editor(text="-m --mode"),
    "touch": _editor(text="-d -t -r --date --reference"),
    "tee": _editor(),
    "cp": _editor(
        text="-t --target-directory -S --suffix",
        recursive=f"{_RECURSIVE} -a --archive",
        follow="-L --dereference",
        switches="--symbolic-link --link --parents --no-target-directory",
        synonyms="-r=-R=--recursive",
    ),
    "mv": _editor(text="-t --target-directory -S --suffix"),
    "ln": {"text": "-t --target-directory -S --suffix"},
    "install": {"text": "-t --target-directory -S --suffix -m --mode -o -g", "script": "--strip-program"},
    "rsync": {
        "text": "--exclude --include --filter -f",
        "recursive": "-r -a --recursive --archive",
        "follow": "-L --copy-links",
        "script": "-e --rsh --rsync-path",
        "listing": "--files-from",
        "write": "--log-file",
    },
    "scp": {"operands": "read* output", "text": "-P -i -o -F -J", "recursive": "-r", "script": "-S"},
    "dd": {},
    "tar": {
        "text": "-f --file -C --directory --exclude --strip-components --checkpoint-action -b",
        "read": "-X --exclude-from",
        "write": "--index-file -g --listed-incremental",
        "listing": "-T --files-from",
        "script": "-I --use-compress-program --to-command -F --info-script --new-volume-script --rsh-command",
        "follow": "-h --dereference",
    },
    "zip": {"operands": "write read*", "recursive": "-r -R --recurse-paths", "text": "-x -P", "script": "-TT"},
    "unzip": {"operands": "read text*", "text": "-d -P -x", "dry": "-l -t -p -c -v -Z"},
    **_each(
        "gzip gunzip bzip2 bunzip2 xz unxz zstd",
        {"operands": "edit*", "recursive": "-r --recursive", "dry": "-c -k -t -l --stdout --keep --test --list"},
    ),
    "sd": {"operands": "text text edit*", "dry": "-p --preview"},
    "rename": {"operands": "text write*", "dry": "-n"},
    **_each("shred trash", {"operands": "remove*", "text": "-n -s"}),
    "truncate": {"operands": "write*", "text": "-s --size -r --reference"},
    "chmod": {**_OWNERSHIP, "instead": "--reference -r -w -x -X -s -t -u -g -o"},  # `-x` is a mode
    **_each("chown chgrp", {**_OWNERSHIP, "instead": "--reference"}),
    **_each(
        "sponge mkfifo dos2unix unix2dos ed ex vi vim nvim nano emacs sudoedit", {"operands": "write*", "text": "-c"}
    ),
    **_each("split csplit", {"operands": "read text*", "text": "-l -b -n -a", "script": "--filter"}),
    "patch": {"operands": "edit read", "read": "-i --input", "write": "-o --output", "text": "-p", "folder": "-d"},
    "mktemp": _NAMES,
    **_each("pg_dump pg_dumpall", {"write": "-f --file"}),
    "curl": {
        "text": "-X --request -A -u --user -m --max-time -w",
        "read": "-T --upload-file -K --config",
        "write": "-o --output -D --dump-header -c --cookie-jar --trace --trace-ascii --stderr",
        "synonyms": "-X=--request -d=--data -k=--insecure",
    },
    "wget": {"read": "-i --input-file --post-file --body-file", "write": "-O --output-document -o --output-file -a"},
    **_each(
        "perl ruby",
        {"operands": "text path*", "text": "-e -E -I -M", "instead": "-e -E", "in_place": "-i", "attached": "-i"},
    ),
    **_each("gcc g++ cc c++ clang clang++ rustc", {"write": "-o", **_INFORMS}),
}

# Formatters and linters.
_PYTHON = "*.py *.pyi *.ipynb"
_JAVASCRIPT = "*.js *.jsx *.mjs *.cjs *.ts *.tsx *.vue"
_PYTHON_SETTINGS = {"text": "-l --line-length --target-version --profile --select --extend-exclude", "output": "-o"}
_FORMATTERS = {
    **_each("black isort", _formatter(_PYTHON, **_PYTHON_SETTINGS, read="--config --settings-file")),
    **_each("autopep8 yapf autoflake", _formatter(_PYTHON, in_place="-i --in-place")),
    "ruff": {
        "commands": {
            "format": _formatter(_PYTHON, **_PYTHON_SETTINGS, implied=".", read="--config"),
            "check": _formatter(_PYTHON, **_PYTHON_SETTINGS, implied=".", read="--config", in_place="--fix --fix-only"),
        }
    },
    "prettier": _formatter(
        f"{_JAVASCRIPT} *.json *.yaml *.yml *.md *.css *.scss *.html",
        in_place="--write -w",
        read="--config --ignore-path",
    ),
    "eslint": _formatter(_JAVASCRIPT, in_place="--fix", read="-c --config", text="--ext"),
    **_each("gofmt goimports gofumpt", _formatter("*.go", in_place="-w")),
    "shfmt": _formatter("*.sh *.bash", in_place="-w"),
    "rustfmt": _formatter("", text="--edition"),
    "clang-format": _formatter("", in_place="-i"),
}

# Programs that only start another command, and so need no rule themselves.
_WRAPPERS = {
    **_each("sh dash ash zsh ksh mksh fish csh tcsh rbash", {"like": "bash"}),
    **_each("nohup noglob unbuffer chronic", _wrapper()),
    **_each("busybox toybox", _wrapper()),
    "bash": _wrapper(),
    "env": _wrapper(
        text="-u --unset -S --split-string",
        folder="-C --chdir",
        switches="-i --ignore-environment -0 -v",
        risky="-S --split-string",
    ),
    "timeout": _wrapper(
        "text command", text="-k -s --kill-after --signal", switches="-v --verbose --foreground --preserve-status"
    ),
    "gtimeout": {"like": "timeout"},
    "time": _wrapper(text="-f --format", write="-o --output", switches="-p -v -l -a --verbose --portability"),
    "nice": _wrapper(text="-n --adjustment", switches="-#"),
    "ionice": _wrapper(text="-c -n --class --classdata", switches="-t"),
    "stdbuf": _wrapper(text="-i -o -e --input --output --error"),
    "setsid": _wrapper(switches="-f -w -c --fork --wait"),
    "caffeinate": _wrapper(text="-t", switches="-d -i -m -s -u"),
    "taskset": _wrapper("text command", switches="-c -a --cpu-list"),
    "chrt": _wrapper("text command", switches="-b -f -i -o -r"),
    "flock": _wrapper("write command", text="-w -E --timeout", script="-c --command", switches="-n -s -x -e -u -o"),
    "watch": _wrapper("script", text="-n --interval", switches="-d -t -b -e -g -c -p --differences --color"),
    "xargs": _wrapper(
        text="-I -J -n -L -P -s -d -E --max-args --max-procs --max-chars --delimiter",
        read="-a --arg-file",
        attached="-i -l -e --replace --max-lines --eof",
        switches="-0 -r -t -x --null --no-run-if-empty --verbose",
    ),
}

# Interpreters, and programs that start another command and need a rule of their own.
_RUN_NODE = _runner(
    text="-p --package -w --workspace --filter", script="-c --call", switches="-y --yes --no --no-install -q"
)
_RUNNERS = {
    "sudo": _runner(
        text="-u -g -p -C -T -U -r -t --user --group", folder="-D --chdir", switches="-E -H -n -S -i -s -k -e"
    ),
    "doas": {"like": "sudo"},
    **_each("su runuser sg script", _runner("text*", script="-c --command")),
    **_each("at batch", _runner("text*", read="-f")),
    **_each(
        "pkexec fakeroot unshare nsenter setpriv prlimit numactl systemd-run firejail bwrap proxychains torsocks",
        _runner(),
    ),
    **_each("valgrind xvfb-run entr dotenv ccache sshpass rlwrap eatmydata nocache retry", _runner()),
    **_each("watchexec screen corepack sandbox-exec xcrun daemonize cpulimit", _runner()),
    "cross-env": {"like": "env", "nature": "runner"},
    "gdb": _runner("path*", command="--args"),
    "nodemon": {"script": "-x --exec"},
    "perf": {"commands": _each("stat record", _runner(text="-e -o"))},
    "tmux": {"commands": _each("new new-session new-window split-window", _runner("script", text="-s -n -t -c"))},
    "nix": {"commands": _each("develop shell", _runner("text*", command="-c --command"))},
    **_each("strace ltrace", _runner(text="-e -p -s", write="-o", switches="-f -c -t")),
    **_each("chroot faketime gosu setarch", _runner("text command")),
    **_each("npx bunx pnpx", _RUN_NODE),
    "uvx": _runner(text="--from --with --python -p"),
    "parallel": _runner("script", text="-j --jobs -n -I", switches="-0 -k"),
    **_each(
        "hyperfine concurrently", _runner("script*", text="-w -r --warmup --runs -n", script="-p --prepare --setup")
    ),
    "nix-shell": _runner("text*", script="--run --command"),
    "python": _runner("path*", text="-c -W -X", command="-m", informs="--version -V"),
    "node": {"text": "-e -p --eval --print", "informs": "--version -v"},
    "java": {"informs": "--version -version"},
    "ssh": {"operands": "text*", "read": "-F"},
    **_each("poetry pipenv pdm hatch rye pixi pipx", {"folder": "-C --directory", "commands": {"run": _runner()}}),
    **_each("conda mamba micromamba", {"commands": {"run": _runner(text="-n -p --name --prefix")}}),
    **_each("bundle rbenv pyenv asdf", {"commands": {"exec": _runner()}}),
    **_each("direnv nvm", {"commands": {"exec": _runner("text command")}}),
    "rustup": {"commands": {"run": _runner("text command")}},
    "coverage": {"commands": {"run": _runner("path*", command="-m")}},
    "uv": {
        **_INFORMS,
        "folder": "--directory --project",
        "switches": "-q --quiet -v --verbose --offline --no-cache",
        "commands": {
            "run": _runner(
                text="--with --python -p",
                harmless="--extra --group --only-group --no-group --package",
                read="--env-file",
                folder="--directory",
                switches="-q -m --frozen --locked --no-sync --all-extras --all-groups --dev --no-dev --no-project",
            ),
            "tool": {"commands": {"run": _runner(text="--from --with")}},
        },
    },
}

# Package managers and build tools.
_SCRIPTS: Entry = {"operands": "text path*"}
_CARGO: Entry = {"text": "--config -p --package --bin --features", "risky": "--config"}
_GO: Entry = {"script": "-exec -toolexec -vettool", "write": "-o", "text": "-run -bench -tags"}
_BUILDERS = {
    "npm": {
        "folder": "--prefix -C",
        "text": "--registry",
        "harmless": "-w --workspace --loglevel",
        "switches": "-s --silent -q --quiet --workspaces",
        "informs": "--version -v",
        "risky": "--script-shell --node-options --userconfig",
        "aliases": {
            **dict.fromkeys(("i", "in", "ins", "inst", "insta", "instal", "isnt", "isntall", "add"), "install"),
            **dict.fromkeys(("un", "unlink", "remove", "rm", "r"), "uninstall"),
            **dict.fromkeys(("pu", "pub", "publ", "publi", "publis"), "publish"),
            **dict.fromkeys(("run-script", "rum", "urn"), "run"),
            **dict.fromkeys(("t", "tst"), "test"),
            "x": "exec",
            "up": "update",
            "clean-install": "ci",
        },
        "commands": {
            **_each("run test start", {**_SCRIPTS, "risky": "--script-shell --node-options --userconfig"}),
            **_each("install uninstall", {"synonyms": "-g=--global"}),
            "exec": _RUN_NODE,
        },
    },
    "pnpm": {
        "folder": "-C --dir --cwd",
        "harmless": "--filter -F workspace",
        "switches": "-s --silent -r --recursive recursive -w --workspace-root",
        "aliases": {"i": "install", "rm": "remove", "x": "exec", "t": "test"},
        "commands": {
            **_each("add install remove link ln unlink patch env list ls pack publish version test", {}),
            **_each("exec dlx", _RUN_NODE),
            "run": _SCRIPTS,
        },
    },
    **_each("yarn bun", {"like": "pnpm"}),
    "make": {
        "tasks": True,
        "folder": "-C --directory",
        "read": "-f --file --makefile",
        "text": "-E --eval",
        "risky": "-E --eval",
        "switches": "-s -k --silent --no-print-directory",
        "attached": "-j --jobs",
    },
    **_each("mvn mvnw", {"tasks": True, "harmless": "-pl -T", "switches": "-q -B -e -o -am -ntp --quiet --batch-mode"}),
    **_each(
        "gradle gradlew",
        {
            "tasks": True,
            "folder": "-p --project-dir",
            "text": "-x --exclude-task --tests",
            "harmless": "--console",
            "switches": "-q --quiet --no-daemon --offline --stacktrace --info",
        },
    ),
    **_each("rake sbt ant", {"tasks": True}),
    "cargo": {
        **_INFORMS,
        "switches": "-q --quiet -v --offline --locked --frozen +stable +beta +nightly",
        "harmless": "--color",
        "text": "--config",
        "risky": "--config",
        "aliases": {"b": "build", "c": "check", "r": "run", "t": "test", "rm": "remove"},
        "commands": {
            **_each("build check run clippy", _CARGO),
            "test": {**_CARGO, **_NAMES},
        },
    },
    "go": {
        "folder": "-C",
        "commands": {**_each("build test run vet install", _GO), "version": _reader("read*")},
    },
    "pip": {"text": "--python", "commands": {"install": {"read": "-r --requirement", "synonyms": "-U=--upgrade"}}},
    "pytest": {"text": "-k -m"},
}

# Clients of containers, clouds and other services.
_OF_CONTAINERS = "run exec rm stop kill start restart logs cp"
_DOCKER: Entry = {
    **_INFORMS,
    "text": "-H --host -c --context --config --tlscacert --tlscert --tlskey",
    "harmless": "-l --log-level",
    "switches": "-D --debug --tls --tlsverify",
    "aliases": {
        **{f"container {verb}": verb for verb in _OF_CONTAINERS.split()},
        **{f"image {verb}": verb for verb in ("build", "push", "pull", "tag")},
        **{f"{noun} remove": f"{noun} rm" for noun in ("volume", "network")},
        **dict.fromkeys(("image rm", "image remove"), "rmi"),
        **dict.fromkeys(("image ls", "image list"), "images"),
        **dict.fromkeys(("container ls", "container list"), "ps"),
        "container remove": "rm",
    },
    "commands": {
        **_each("ps images logs stop rm rmi pull push", _NAMES),
        "cp": _COPIES,
        "compose": {
            "read": "-f --file --env-file",
            "harmless": "-p --project-name --profile",
            "commands": {
                **_each("up logs ps build stop restart", _NAMES),
                "down": {**_NAMES, "synonyms": "-v=--volumes"},
            },
        },
    },
}
_GITHUB: Entry = {"text": "-t -b --body -l --label -S --search", "read": "-F --body-file"}
_STORE: Entry = {"commands": {**_each("ls list", _NAMES), **_each("cp mv sync", _COPIES)}}
_SERVICES = {
    **_each("docker podman", _DOCKER),
    **_each(
        "kubectl oc",
        {
            "harmless": "-n --namespace --context",
            "synonyms": "-n=--namespace",
            "commands": {
                **_each("get describe delete edit patch", {**_NAMES, "read": "-f --filename"}),
                "logs": _NAMES,
                "cp": _COPIES,
            },
        },
    ),
    "helm": {
        "harmless": "-n --namespace --kube-context",
        "synonyms": "-n=--namespace",
        "aliases": {**dict.fromkeys(("delete", "del", "un"), "uninstall"), "ls": "list"},
        "commands": _each("list status uninstall", _NAMES),
    },
    **_each(
        "terraform tofu",
        {**_INFORMS, "folder": "-chdir", "commands": {"fmt": _formatter("*.tf *.tfvars", implied=".")}},
    ),
    "aws": {
        **_INFORMS,
        "harmless": "--region --profile --output",
        "switches": "--no-cli-pager --no-paginate --debug",
        "commands": {"s3": _STORE},
    },
    "gcloud": {
        "harmless": "--project",
        "switches": "-q --quiet alpha beta",
        "commands": _each("secrets storage", _STORE),
    },
    "gsutil": {**_STORE, "switches": "-m -q"},
    "vault": {"commands": {"secrets": _STORE}},
    "gh": {
        **_INFORMS,
        "harmless": "-R --repo",
        "aliases": {f"{noun} new": f"{noun} create" for noun in ("pr", "issue", "release", "repo", "gist")},
        "commands": _each(
            "pr issue",
            {
                "harmless": "-R --repo",
                "aliases": {"ls": "list"},
                "commands": _each("create edit list comment", _GITHUB),
            },
        ),
    },
}

# git. What a table cannot say of it is in `git.py`.
_DIFFS = {
    "text": "-n --max-count --grep --author --committer --since --until --after --before -S -G -L --skip",
    "read": "-O",
    "write": "--output",
    "attached": "-U -M -C -B -l",
    "switches": "--text",
}
_REMOTE = {"operands": "text*", "script": "--upload-pack --receive-pack --exec"}
_LISTS = "-l --list --contains --no-contains --merged --no-merged --points-at --sort --format --color --no-color"
_GIT = {
    "folder": "-C",
    "text": "-c --git-dir --work-tree --namespace --config-env --super-prefix --attr-source",
    "risky": "--exec-path --config-env --git-dir --work-tree",
    "switches": "--no-pager -P --no-optional-locks --literal-pathspecs --no-replace-objects --version",
    "aliases": {"stage": "add", "annotate": "blame"},
    "commands": {
        **_each(
            "diff log show whatchanged shortlog diff-tree diff-index rev-list range-diff", _reader("text*", **_DIFFS)
        ),
        **_each(
            "status rev-parse ls-tree cat-file describe merge-base name-rev for-each-ref show-ref show-branch cherry"
            " count-objects check-ignore check-attr version var",
            _reader("text*"),
        ),
        "diff-files": _reader("text*", **_DIFFS),
        "ls-files": _reader("text*", read="-X --exclude-from"),
        "blame": _reader("text*", text="-L", read="--contents -S --ignore-revs-file"),
        "grep": _reader(
            "text*",
            text="-e -A -B -C -m",
            read="-f",
            instead="-e -f",
            script="-O --open-files-in-pager",
            risky="-O --open-files-in-pager",
            attached="-O --open-files-in-pager",
        ),
        "branch": _reader(
            "text*",
            strict=True,
            switches=f"{_LISTS} -a --all -r --remotes -v --verbose --show-current",
            synonyms=f"-d=--delete -m=--move {_FORCE} -D=--delete+--force",
        ),
        "tag": _reader("text*", strict=True, switches=_LISTS, attached="-n", synonyms=f"-d=--delete {_FORCE}"),
        "symbolic-ref": _reader("text", strict=True, switches="--short -q"),
        "remote": _reader("", strict=True, switches="-v --verbose", commands={"get-url": _reader("text*")}),
        "reflog": _reader("", **_DIFFS, commands={"show": _reader("text*", **_DIFFS)}),
        "stash": {"text": "-m", "commands": {**_each("list show", _reader("text*", **_DIFFS)), "push": {"text": "-m"}}},
        "worktree": {"commands": {"list": _reader(""), "add": {"operands": "write text", "text": "-b -B"}}},
        "submodule": {
            "switches": "-q --quiet",
            "commands": {"status": _reader("text*"), "foreach": {"operands": "script", "switches": "--recursive -q"}},
        },
        "bisect": {"commands": {"run": {"operands": "command"}}},
        "config": {
            "operands": "text*",
            "read": "-f --file",
            "switches": "--get --get-all --get-regexp -l --list --global --local --system --show-origin --bool",
        },
        "commit": {
            "text": "-m --message -C -c --author --date --trailer",
            "read": "-F --file -t --template",
            "attached": "-S -u",
            "synonyms": "-n=--no-verify -a=--all",
        },
        "add": {"synonyms": f"-A=--all {_FORCE}"},
        "push": {**_REMOTE, "text": "-o --push-option", "synonyms": f"{_FORCE} -d=--delete -u=--set-upstream"},
        **_each("fetch pull ls-remote", _REMOTE),
        "clone": {
            "operands": "path write",
            "text": "-b --branch --depth -o -j -c --config --filter --template",
            "script": "-u --upload-pack",
            "risky": "-c --config --template",
        },
        **_each("merge revert cherry-pick notes", {"operands": "text*", "text": "-m", "read": "-F --file"}),
        "rebase": {"operands": "text*", "script": "-x --exec", "synonyms": "-i=--interactive"},
        **_each("reset switch", _NAMES),
        "checkout": {"operands": "text*", "text": "-b -B", "synonyms": _FORCE},
        "restore": {"operands": "text*", "text": "-s --source"},
        "clean": {"operands": "text*", "text": "-e --exclude", "synonyms": _FORCE},
        "rm": {"operands": "remove*", "recursive": "-r"},
        "mv": _NAMES,
        **_each("apply am", {"output": "--directory"}),
        "archive": {**_REMOTE, "write": "-o --output", "read": "--add-file"},
        "format-patch": {"operands": "text*", "write": "-o --output-directory --output"},
        **_each("difftool mergetool", {"script": "-x --extcmd"}),
        "filter-branch": {
            "script": "--tree-filter --index-filter --env-filter --msg-filter --commit-filter --parent-filter --setup"
        },
    },
}

TABLE: dict[str, Entry] = {
    **_READERS,
    **_WRITERS,
    **_FORMATTERS,
    **_WRAPPERS,
    **_RUNNERS,
    **_BUILDERS,
    **_SERVICES,
    "git": _GIT,
}
