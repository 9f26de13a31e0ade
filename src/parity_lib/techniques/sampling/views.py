"""The figures and tables of sampled output."""

import numpy as np
import pandas as pd
from scipy import special

from parity_lib.common.wording import figure
from parity_lib.core.checks.result import Result
from parity_lib.display.pages import Table, nothing
from parity_lib.display.theme import BAND, COLOURS, Plot, label_rows, panels, rows_height
from parity_lib.techniques.sampling.bias import EVERYWHERE, TRAITS, UNIFORM
from parity_lib.techniques.sampling.checks import Sample, samples_of

NO_SAMPLE = "No sampled token was tested. That needs a candidate that samples, and a full check or a temperature."
BINS = 20
REACH = {
    "temperature": "temperature off by",
    "likeliest": "probability moved to or from the likeliest token",
    "lookup": "moved toward prompt lookup",
    "drafter": "moved toward the drafter",
}


def _samples(result: Result) -> list[Sample]:
    return [sample for sample in samples_of(result.analyses) if sample.counted]


def uniformity(result: Result) -> Plot | Table:
    """A histogram of each token's randomised cumulative probability."""
    samples = _samples(result)
    if not samples:
        return nothing(NO_SAMPLE)
    tests = [(sample, sample.tests.set_index(["test", "part"]).loc[UNIFORM, EVERYWHERE]) for sample in samples]
    distances = [
        f"{abs(test['excess']) / sample.counted:.1%} in {sample.precision} (limit {test['limit'] / sample.counted:.1%})"
        for sample, test in tests
    ]
    with panels(f"The distance from uniform is {' and '.join(distances)}", len(samples), 1.8, sharex=True) as (
        plot,
        axes,
    ):
        for panel, sample in zip(axes, samples, strict=True):
            low, high = np.ceil(special.bdtrik([0.005 / BINS, 1 - 0.005 / BINS], sample.counted, 1 / BINS))
            panel.axhspan(low, high, label="99% range of chance", **BAND)
            quantiles = sample.draws.quantile[np.isfinite(sample.draws.quantile)].clip(0, 1)
            panel.hist(quantiles, BINS, range=(0, 1), histtype="step", color=COLOURS["candidate"], label="candidate")
            panel.set(title=sample.precision, xlim=(0, 1), ylabel="tokens")
        axes[-1].set(xlabel="cumulative probability of the sampled token")
    return plot


def biases(result: Result) -> Plot | Table:
    """The sample's bias toward each trait, in standard deviations."""
    samples = _samples(result)
    tables = [sample.tests.query("part == @EVERYWHERE and test != @UNIFORM") for sample in samples]
    names = [name for name in TRAITS if any(name in set(table["test"]) for table in tables)]
    if not names:
        return nothing("The filters left no choice of token." if samples else NO_SAMPLE)
    found = sum(int((table["p_value"] < table["level"]).sum()) for table in tables)
    largest = max((table["excess"].abs() / table["spread"]).max() for table in tables if len(table))
    title = (
        f"{found or 'None'} of {sum(map(len, tables))} tests find{'s' if found < 2 else ''} a bias; "
        f"the largest deviation is {figure(largest)} standard deviations"
    )
    labels = [TRAITS[name] for name in names]
    with panels(title, len(samples), rows_height(labels), beside=True, sharey=True) as (plot, axes):
        for panel, sample, table in zip(axes, samples, tables, strict=True):
            rows, bias, limit = (
                table["test"].map(names.index),
                *(table[n] / table["spread"] for n in ("excess", "limit")),
            )
            panel.barh(rows, 2 * limit, 1.0, -limit, label="within the limit", **BAND)
            panel.axvline(0, color=COLOURS["reference"], linewidth=1, label="reference")
            panel.plot(bias, rows, "o", color=COLOURS["candidate"], markersize=5, label="candidate")
            reach = 1.15 * max(7.0, *bias.abs(), 0.0)
            panel.set(title=sample.precision, xlim=(-reach, reach), xlabel="z-score")
        label_rows(axes[0], labels)
    return plot


def detectable_effects(result: Result) -> Table:
    """The least bias of each kind that the sample would have caught."""
    rows = [
        {"precision": sample.precision, "tokens tested": sample.counted}
        | {REACH[name]: f"{size:.1%}" if size < 1 else "not tested" for name, size in sample.detectable_effects.items()}
        for sample in _samples(result)
    ]
    table = pd.DataFrame(rows)
    unknown = [] if any(sample.knows_drafter for sample in _samples(result)) else [REACH["drafter"]]
    return Table(table.drop(columns=unknown, errors="ignore"), NO_SAMPLE)


def out_of_support(result: Result) -> Table:
    """The sampled tokens that the reference could not have drawn."""
    samples = samples_of(result.analyses)
    rows = [{"precision": each.precision} | row for each in samples for row in each.out_of_support.to_dict("records")]
    return Table(pd.DataFrame(rows), "No sampled token is out of support." if samples else NO_SAMPLE)
