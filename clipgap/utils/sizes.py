"""Padding image sides to a multiple of a network's stride."""

MAX_STRIDE = 32  # Of the feature pyramid, in pixels.


def compute_padding(side: int, divisor: int = MAX_STRIDE) -> int:
    """Return what `side` lacks to a multiple of `divisor`. Also accepts a traced size."""
    return (divisor - side % divisor) % divisor  # Runtimes disagree on a negative modulo.


def round_up(side: int, divisor: int = MAX_STRIDE) -> int:
    return side + compute_padding(side, divisor)
