"""Cutting lengths into whole pieces, and into windows."""


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def even_patch(taps: int, most: int, multiple: int = 1) -> int:
    """The patch that cuts `taps` into the fewest pieces of at most about `most`, evenly."""
    return min(taps, round_up(ceil_div(taps, ceil_div(taps, most)), multiple))


def reach(taps: int, dilation: int) -> int:
    return (taps - 1) * dilation + 1


def window_count(padded: int, reach: int, stride: int) -> int:
    """The length of a convolution's or a pool's result."""
    return (padded - reach) // stride + 1


def power_of_two(number: int) -> int:
    """The least that is no smaller."""
    return 1 << (number - 1).bit_length()
