"""The dtypes that each op on distributed tensors takes. Reductions have their own table."""

from shardcheck.schema.dtypes import DTYPES

FLOATS = ("float32", "float64", "float16", "bfloat16")
_NUMBERS = tuple(name for name in DTYPES if name != "bool")
_REALS = tuple(name for name in _NUMBERS if name != "complex64")

_LIMITED = {
    **dict.fromkeys(("add", "subtract", "multiply", "negative", "matmul", "cumsum"), _NUMBERS),
    **dict.fromkeys(("maximum", "minimum", "abs", "relu"), _REALS),
    **dict.fromkeys(("divide", "exp", "sqrt", "softmax", "swiglu", "gradient"), FLOATS),
    "argmax": (*_REALS, "bool"),
}


def dtypes_of(op: str) -> tuple[str, ...]:
    return _LIMITED.get(op) or tuple(DTYPES)
