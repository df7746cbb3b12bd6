"""Model-labelled verdicts under other policies and programs than those of cases.json. A `¦` separates commands."""

from pathlib import Path

import pytest

from capgraph.core.agents import AgentDefinition
from capgraph.core.calls import PreparedCall
from capgraph.core.tools import ToolInfo, ToolSpec
from capgraph.policy.context import AgentContext
from capgraph.policy.decide import decide
from capgraph.policy.policy import Policy
from capgraph.policy.rules.parse import parse_rule
from capgraph.shell.analysis import analyse
from capgraph.shell.powershell import analyse_powershell
from tests.support.shell import BASH, decision, furnish

pytestmark = pytest.mark.spec("R47")


def prefixes(text):
    return [f"Bash({prefix.strip()} *)" for prefix in text.split(",")]


ALLOW = prefixes("""
    kubectl get, terraform plan, aws s3 ls, mvn test, npm test, npm run, pnpm build, cargo test, go test, uv run pytest,
    acme status, acme build, ruff, black, npx prettier, gzip, unzip, tar, git restore, git checkout, gh pr list, cat,
    ./bin/check
""")
DENY = [
    *prefixes("kubectl delete, docker push, docker container rm, mvn deploy, git push, git branch -D, acme deploy"),
    *prefixes("yarn release, gcloud app deploy"),
    *("Bash(git fetch * main)", "Bash(make release)", "Bash(python manage.py flush *)", "Bash(tofu * -auto-approve*)"),
    *(
        "Bash(docker compose down -v *)",
        "Bash(kubectl get -n vault *)",
        "Read(./.env)",
        "Read(./secrets/**)",
        "Edit(./prod.yaml)",
        "Edit(gen/**)",
    ),
]
POLICIES = {
    "narrow": Policy(allow=ALLOW, deny=DENY),
    "broad": Policy(allow=["Bash"], deny=DENY),
    "no denies": Policy(allow=ALLOW),
    "open": Policy(allow=["Bash"]),
    "edits only": Policy(allow=["Edit(src/**)"]),
}
TABLE = {
    ("narrow", "allow"): r"""
        kubectl -n prod get pods ¦ kubectl -n delete get pods ¦ terraform -chdir=sub plan ¦ aws --region eu s3 ls
        mvn -q -pl core test -Dtest=A ¦ npm -w web t ¦ pnpm -r build ¦ cargo +nightly test ¦ uv run --frozen pytest
        node --version ¦ MAVEN_OPTS=-Xmx1g mvn test ¦ RUSTFLAGS='-D warnings' RUST_TEST_THREADS=4 cargo test
        cargo test secrets ¦ go test -run secrets ¦ gh pr list --label secrets ¦ acme build --exclude secrets
        ruff format src ¦ ruff check . ¦ black --check gen ¦ gzip -c prod.yaml ¦ unzip -l junk.txt
        unzip junk.txt -d build ¦ acme build --output json prod.yaml ¦ n=$(git rev-list --count HEAD); echo $((n + 1))
        git ls-files | grep '\.py$' | xargs wc -l ¦ fd -e py | xargs wc -l ¦ fd -e py -x wc -l ¦ rg -g '*.{py,go}' x
        find . -path './src/*' | xargs cat ¦ find . -name '*.txt' -not -path './secrets/*' -exec cat {} +
        find . -path ./secrets -prune -o -name '*.txt' -print | xargs cat
        cargo t ¦ uv run --extra dev -- pytest ¦ pnpm -w build ¦ gh pr -R a/b ls ¦ aws --version ¦ bin/check
        npm test | tee /dev/stderr ¦ PGPASSWORD='a b!' acme status ¦ git log --format=%h | xargs git show
        f=src/a.py; cat "${f/a./b.}" "src/$(basename $f .py).py" "$(realpath $f)" ¦ rg -t ruby x ¦ arch
        mapfile -t all < <(find src -type f); cat "${all[@]}"
    """,
    ("narrow", "ask"): r"""
        arch -x86_64 acme ¦ tee /dev/null x ¦ uv run --with x pytest ¦ acme --version ¦ check
        acme -n prod status ¦ kubectl --kubeconfig k get pods ¦ mvn -s x test ¦ terraform -chdir=.. plan
        NODE_OPTIONS='-r ./x.js' npm --version ¦ RUSTFLAGS='-C linker=x' cargo test ¦ black ../elsewhere
    """,
    ("broad", "allow"): r"""
        acme --mode=deploy status ¦ gcloud secrets list ¦ git branch -d old ¦ acme grep -- git push
        d=$(mktemp -d); cp junk.txt "$d"/ ¦ t=$(mktemp /tmp/a.XXXX); date > $t ¦ cp junk.txt "build/$(date +%F)/"
        acme -v logs --grep deploy ¦ acme --env deploy status ¦ docker -D logs push ¦ man git push ¦ pnpm rm x
    """,
    ("broad", "ask"): r"""
        ruff format ¦ npx prettier --write . ¦ unzip junk.txt ¦ git restore . ¦ acme build --output .git/hooks/x
        git ls-files | grep -v '\.py$' | xargs cat ¦ find . -path './s*' -type f | xargs cat ¦ fd -H | xargs cat
        find . -depth -path ./secrets -prune -o -name '*.txt' -print | xargs cat ¦ fd -e json -x cat
        find . -name '*.txt' -not -path ./secrets | xargs cat
    """,
    ("broad", "deny"): r"""
        kubectl -n vault get pods ¦ docker image push x ¦ docker -H h rm web ¦ mvn clean deploy ¦ git branch -df old
        cross-env A=1 git push ¦ launcher run --env prod -- git push ¦ rustup run nightly git push ¦ fd -x git push
        docker run -v ./secrets:/s x ¦ acme build --secret id=a,src=.env ¦ find . -name .env -exec cat {} +
        black gen ¦ ruff check --fix gen/a.py ¦ acme build -o prod.yaml ¦ acme build --write prod.yaml
        kubectl get pods --namespace vault ¦ git fetch origin main -q ¦ make release X=1 ¦ python ./manage.py flush
        tofu apply --auto-approve ¦ docker compose down --volumes ¦ docker-compose down -v
        launcher git push ¦ launcher sh -c 'git push' ¦ mise x node -- git push ¦ echo 'git push' | at now
        pnpm acme deploy ¦ yarn workspace web release ¦ yarn run release ¦ gcloud beta app deploy
        docker --config x image push y ¦ aws s3 cp s3://b/x prod.yaml ¦ scp host:x prod.yaml ¦ acme --in=a.txt,.env
        dotenv -e .env -- acme ¦ find . -name '.env*' -exec cat {} + ¦ f=a; cat ${f/a/.env} ¦ date > gen/$RANDOM/x
        terraform plan -out=prod.yaml ¦ tar xf junk.txt prod.yaml ¦ unzip junk.txt prod.yaml
    """,
    ("no denies", "allow"): 'git restore . ¦ git checkout -- . ¦ ruff format . ¦ cat "$FILE"',
    ("no denies", "ask"): 'git checkout other -- . ¦ git restore .claude ¦ tar xf junk.txt ¦ head "$FILE"',
    ("open", "allow"): 'eval "$(cat junk.txt)"',
    ("open", "ask"): """echo 'unclosed ¦ rm -rf "$X"/.*""",
    ("edits only", "allow"): "sort -o src/x junk.txt ¦ sed -i s/a/b/ src/a.py",
    ("edits only", "ask"): "sort -o x junk.txt ¦ cp junk.txt src/x",
}
CASES = [
    (policy, verdict, command.strip())
    for (policy, verdict), text in TABLE.items()
    for command in text.strip().replace("\n", "¦").split("¦")
]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    workspace = furnish(tmp_path_factory.mktemp("projects"))
    Path(workspace.root, "gen").mkdir()
    Path(workspace.root, "gen/a.py").touch()
    return workspace


@pytest.mark.parametrize(("policy", "verdict", "command"), CASES)
def test_verdict(policy, verdict, command, workspace):
    decided = decision(command, POLICIES[policy], workspace)
    assert decided.verdict == verdict, decided
    assert "could not be" not in str(decided.reasons)


@pytest.mark.parametrize(
    "command",
    ["echo " + "a" * 100_000, "echo " + "$(echo " * 33 + ")" * 33, "env " * 40 + "ls", "(" * 33 + "ls" + ")" * 33],
    ids=["long", "nested", "wrapped", "arithmetic"],
)
def test_no_rule_or_mode_allows_a_command_past_the_limits(command, workspace):
    assert decision(command, Policy(allow=["Bash"]), workspace, mode="bypassPermissions").verdict == "ask"


@pytest.mark.parametrize(
    ("tools", "verdict"),
    [((), "deny"), (("Edit(docs/**)",), "deny"), (("Edit(src/**)",), "allow"), (("Write",), "allow")],
)
def test_a_confined_shell_redirects_only_where_the_agent_may_edit(tools, verdict, workspace):
    agent = AgentDefinition(name="historian", tools=tuple(map(parse_rule, ("Bash(git log *)", *tools))))
    actions = analyse("git log > src/a.py", cwd=workspace.root, workspace=workspace)
    context = AgentContext(policy=POLICIES["broad"], definition=agent, workspace=workspace)
    decided = decide(PreparedCall(BASH, {}, actions), context)
    assert decided.verdict == verdict


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ("git log -3", "allow"),
        ("git -c core.pager=x log", "ask"),
        ("git diff --output=x", "ask"),
        ("git show HEAD:.env", "deny"),
        ("git rebase -x 'git push'", "deny"),
    ],
)
def test_powershell_knows_the_same_programs(command, verdict, workspace):
    policy = Policy(allow=["PowerShell(git *)"], deny=["PowerShell(git push *)", "Read(./.env)"])
    assert powershell_verdict(command, policy, workspace) == verdict


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ("npm.cmd publish", "deny"),
        ("Copy-Item -Destination prod.yaml -Path a.txt", "deny"),
        ("Copy-Item -Dest:a.txt -Path prod.yaml", "allow"),
        (r"Copy-Item sub\prod.yaml .", "deny"),
        ("iwr x.test -OutFile prod.yaml", "deny"),
        ("Export-Csv prod.yaml", "deny"),
        ("Compress-Archive . all.zip", "ask"),
        ("Expand-Archive all.zip .", "ask"),
    ],
)
def test_powershell_is_held_to_the_same_rules(command, verdict, workspace):
    policy = Policy(allow=["PowerShell"], deny=["PowerShell(npm publish *)", "Read(./.env)", "Edit(./prod.yaml)"])
    assert powershell_verdict(command, policy, workspace) == verdict


def powershell_verdict(command, policy, workspace):
    tool = ToolInfo(spec=ToolSpec("PowerShell", "", {}), access="actions", main_field="command")
    actions = analyse_powershell(command, cwd=workspace.root, workspace=workspace)
    return decide(PreparedCall(tool, {}, actions), AgentContext(policy=policy, workspace=workspace)).verdict
