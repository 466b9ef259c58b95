"""Single draws, each independent of the others."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from hypothesis import strategies as st

T = TypeVar("T")

# Hypothesis mixes in any literals of the loaded source files that lie in a draw's range, so a
# seed's cases would change with each import. No literal lies this far out.
_BASE = 3**30
# More than any case has draws.
_labels = itertools.cycle(range(1, 129))


class _Below(st.SearchStrategy[int]):
    """`st.integers(0, count - 1)` under a label of its own.

    Hypothesis follows each new example with about six that copy one draw over another of the same
    label. Under one label, most of a run's cases would be near copies of a few.
    """

    def __init__(self, count: int, label: int) -> None:
        super().__init__()
        self._count, self._own_label = count, label

    def calc_label(self) -> int:
        return self._own_label

    def do_draw(self, data: Any) -> int:
        return int(data.draw_integer(_BASE, _BASE + self._count - 1)) - _BASE


_below = functools.lru_cache(maxsize=8192)(_Below)


def pick(draw: st.DrawFn, choices: Sequence[T]) -> T:
    """One of `choices`, shrinking towards the first. Repeat a choice to make it likelier."""
    return choices[draw(_below(len(choices), next(_labels)))]


class Pick(Protocol):
    """`pick` with its draw bound, or a stand-in for it."""

    def __call__(self, choices: Sequence[T], /) -> T: ...


def draw_seed(draw: st.DrawFn) -> int:
    return pick(draw, range(2**32))


def draw_rng(draw: st.DrawFn) -> np.random.Generator:
    return np.random.default_rng(draw_seed(draw))
