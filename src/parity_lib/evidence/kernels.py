"""What is kept about a fast path's kernels: that they ran, how each fares alone, and whether rows are independent."""

from pydantic import BaseModel


class KernelUse(BaseModel):
    """What ran during one run of a candidate."""

    calls: dict[str, dict[str, int]]
    """For each pass over the workload, the calls of each kernel."""
    left_in_torch: dict[str, list[str]] = {}
    """The modules that still do arithmetic in torch, with the operations."""


class KernelTrial(BaseModel):
    pass


class Invariance(BaseModel):
    pass
