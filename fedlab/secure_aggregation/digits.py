"""Numbers as digits that add up without rounding, so that masks cost a sum no precision.

A masked word has 64 bits, too few for both the range and the precision of a Hessian. So each
number travels as four digits of 40 bits, with its sign. The other 23 bits hold the carries.
"""

import numpy as np

from fedlab.core.transform import SecureAggregation

DIGITS = 4
_BASE = 2.0**40
_UNITS = _BASE ** np.arange(1, 1 - DIGITS, -1)
LARGEST = _BASE * _UNITS[0]
"""2^80. The smallest unit is 2^−80."""


def for_digits(settings: SecureAggregation) -> SecureAggregation:
    return settings.model_copy(update={"bits": 64, "fraction_bits": 0})


def to_digits(values: np.ndarray) -> np.ndarray:
    """Whole numbers, along a new first axis."""
    if not (np.abs(values) < LARGEST).all():
        raise OverflowError(f"its sums are not all within ±{LARGEST:.2g}, as masks require")
    digits, rest = [], values
    for unit in _UNITS:
        digits.append(np.trunc(rest / unit))
        rest = rest - digits[-1] * unit
    return np.stack(digits)


def from_digits(digits: np.ndarray) -> np.ndarray:
    return np.asarray(sum(digit * unit for digit, unit in zip(digits, _UNITS, strict=True)))
