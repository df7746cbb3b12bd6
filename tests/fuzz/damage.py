"""Seeded damage to sound inputs. FUZZ_ROUNDS sets how many each test tries, and FUZZ_SEED picks others."""

import os
import random

PIECES = [*"()[]{}*?!|&;:,.=/\\'\"`$~#%-_ \t\r\n\0a", "..", "**", "%2e", "://", "\u202e", "e\u0301", "中", "a" * 300]
ODD = [None, True, 0, -1, 2.5, 2**70, "", " ", "\0", "/", "..", "~x", "é" * 300, [], [1], [["a"]], {}, {"a": None}]


def rounds(usual):
    """A generator of its own for each round, so that a failure can be repeated alone."""
    seed = os.environ.get("FUZZ_SEED", 1)
    return (random.Random(f"{seed}.{number}") for number in range(int(os.environ.get("FUZZ_ROUNDS", usual))))


def damaged_text(rng, text, pieces=PIECES):
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(text))
        end = start + rng.choice([0, 0, 1, 5])
        text = text[:start] + rng.choice([rng.choice(pieces), text[start:end] * 2]) + text[end:]
    return text


def damaged(rng, value):
    """A JSON value with one part changed, replaced or left out."""
    if isinstance(value, dict) and value and rng.random() < 0.9:
        key = rng.choice([*value])
        rest = {name: item for name, item in value.items() if name != key}
        return rng.choices([{**value, key: damaged(rng, value[key])}, rest], [9, 1])[0]
    if isinstance(value, list) and value and rng.random() < 0.8:
        at = rng.randrange(len(value))
        return [*value[:at], damaged(rng, value[at]), *value[at + 1 :]]
    return damaged_text(rng, value) if isinstance(value, str) and rng.random() < 0.6 else rng.choice(ODD)
