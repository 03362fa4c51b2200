"""When a Winograd tile can be trusted. Any other is summed directly.

The transforms mix all 36 pixels of a patch, so every output of a tile gets rounding errors of the
size of the patch's largest value, its peak. An output may be off by EPSILON·‖w‖₁·max|x| of its own
3x3 window, and no more. So a tile is kept if, for each filter, three things hold:

    slack · peak <= quiet           The errors are small enough for the quietest window.
    floor · peak <= smallest        No sum is so small that the errors could change its sign.
    GROWTH · (‖w‖₁ + 1) · peak      is finite. So nothing overflowed, and there was no NaN.

`quiet` comes from the four cores of the patch. Each lies in the windows of four outputs:

    . . . . . .
    . a a b b .       quiet is the least of max|a|, max|b|, max|c| and max|d|,
    . a a b b .       each taken over all channels too
    . c c d d .
    . c c d d .
    . . . . . .

`slack` and `floor` come from a summary of the filter. With normal weights on 64 channels, a peak
may be 22 times the quietest window. A filter with a few dominant taps is never trusted. Nor is one
that repeats itself from channel to channel, because its rounding errors all add up. The planes of a
volume's filter are taken to repeat each other, as they do where a 2D network was inflated.

The floor is 0 for an ordinary filter: one with many taps of each sign, and few zeros. Its small
sums come from cancellation, where a direct sum would not know the sign either.

The checks are in cpu/checks.py and cuda/checks.cuh.
"""

EPSILON = 1e-5
GROWTH = 2.0**12  # of a value, through the three transforms
# The slack is the larger of s·(NOISE + SPIKE·s), where s = ‖w‖₂/‖w‖₁, and DRIFT·|Σw|/‖w‖₁. SPIKE is
# for a few large taps, at whose size the others are rounded, and DRIFT for sums that grow steadily.
# These are fitted to the largest errors on 1 to 512 channels of ±1, with edges of every height.
NOISE, SPIKE, DRIFT = 0.5, 7.0, 0.4
LEAST_SLACK, MOST_ORDINARY_SLACK, NEVER_TRUSTED = 1 / 32, 1 / 6, 2.0
MOST_ORDINARY_ZEROS = 1 / 16  # as a share of the taps
# The element of a transformed filter by which two filters are compared. It weighs each tap
# differently.
SIGNATURE = (1, 3)
# A filter repeats if its signature is within this share of one of the last few, whatever its sign.
LIKENESS, LONGEST_PERIOD = 2.0**-10, 4
LEAST_MAGNITUDE = 2.0**-48  # Under this, ‖w‖₂ may underflow.
