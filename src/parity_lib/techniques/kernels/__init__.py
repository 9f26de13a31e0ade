"""A fast path's kernels: that they ran, each by itself, and batch invariance."""
