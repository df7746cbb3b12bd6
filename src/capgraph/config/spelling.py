"""Telling a key that is spelt another way from one that is misspelt."""

from collections.abc import Iterable


def fold(key: str) -> str:
    """`defaultMode`, `default_mode` and `Default-Mode` are one key."""
    return "".join(key.split()).lower().replace("_", "").replace("-", "")


def near_miss(word: str, known: Iterable[str]) -> str | None:
    """The known word that is one typo away, or two for a long word.

    This is narrower than `did_you_mean` on purpose: a near miss stops commands, so it must not fire on the keys of
    other products.
    """
    word = fold(word)
    for typos in (1, 2):
        for candidate in known:
            folded = fold(candidate)
            if (typos == 1 or min(len(word), len(folded)) > 6) and _within(word, folded, typos):
                return candidate
    return None


def _within(a: str, b: str, typos: int) -> bool:
    if abs(len(a) - len(b)) > typos:
        return False
    same = next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)
    if same is None:
        return True
    if not typos:
        return False
    a, b = a[same:], b[same:]
    edits = [(a[1:], b), (a, b[1:]), (a[1:], b[1:])]
    if a[:2] == b[1::-1]:
        edits.append((a[2:], b[2:]))
    return any(_within(x, y, typos - 1) for x, y in edits)
