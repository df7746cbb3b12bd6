#!/bin/sh
# A tour of examples/team. It needs no key and no model, and stops if a command does not end as it should.
set -u
cd "$(dirname "$0")/.."

step() {  # title, expected exit status, arguments
  printf '\n\n== %s\n$ capgraph -C examples/team --trust %s\n\n' "$1" "$3"
  eval "capgraph -C examples/team --trust $3" </dev/null 2>&1
  status=$?
  case " $2 " in *" $status "*) ;; *) echo "demo: that ended with status $status, not $2" >&2; exit 1 ;; esac
}

step "What the main thread sees, and why" 0 "show"
step "The reviewer has a list of its own" 0 "show --agent reviewer"
step "The fixer runs in the background" 0 "show --agent fixer"
step "Why is a tool missing?" 0 "explain mcp__git__git_reset"
step "A deferred tool is found by what it does" 0 "search 'what time is it in another city' -n 2"
step "A verdict follows what a command means" 1 "check Bash 'git status && git -C shop push'"
step "An allowed call runs, on a real MCP server" 0 "call mcp__time__get_current_time Asia/Tokyo"
step "A denied call does not" 1 "call Bash 'cd shop && cat ../secrets/*.key'"
if capgraph -C examples/team --trust check Bash 'python3 tools/backup.py' >/dev/null 2>&1; then
  step "A rule allows this script" 0 "check Bash 'python3 tools/backup.py'"
  shown=$(step "It runs, and still cannot get the secret" 0 "call Bash 'python3 tools/backup.py'") || exit 1
  printf '%s\n' "$shown"
  case $shown in *"payments.key: [Errno 13]"*) ;; *) echo "demo: the secret was not kept" >&2; exit 1 ;; esac
else
  step "No sandbox here can confine a script, so it does not run" "1 3" "check Bash 'python3 tools/backup.py'"
fi
printf '\n\n== A support agent reads an injected review: a condition, a quota and flow hold\n'
printf '$ python examples/support/hijacked.py\n\n'
python examples/support/hijacked.py || exit 1
printf '\nTo run these yourself: . .venv/bin/activate\n'
