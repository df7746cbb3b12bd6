"""The calls into the JSON Schema library. Run as a script, it checks one input within limits on memory and time.

It imports nothing of capgraph, so that it starts quickly.
"""

import sys
from itertools import islice
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jsonschema_rs import Validator

_FAULTS_SHOWN = 5
_LARGEST_PATTERN = 1 << 16
_MEMORY_LIMIT = 1 << 30
_CPU_SECONDS = 6


class UnusableSchema(Exception):
    pass


def compiled(schema: Any, *, linear: bool) -> "Validator":
    """With `linear`, a pattern that is large or needs backtracking makes the schema unusable."""
    import jsonschema_rs

    patterns = jsonschema_rs.RegexOptions(size_limit=_LARGEST_PATTERN) if linear else None
    try:
        # `format` is an annotation, and servers accept more than a strict reading of it would.
        return jsonschema_rs.validator_for(schema, offline=True, validate_formats=False, pattern_options=patterns)
    except ValueError as error:
        if isinstance(schema, dict) and schema.pop("$schema", None) is not None:  # perhaps an unknown dialect
            return compiled(schema, linear=linear)
        raise UnusableSchema(getattr(error, "message", error)) from None


def faults(validator: "Validator", arguments: Any, *, partial: bool) -> list[str]:
    """The first few ways in which the input breaks the schema. With `partial`, a required field may be missing."""
    try:
        if validator.is_valid(arguments):
            return []
        errors = (error for error in validator.iter_errors(arguments) if not (partial and _is_omission(error)))
        return list(map(_described, islice(errors, _FAULTS_SHOWN)))
    except (ValueError, RecursionError) as error:  # not JSON at all
        return [str(error)]


def _is_omission(error: Any) -> bool:
    """Whether the input only lacks fields. `oneOf` also fails when several branches fit, and no field can mend that."""
    if error.kind.name in ("anyOf", "oneOf"):
        branches = error.kind.context
        return not error.instance_path and all(branches) and any(all(map(_is_omission, each)) for each in branches)
    return not error.instance_path and error.kind.name in ("required", "minProperties")


def _described(error: Any) -> str:
    return ": ".join(filter(None, (".".join(map(str, error.instance_path)), error.message)))


def main() -> None:
    """Print the verdict, then the explanation. The parent takes the last whole line, so a timeout loses only detail."""
    import json

    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for kind, most in ((resource.RLIMIT_DATA, _MEMORY_LIMIT), (resource.RLIMIT_CPU, _CPU_SECONDS)):
            if not 0 <= resource.getrlimit(kind)[0] <= most:
                resource.setrlimit(kind, (most, most))
    sys.path[:], schema, arguments, partial, explain = json.load(sys.stdin.buffer)
    try:
        validator = compiled(schema, linear=False)
    except UnusableSchema as error:
        print(json.dumps(str(error)))
        return
    valid = validator.is_valid(arguments)
    print(json.dumps([] if valid else ["it does not fit the schema, and is too complex to say where"]), flush=True)
    if explain and partial:
        print(json.dumps(faults(validator, arguments, partial=True)))
    elif explain and not valid:
        try:
            validator.validate(arguments)  # which stops at the first fault, of perhaps millions
        except ValueError as error:
            print(json.dumps([_described(error)]))


if __name__ == "__main__":
    main()
