"""A transformer's arithmetic as TileLang kernels, for CPUs and CUDA.

Every sum is a chain of fused multiply-adds whose order depends on its own terms alone. Vectors and threads run across
outputs, never along a sum, so a row's bits do not depend on the rows beside it.
"""

from parity_lib.core.plugins import engines

engines()["tilelang"].require()
