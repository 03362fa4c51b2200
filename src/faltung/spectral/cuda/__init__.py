"""Overlap-save on a GPU, by our own transforms in float64, for results up to float32.

    fourier_read ─▶ fourier_rows ─▶ fourier_multiply ─▶ fourier_rows ─▶ fourier_write
     (planes)       (volumes only)     (columns)        (volumes only)     (planes)

A transform spreads the error of a pair's largest value over all its sums. So the last pass rounds
them to a grid just above that error, which makes sums of zeros, of integers and of flat regions
exact. That is enough unless the pair holds a value that is not finite, or one that is not zero and
yet far below its largest. Sums that may then be wrong are rejected: counted, and left as NaN for
fourier_repair.
"""

from faltung.spectral.cuda.direct_sums import repair
from faltung.spectral.cuda.planner import plan, rejections
from faltung.spectral.cuda.problem import Correlation, Levels

__all__ = ["Correlation", "Levels", "plan", "rejections", "repair"]
