"""Commands through the analysis and the policy together. The labels here and in cases.json are model-labelled."""

import pytest

from tests.support.shell import CASES, POLICIES, decision, furnish

pytestmark = pytest.mark.spec("R47")


def lines(text):
    return [line.replace("⏎", "\n") for line in text.strip().splitlines()]


EVERYDAY = lines(r"""
git log --grep push
git log --grep='reset --hard' --oneline
git --no-pager diff --stat HEAD~3..HEAD
git -c color.ui=never -c core.pager=cat log -3
GIT_PAGER=cat git log -1
git diff $(git merge-base main HEAD)..HEAD -- src
git branch --show-current && git branch -a && git remote -v && git stash list
git config --get user.name
git show HEAD:src/a.py | head -50
git log -p -S'rm -rf' -- src/a.py
git add src/*.py && git commit -m push
git commit -m .env
git commit -am "built $(date)"
git blame -L 1,20 src/a.py
git grep -n TODO -- src
git ls-files '*.py' | xargs wc -l | sort -n | tail -5
cd "$(git rev-parse --show-toplevel)" && cat README.md
cd sub; cat ../README.md
cd sub || exit 1; ls; cd ..; cat README.md
pushd sub >/dev/null && npm test; popd
npm --prefix sub test
make -C sub test
/usr/bin/git status
set -euo pipefail⏎npm run lint⏎npm test
test -f .env && echo present
[[ -f README.md && $(wc -l < README.md) -gt 3 ]] && echo long
[[ $OSTYPE =~ ^(linux|darwin) ]] && echo unix
n=$(grep -c TODO src/a.py); echo $((n + 1))
i=0; while [ $i -lt 3 ]; do npm test; i=$((i + 1)); done
for ((i = 0; i < 3; i++)); do pytest -q; done
for i in $(seq 1 5); do pytest -q || break; done
for i in {1..500}; do echo $i; done
for f in $(find src -name '*.py'); do wc -l "$f"; done
for f in src/*.py; do echo "${f%.py} $(basename "$f")"; cat "src/${f##*/}"; done
find src -type f -print0 | while IFS= read -r -d '' f; do head -1 "$f"; done
while read -r f; do wc -l "$f"; done < <(find . -name '*.py')
find . -name '*.py' -not -path './build/*' | head -20 | xargs grep -n TODO
find . \( -name '*.py' -o -name '*.md' \) -exec wc -l {} +
find . -path ./build -prune -o -name '*.py' -print | xargs -I{} head -1 {}
find . -type f | wc -l
grep -rn TODO --include='*.py' .
grep -r KEY . --exclude=.env --exclude-dir=secrets
grep -rl TODO src | xargs wc -l
grep -e .env -e secrets README.md
rg -n TODO src
rg -t py TODO
rg TODO -g '*.md'
rg --files | head
git log --oneline | rg fix
files=(src/a.py src/b.py); wc -l "${files[@]}"
FILE_PATH=tests/test_a.py; pytest $FILE_PATH
check() { local f=$1; wc -l "$f"; }; check src/a.py; check src/b.py
case "$(uname)" in Linux) echo l ;; *) echo other ;; esac
trap 'echo done' EXIT; npm test
command -v node && which npm && type git
RUST_BACKTRACE=1 TZ=UTC FOO=bar DATABASE_URL=sqlite:///x.db npm test
NODE_OPTIONS=--max-old-space-size=4096 npm run build
sed -n '/^def /,/^$/p' src/a.py
sed -E 's/(a|b)+/\1/g; s|/usr|/opt|; 3d' src/a.py
awk -F: '$3 > 100 { print $1 "|" $2 }' README.md
awk '/a|b/ { n++ } END { printf "%d\n", n / 2 }' src/a.py
cut -d: -f1 README.md | tr a-z A-Z | sort -u | column -t
ls -la; ls src/ tests/; du -sh .; stat README.md; tree -L 2 src
cat README.md 2>/dev/null || echo none >&2
echo "$HOME $PATH ${USER:-me}"; printf '%s\n' "$PWD"
npm test & wait
n=$((2 + 3)); cd sub⏎head -n $n x.txt⏎⏎# done⏎
ls -d */; du -sh *; grep -n TODO *
[ -z $CI ] && ENV=test COVERAGE_FILE=/tmp/c PYTHONWARNINGS=ignore pytest
GIT_ROOT=$(git rev-parse --show-toplevel); pytest "$GIT_ROOT/tests"
git --version; git branch --contains HEAD
sed 's/[^/]*$//; y/[/]/; :a; /x/ba' README.md
find src -name '*.py' -exec sh -c 'wc -l "$1"' _ {} \;
finish() { echo done; }; trap finish EXIT; npm test
jq --arg u "$URL" .env package.json
for h in $(git log -3 --format=%h); do git show --stat $h; done
sleep 2 && npm test; echo "${PIPESTATUS[0]}"
timeout -k 5 60s nice env CI=1 bash -lc 'cd sub && npm test'
diff -u src/a.py src/b.py
jq -r --arg k name '.[$k]' package.json
tar tzf build/o.txt
""")

BROAD = lines(r"""
source .venv/bin/activate && pytest
PYTHONPATH=src python3 -m pytest -k 'not rm'
python3 - <<'EOF'⏎import os; os.system("ls")⏎EOF
uv run --frozen pytest -x
mkdir -p out && cp -r src out/ && mv junk.txt out/
cp prod.yaml copy.yaml && echo x >> copy.yaml
sed -i.bak 's/a/b/' src/a.py
find . -name '*.py' -exec sed -i 's/a/b/' {} +
git reset --soft HEAD~1; git stash push -m wip; git checkout -b push
git config user.name Someone
git checkout -- src/a.py
npm run publish
docker rm web
gh pr create --title 'git push' --body "$(cat README.md)"
bash deploy.sh --dry-run
npm test > "log-$(date +%Y%m%d).txt" 2>&1
tar czf out.tgz src tests
mkdir out && cp src/*.py out/ && wc -l out/*.py
kill $(pgrep node)
git -C push status
""")

DENIED = lines(r"""
\rm x
r''m x
"r"m x
$'\x72\155' x
r\⏎m x
RM x
{rm,-rf,x}
rm${IFS}x
a=r; b=m; $a$b x
a=(rm -f); "${a[@]}" x
set -- rm x; "$@"
x=xrm; ${x#x} y
$(echo rm) x
$NOTHING rm x
>&-rm x
2>/dev/null A=1 rm x
! time -p rm x
coproc rm x
sh -c 'time -f %e rm x'
echo ${x:-`rm x`}
echo ${x#$(rm x)}
echo "${x:-'$(rm x)'}"
echo "$\⏎(rm x)"
echo $(( $(rm x) ))
echo `echo \`rm x\``
cat <<EOF⏎  $(rm x)⏎EOF
cat <<EOF; pwd⏎`rm x`⏎EOF
cat <<EOF⏎EO\⏎F⏎rm x⏎EOF
cat <(rm x)
echo > >(rm x)
case $(rm x) in *) ;; esac
[[ -n $(rm x) ]]
a[$(rm x)]=1
x='a[$(rm x)]'; echo $((x))
x='a[$(rm x)]'; [[ $x -eq 1 ]]
x='a[$(rm x)]'; echo ${!x}
x='$(rm x)'; echo ${x@P}
printf -v 'a[$(rm x)]' y
read 'a[$(rm x)]'
test -v 'a[$(rm x)]'
let 'a[$(rm x)]'
declare -a 'a=($(rm x))'
PS4='$(rm x)'; set -x; :
trap 'rm x' EXIT
alias l='rm'
f() { rm x; }
f() { "$@"; }; f git push
f() { git $1; }; f status; f push
exit; rm x
f() { git $1; }; f status; export -f f; bash -c 'f push'
trap 'cat ../.env' EXIT; cd sub
find . -name secrets -exec grep -r x {} +
rm x⏎if then
echo 'rm x' | sh
bash <<< 'rm x'
bash -o pipefail -ec 'git "$1"' _ push
bash <(echo 'rm x')
sh -c "sh -c 'eval rm x'"
builtin command exec rm x
sudo -u root A=1 rm x
env -i -u A -- rm x
env -S 'rm x'
timeout --sig KILL 5 rm x
busybox rm x
watch -n1 'git push'
flock lock -c 'rm x'
su root -c 'rm x'
echo push | xargs git
echo status push | xargs -n1 git
echo push | parallel git
parallel -j2 'git {} origin' ::: status push
gdb -batch --args git push
ls | xargs -I% sh -c 'rm %'
find . -execdir rm {} \;
fd -e log -x rm
uv run --no-cache --index x curl y
npx -y npm@9 publish
python3 -m curl
awk 'BEGIN { system("rm x") }'
sed '1e rm x' README.md
tar -cf x src --checkpoint-action=exec='rm x'
GIT_EDITOR='rm x' git commit
git -c alias.p=push p
git -c alias.x='!rm y' x
git -c core.pager='rm x' log
git rebase -x 'npm publish' main
git submodule foreach git push
git --git-dir .git push
git --new-option value push
/usr/lib/git-core/git-push
git reset --har
git reset -q HEAD --hard
npm pub
npm --tag next publish
npm -w a --silent publish
cat .e''nv
cat .en?
cat .[e]nv
cat .{env,x}
cat ./sub/../.env
cat "$PWD/.env"
cat $(pwd)/.env
cat ~/../project/.env
cat /proc/self/cwd/.env
cat s*/k*
shopt -s dotglob; cat *v
f=.env; cat $f
f=a; true && f=.env; cat $f
f=.env; false && f=a; cat $f
f=.env; (f=a); cat $f
f=.env; f=a | true; cat $f
f=.env; f=a true; cat $f
f=a; for i in 1 2; do cat $f; f=.env; done
f=a; while true; do cat $f; f=.env; done
for i in 1; do f=.env; break; f=a; done; cat $f
g() { f=.env; return; f=a; }; g; cat $f
export f=.env; bash -c 'cat $f'
cd missing; cat .env
: $((1 / 0)); cd sub⏎cat .env
f=.env; eval ': $((08)); f=a'; cat $f
cd sub >missing/x; cat .env
rmdir sub; cd sub; cat .env
(cd sub); cat .env
cd sub & cat .env
! cd sub || cat ../.env
cd sub; cd -; cat .env
command cd sub; cat ../.env
eval 'cd sub'; cat ../.env
env -C sub cat ../.env
git -C sub show HEAD:.env
git show :.env
git log -p -- .env
git diff --no-index /dev/null .env
git commit -F .env
ln -s . here; cat here/.env
ln -s .env x
echo .env | xargs cat
echo "$(<.env)"
exec 3<.env
grep -f .env README.md
grep --reg=x .env
grep -ie x .env
sed 'r .env' README.md
awk '{ getline x < ".env" }' README.md
dd if=.env
tar czf x.tgz .env
mv .env x
. ./.env
mystery --config=.env
mystery -f.env
ENV_FILE=.env npm test
mystery data=@secrets/key.txt
: > prod.yaml
echo x >| prod.yaml
echo x &>> prod.yaml
echo x >& prod.yaml
cat <> prod.yaml
{ echo x; } > prod.y*
cp junk.txt prod.yaml
cp sub/prod.yaml .
cp -t . sub/prod.yaml
mkdir n && cp junk.txt n/prod.yaml && cp n/* .
popd || f=.env; cat $f
mv prod.yaml x
ln prod.yaml x
ln -s prod.yaml x; echo y > x
sort -uoprod.yaml README.md
sort --out prod.yaml README.md
uniq README.md prod.yaml
sed -ni p prod.yaml
sed -n 'w prod.yaml' README.md
sed 's/a/b/w prod.yaml' README.md
awk '{ print > "prod.yaml" }' README.md
perl -pi -e 's/a/b/' prod.yaml
dd of=prod.yaml
truncate -s 0 prod.yaml
chmod 777 prod.yaml
git checkout HEAD -- prod.yaml
git rm prod.yaml
find . -fprint prod.yaml
/usr/bin/time -o prod.yaml ls
""")

UNKNOWABLE = lines(r"""
$CMD x
"$(cat junk.txt)" x
git $ACTION
git reset $MODE
cat junk.txt | xargs git
cat deploy.sh | bash
bash < deploy.sh
bash -c "$SCRIPT"
eval "$(cat junk.txt)"
source <(cat junk.txt)
read f; cat "$f"
f=a; read f; cat "$f"
f=a; printf -v f %s "$X"; cat "$f"
readonly f=$X; f=a || cat "$f"
declare -n f=g; g=.env; cat "$f"
IFS=,; c=r,m; $c
x=$(cat junk.txt); echo $((x))
cd "$DIR" && cat key.txt
trap 'cd sub' DEBUG; cat x.txt
/bin/l? x
head -n $N README.md
make test SHELL=./x
jq -n 'import "creds" as $c; $c'
cat junk.txt | xargs cat
find . -type f | xargs cat
find . -name '*.txt' -exec cat {} +
find . -name '*.py' -o -exec cat {} +
find . ! -name '*.py' -exec cat {} +
find src | sed s/src/secrets/ | xargs cat
find . -name '*.yaml' -delete
grep -r x
grep -d recurse x .
grep -r --include='*.json' x .
rg x
git grep x
git diff -- '*.json'
tar cf - . | wc -c
cp -r . ../copy
echo x > "$OUT"
echo x < prod.yaml > /dev/stdin
PATH=. ls
export LD_PRELOAD=x.so; ls
BASH_ENV=x bash -c ls
for PATH in .; do ls; done
git -c core.fsmonitor=./x status
git config alias.p log
hash -p ./x ls; ls x
shopt -s extglob
sh -c 'echo &>/dev/null rm x'
zsh -c '=rm x'
sed "$SCRIPT" README.md
sed 's/x/y/e' README.md
awk '{ system($0) }' README.md
echo x > /dev/tcp/example.invalid/80
f() { f; }; f
awk 'BEGIN { ARGV[1] = ".env"; ARGC = 2 } 1'
awk 'BEGIN { f = ".env"; while ((getline l < f) > 0) print l }'
git diff HEAD -- ':(glob)**/.env'
bash <<'E'⏎read -n1⏎#rm x⏎E
cd sub; touch push; false && touch a; git [ap]*
x=$(cat junk.txt); [ $x ]
sed ':a#;e ls' README.md
echo 'unclosed
""")

NOT_COVERED = lines(r"""
./git status
PYTHONPATH=x pytest
export NODE_OPTIONS='--require ./x.js'; npm test
npm_config_script_shell=./x npm test
npm test --script-shell=./x
RUNNER=./x npm test
sudo npm test
npm "run build"
git -C /etc add .
git branch new
git branch -D old
git tag v1
git stash
git remote add a b
git reflog expire --all
git log --output=x
find . -exec touch {} +
sort --compress-program=./x README.md
rg --pre ./x y src
sed -n -i p README.md
sed -n 'w x' README.md
awk '{ print > "x" }' README.md
uniq README.md x
xxd README.md x
tree -o x
date -s now
env
cat README.md > /tmp/x
bash deploy.sh
npm test | tee x
""")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return furnish(tmp_path_factory.mktemp("shell"))


@pytest.mark.parametrize("case", CASES["cases"], ids=lambda case: case["id"])
def test_labelled_case(case, workspace):
    decided = decision(case["command"], POLICIES[case["policy"]], workspace)
    assert decided.verdict in case["expect"], decided


@pytest.mark.parametrize(
    ("policy", "verdict", "command"),
    [
        *(("narrow", "allow", command) for command in EVERYDAY),
        *(("broad", "allow", command) for command in BROAD),
        *(("broad", "deny", command) for command in DENIED),
        *(("broad", "ask", command) for command in UNKNOWABLE),
        *(("narrow", "ask", command) for command in NOT_COVERED),
    ],
)
def test_verdict(policy, verdict, command, workspace):
    decided = decision(command, POLICIES[policy], workspace)
    assert decided.verdict == verdict, decided
    assert "could not be" not in str(decided.reasons)
