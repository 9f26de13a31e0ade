"""The parameters and thresholds of the search for a cause."""

import os

from parity_lib.common.precision import Precision
from parity_lib.core.settings import Settings
from parity_lib.core.thresholds import Thresholds


class DiagnosisParameters(Settings):
    diagnose: bool | None = None

    @property
    def diagnoses(self) -> bool:
        """Unless `diagnose` says otherwise or, where that is not set, PARITY_DIAGNOSE is 0."""
        return os.environ.get("PARITY_DIAGNOSE") != "0" if self.diagnose is None else self.diagnose


class DiagnosisThresholds(Thresholds):
    signature_false_alarm: float = 0.001
    """The chance, shared among the suspects, of finding a signature in an error that has none."""
    signature_slope: float = 0.5
    """A signature is found where the error is shown to hold this much of it."""
    signature_share: float = 0.1
    """It must also account for this share of the squared error: rounding, too, leans a little one way or another."""
    reproduced: dict[Precision, float] = {"float32": 6.0, "float16": 1.2, "bfloat16": 1.2}
    """A suspect is named only if the error is at most this multiple of the floor once the reference has its fault."""
    unexplained: dict[Precision, float] = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 5e-3}
    """A faulty model rounds differently, so this share of the squared error may remain on top of that."""
    least_explained: dict[Precision, float] = {"float32": 0.9, "float16": 0.3, "bfloat16": 0.3}
    """The share of the squared error that a named suspect must account for."""
