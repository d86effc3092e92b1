"""Parses the options that take a number, or a list or range of numbers."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from basinscope.core.errors import InputError

Numbers = float | Iterable[float] | str

_MAX_RANGE_STEPS = 100_000


def parse_numbers(option: str, values: Numbers) -> list[float]:
    """Return the distinct values of a number, an iterable, `0,20,30`, or `START:STOP:STEP` including STOP."""
    numbers: list[float] = []
    try:
        parts: Iterable[Any] = (
            values.split(",") if isinstance(values, str) else values if isinstance(values, Iterable) else [values]
        )
        for part in parts:
            if isinstance(part, str) and ":" in part:
                start, stop, step = map(float, part.split(":"))
                if not 0 <= (step_count := (stop - start) / step) <= _MAX_RANGE_STEPS:
                    raise ValueError(part)
                numbers += (start + step * np.arange(int(step_count + 1e-9) + 1)).round(12).tolist()
            else:
                numbers.append(float(part))
    except TypeError, ValueError, ZeroDivisionError:
        numbers = []
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(f"{option} must be finite numbers, such as 30, 0,20,30 or 0:40:5, not {values!r}.")
    return list(dict.fromkeys(numbers))


def parse_number(option: str, value: float | str) -> float:
    with suppress(TypeError, ValueError):
        if math.isfinite(float(value)):
            return float(value)
    raise InputError(f"{option} must be a finite number, not {value!r}.")
