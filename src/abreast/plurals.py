"""Counts in messages."""


def counted(count: int, noun: str, plural: str = "") -> str:
    """Such as "1 row" or "1,200 rows". `plural` is for a noun that does not just take an s."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
