"""`kubectl`, which has many spellings for one type of resource. A deny on any of them holds for all."""

from capgraph.shell.interpret import interpret
from capgraph.shell.invocation import Invocation

SHORT_NAMES = {
    "cm": "configmap", "cj": "cronjob", "crd": "customresourcedefinition", "deploy": "deployment", "ds": "daemonset",
    "ing": "ingress", "no": "node", "ns": "namespace", "po": "pod", "pv": "persistentvolume", "rs": "replicaset",
    "pvc": "persistentvolumeclaim", "sa": "serviceaccount", "sts": "statefulset", "svc": "service",
}  # fmt: skip
MAX_RESOURCES = 32


def kubectl(call: Invocation) -> None:
    """`secret`, `Secrets`, `secret/db`, `secrets.v1` and `pods,secrets` all name secrets."""
    operands = interpret(call).operands
    verb = next((word for word in call.plain if word in call.program.commands), None)
    if verb not in ("get", "describe", "delete", "edit", "patch"):
        return
    options = [word for word in call.plain if word != verb and word not in operands]
    resources = [each for at, word in enumerate(operands) if not at or "/" in word for each in word.split(",")]
    for resource in resources[:MAX_RESOURCES]:
        kind, _, name = resource.partition("/")
        for spelling in _spellings(kind.lower().partition(".")[0]):
            call.spellings.append((call.name, verb, spelling, *([name] if name else operands[1:]), *options))


def _spellings(kind: str) -> list[str]:
    singular = SHORT_NAMES.get(kind) or (
        kind[:-2] if kind.endswith("sses") else kind if kind.endswith("ss") else kind.removesuffix("s")
    )
    plural = singular + ("es" if singular.endswith("s") else "s")
    return [singular, plural, *(short for short, full in SHORT_NAMES.items() if full == singular)]
