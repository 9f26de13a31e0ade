"""Tokens that were read back from a server's text, and may not be those that it generated."""

import numpy as np
import pandas as pd

from parity_lib.common.arrays import Array
from parity_lib.core.evidence.records import Evidence, PassComparison
from parity_lib.techniques.server.evidence import ServerLog


def after_doubtful_splits(evidence: Evidence, log: ServerLog, pass_: PassComparison, table: pd.DataFrame) -> Array:
    """Where a text could as well have begun with the reference's own token, its tokens from there on are not known."""
    doubtful = np.zeros(len(table), bool)
    if not any(item.inferred for item in pass_.items):
        return doubtful
    for fork in table[table["token"] != table["expected"]].itertuples():
        item, word = pass_.items[fork.item], evidence.words.get(fork.expected, "")
        rest = "".join(item.pieces[fork.step :])
        fits = rest.lstrip().startswith(word.lstrip()) if word.strip() else bool(word) and rest.startswith(word)
        begun, part, _ = word.partition("\ufffd")  # a token may hold part of a character
        unseen = bool(part) and (not rest[len(begun) :][:1].isascii() or (item.broken and begun.startswith(rest)))
        unseen |= fork.expected in log.hidden
        # A first token that cannot be read may have won a tie. Where there are numbers, they are the better judge.
        unseen |= item.broken and not item.tokens and log.probe.alternatives > 0
        doubtful[fork.Index] = item.inferred and (fits or unseen)
    return pd.Series(doubtful).groupby(table["item"]).cummax().to_numpy()
