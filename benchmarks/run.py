"""Run capgraph beside its peers, and print one table of ratios. Exits 1 if a benchmark fails to run."""

import argparse
import asyncio
import importlib
import inspect
import multiprocessing
import os
import platform
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

from benchmarks.measure import Skip, clean_slate

BENCHMARKS = (
    *("turns", "run_turn", "launch", "startup", "show", "scaling", "agents", "paused"),
    *(
        "decide",
        "conditions",
        "injection",
        "sandbox",
        "undo",
        "search",
        "retrieval",
        "servers",
        "gateway",
        "sharing",
        "cache",
    ),
)
"""Each is a module here, whose `rows()` is a generator of `Row`, plain or async."""

HEADINGS = ("Benchmark", "Measure", "capgraph", "Against", "Its figure", "Ratio", "Target")
NUMERIC = ("capgraph", "Its figure", "Ratio")


def measured(name):
    """The benchmark's rows, and why it stopped short if it did. Runs in a process of its own."""
    rows = []

    async def drain(generator):
        async for row in generator:
            rows.append(row)

    try:
        with clean_slate():
            generator = importlib.import_module(f"benchmarks.{name}").rows()
            if inspect.isasyncgen(generator):
                asyncio.run(drain(generator))
            else:
                rows.extend(generator)
    except Skip as skip:
        return rows, f"skipped{' in part' * bool(rows)}: {skip}"
    except Exception as error:
        traceback.print_exc()
        return rows, f"FAILED with {type(error).__name__}"
    return rows, None


def figure(value):
    """Three significant digits at least, and never an exponent."""
    decimals = 0 if abs(value) >= 100 or value == int(value) else 1 if abs(value) >= 10 else 2
    return f"{value:,.{decimals}f}"


def ratio(value):
    return f"1/{figure(round(1 / value, 2))}" if 0 < value <= 0.5 else figure(value)


def cells(name, row):
    bounds = (f"{sign} {ratio(bound)}" for sign, bound in (("≤", row.at_most), ("≥", row.at_least)) if bound)
    target = ", ".join(bounds)
    verdict = target and f"{target}, {'MISSED' if row.missed else 'met'}"
    ours, theirs = (f"{figure(value)} {row.unit}".rstrip() for value in (row.ours, row.theirs))
    return name, row.measure, ours, row.against, theirs, ratio(row.ratio), verdict


def table(lines):
    """Markdown that also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(HEADINGS, *lines, strict=True)]
    columns = [(width, heading in NUMERIC) for width, heading in zip(widths, HEADINGS, strict=True)]
    rule = [":".rjust(width, "-") if numeric else "-" * width for width, numeric in columns]

    def padded(line):
        for cell, (width, numeric) in zip(line, columns, strict=True):
            yield cell.rjust(width) if numeric else cell.ljust(width)

    return "\n".join(f"| {' | '.join(padded(line))} |" for line in (HEADINGS, rule, *lines))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    names = parser.parse_args().names or BENCHMARKS
    if unknown := set(names).difference(BENCHMARKS):
        parser.error(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(BENCHMARKS)}")
    if sys.platform != "linux":
        parser.error("the benchmarks read /proc, so they need Linux")

    load, results = os.getloadavg()[0], {}
    for name in names:
        started = time.monotonic()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(measured, name).result()
        print(f"{name}: {time.monotonic() - started:.0f} s", file=sys.stderr)

    machine = f"{len(os.sched_getaffinity(0))} cores, {platform.machine()} Linux, Python {platform.python_version()}"
    print(f"\n{machine}, load {load:.1f} at the start.\n")
    print(table([cells(name, row) for name, (rows, _) in results.items() for row in rows]))
    if notes := [f"- `{name}` {note}" for name, (_, note) in results.items() if note]:
        print("", *notes, sep="\n")
    return any(note and note.startswith("FAILED") for _, note in results.values())


if __name__ == "__main__":
    sys.exit(main())
