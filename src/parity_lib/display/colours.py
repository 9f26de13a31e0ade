"""One colour for each path, in figures and in HTML."""

# From the Okabe-Ito palette, which readers with any common colour blindness can tell apart.
COLOURS = {
    "reference": "#000000",
    "stock": "#0072B2",
    "candidate": "#D55E00",
    "greedy": "#D55E00",
    "sampled": "#E69F00",
}


def channels(path: str) -> str:
    """Its red, green and blue, as CSS's `rgba` takes them."""
    return ",".join(map(str, bytes.fromhex(COLOURS[path][1:])))
