"""Experts' weights and the tokens that they are given."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from shardcheck.reference import wint2
from shardcheck.schema.dtypes import DType, HostArray

TOKEN_KINDS = ("typical", "typical", "cancelling", "cancelling", "constant", "wide", "special")
CODE_KINDS = ("typical", "typical", "ties", "wide")
# The RMS of a random q times a random local scale.
_TYPICAL_LEVEL = 160


def wint2_matrices(
    rng: np.random.Generator, shape: Sequence[int], dtype: DType, kind: str = "typical"
) -> list[HostArray]:
    """The five arrays of random [E, K, N], untiled, which keep a token's size about as it is."""
    experts, depth, width = shape
    columns = experts, width
    code_scale, code_zp = rng.uniform(96, 126, columns), rng.uniform(0, 600, columns)
    super_scale = rng.uniform(0.5, 1.5, columns) / (_TYPICAL_LEVEL * np.sqrt(depth))
    if kind == "ties":
        code_scale, code_zp = np.round(2 * code_scale) / 2, np.round(2 * code_zp) / 2 - 300
    elif kind == "wide":
        # Codes below 0, past 15 bits, and past the integers that float32 holds.
        reach = rng.choice([1, 1, 1, 2**12], columns)
        code_scale, code_zp = (reach * rng.uniform(-n, n, columns) for n in (400, 40_000))
        super_scale *= rng.choice([1, 1, -1, 0], columns)
    return [
        rng.integers(0, 256, (experts, depth // 4, width), np.uint8),
        rng.integers(0, 256, (experts, depth // 128, width), np.uint8),
        code_scale.astype(np.float32),
        code_zp.astype(np.float32),
        super_scale.astype(dtype),
    ]


def in_op_order(up_gate: Sequence[HostArray], down: Sequence[HostArray]) -> list[HostArray]:
    return [up_gate[0], down[0], up_gate[4], down[4], *up_gate[1:4], *down[1:4]]


class ExpertSource:
    """Makes the weights and tokens of one case.

    Cancelling tokens hold large values of opposite signs where two rows of the first matrix are
    equal. The partial sums are then far larger than the result, which shows a narrow accumulator.
    """

    def __init__(
        self, rng: np.random.Generator, dtype: DType, sides: tuple[int, int], is_wint2: bool
    ) -> None:
        self._rng, self._dtype, self._is_wint2 = rng, dtype, is_wint2
        self._hidden, self._inner = sides
        # Rows of what is stored: a byte holds four of the matrix.
        stored = self._hidden // 4 if is_wint2 else self._hidden
        self._twins = rng.permutation(stored)[: stored * 7 // 16 * 2].reshape(2, -1)

    def weights(self, count: int, token_kind: str, code_kind: str) -> list[HostArray]:
        """In the op's order, without the bias."""
        rng, hidden, inner = self._rng, self._hidden, self._inner
        shapes = (count, hidden, 2 * inner), (count, inner, hidden)
        up_gate, down = (
            wint2_matrices(rng, shape, self._dtype, code_kind)
            if self._is_wint2
            else [self._values(shape, token_kind == "constant", shape[1])]
            for shape in shapes
        )
        if token_kind == "cancelling":
            up_gate[0][:, self._twins[1]] = up_gate[0][:, self._twins[0]]
            for local_scale in up_gate[1:2]:
                local_scale[...] = 17 * (local_scale[:, :1] % 16)
        if not self._is_wint2:
            return [*up_gate, *down]
        for weight in (*up_gate[0], *down[0]):
            weight[...] = wint2.tile(weight)
        return in_op_order(up_gate, down)

    def bias(self, count: int) -> HostArray:
        return self._values((count, 2 * self._inner), False, 4)

    @np.errstate(all="ignore")
    def tokens(self, count: int, kind: str) -> HostArray:
        rng = self._rng
        x = self._values((count, self._hidden), kind == "constant", 1)
        if kind == "cancelling":
            first, second = self._twin_rows()
            x[:, first] = (16 * x[:, first]).astype(self._dtype)
            x[:, second] = -x[:, first]
        elif kind == "wide":
            x = (x * 2.0 ** rng.integers(-16, 9, (count, 1))).astype(self._dtype)
        elif kind == "special":
            x[rng.random(count) < 0.2] = 0
            spoiled = np.flatnonzero(rng.random(count) < 0.25)
            x[spoiled, rng.integers(self._hidden, size=len(spoiled))] = self.padding(len(spoiled))
        return x

    def padding(self, shape: Any) -> HostArray:
        """What would spoil any sum that it got into."""
        largest = float(ml_dtypes.finfo(self._dtype).max)
        return np.asarray(self._rng.choice([np.nan, np.nan, np.inf, -largest], shape), self._dtype)

    def _twin_rows(self) -> Any:
        if not self._is_wint2:
            return self._twins
        return wint2.row_of(4 * self._twins[..., None] + np.arange(4)).reshape(2, -1)

    def _values(self, shape: Sequence[int], constant: bool, terms: int) -> HostArray:
        if constant:
            return np.full(shape, self._rng.uniform(0.5, 2) / terms).astype(self._dtype)
        return np.asarray(self._rng.standard_normal(shape, np.float32) / terms**0.5, self._dtype)
