"""Ways to damage a file, for the property tests of the parsers."""

import copy

from hypothesis import strategies as st

PIECES = [b"", b'"', b",", b";", b"\n", b"\r", b"[", b"]", b"{", b"}", b":", b"-", b"*", b"&", b"!!", b"\xff", b"9e999"]
VALUES = [None, True, -1, 0.5, 10**30, float("nan"), "", "text", [], [None], [[1]], {}, {"$array": "x"}]


@st.composite
def mangled(draw, data):
    """These bytes, with a few stretches replaced."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(st.sampled_from(PIECES)) + data[start + draw(st.sampled_from([0, 1, 9, 10**6])) :]
    return data


@st.composite
def altered(draw, document):
    """This JSON value, with one part replaced."""
    document = parent = copy.deepcopy(document)
    while True:
        key = draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (isinstance(parent[key], dict | list) and parent[key]) or draw(st.integers(0, 3)) == 0:
            parent[key] = draw(st.sampled_from(VALUES))
            return document
        parent = parent[key]
