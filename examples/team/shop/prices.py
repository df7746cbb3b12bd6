def total(cents: list[int], discount_percent: int = 0) -> int:
    """The price of a basket, rounded down to a whole cent."""
    return sum(cents) * (100 - discount_percent) // 100
