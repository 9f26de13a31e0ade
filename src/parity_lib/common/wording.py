"""Numbers as reports write them."""


def figure(value: float) -> str:
    """Two or three significant digits, and no exponent for a large ratio."""
    return f"{float(f'{value:.3g}'):,.0f}" if 100 <= value < 1e9 else f"{value:.{3 if value >= 1 else 2}g}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
