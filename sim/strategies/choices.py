"""Cheap single draws."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from hypothesis import strategies as st

T = TypeVar("T")

_SEEDS = st.integers(0, 2**32 - 1)


@functools.lru_cache(maxsize=1024)
def _below(count: int) -> st.SearchStrategy[int]:
    return st.integers(0, count - 1)


def pick(draw: st.DrawFn, choices: Sequence[T]) -> T:
    """One of `choices`, shrinking towards the first. Repeat a choice to make it likelier."""
    return choices[draw(_below(len(choices)))]


def draw_seed(draw: st.DrawFn) -> int:
    return draw(_SEEDS)


def draw_rng(draw: st.DrawFn) -> np.random.Generator:
    return np.random.default_rng(draw_seed(draw))
