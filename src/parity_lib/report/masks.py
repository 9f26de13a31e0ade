"""The figures and tables of a grammar report."""

from parity_lib.techniques.grammar.views import (
    accepted_share,
    departures,
    grammars,
    mismatches,
    outputs,
    removed_mass,
    trials,
)

__all__ = ["accepted_share", "departures", "grammars", "mismatches", "outputs", "removed_mass", "trials"]
