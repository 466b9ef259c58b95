"""Sends tokens to the ranks of their experts, and brings the outputs back.

The group is a row of sub-meshes of `sub_mesh_size` neighbouring ranks. Each sub-mesh holds the next
few experts, and each of its ranks a shard of those, so each of its ranks gets all of their tokens.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardcheck.gpu.agreement import agreeing
from shardcheck.gpu.call import Call
from shardcheck.gpu.collectives.moving import all_gather, all_to_all_v
from shardcheck.gpu.devices import Array, Device
from shardcheck.gpu.devices.base import NULL
from shardcheck.gpu.devices.sources import HALF_TYPES, MOE_ROUTING, Kernel, Out
from shardcheck.gpu.group import Group
from shardcheck.gpu.moe.arguments import common_device, kernel_for, loadable, shape_of
from shardcheck.schema.dtypes import HostArray
from shardcheck.schema.errors import InputError
from shardcheck.schema.validate import integer, number


@dataclass(frozen=True)
class _Route:
    group: Group
    device: Device
    # For each row in the order of arrival, its place in permute_input; and how many each rank sent.
    places: Array
    received: list[int]
    # [tokens, top_k, shards]: where each output lies among those that come back.
    returns: Array


@dataclass(frozen=True)
class Dispatched:
    # Each token's experts, best first, as int32, and their probabilities.
    experts: Array
    weights: Array
    # For this rank's FFN. Rows are ordered by expert, then by source rank, then by token.
    permute_input: Array
    tokens_expert_prefix_sum: Array
    _route: _Route


def moe_dispatch(
    group: Group,
    x: Array,
    gate_logits: Array,
    local_experts: int,
    top_k: int,
    *,
    correction_bias: Array = None,
    capacity: int | None = None,
    sub_mesh_size: int = 1,
) -> Dispatched:
    """With a `capacity`, the result has the low-latency layout, its padding zero."""
    with agreeing(group, "moe_dispatch") as call:
        device = _checked(call, x, gate_logits, correction_bias, top_k, capacity, sub_mesh_size)
        top_k, shards = int(top_k), int(sub_mesh_size)
        held = integer(local_experts, "local_experts", 0, 2**31)
        capacity = capacity if capacity is None else int(capacity)
        experts, weights = _choose_experts(device, gate_logits, correction_bias, top_k)
    (tokens, hidden), total = x.shape, gate_logits.shape[1]
    # MPI needs the counts on the host, so the permutation is worked out there too.
    chosen = device.to_host(experts).reshape(-1)
    mine = np.append(np.bincount(chosen, minlength=total), held).astype(np.int64)
    table = all_gather(group, mine[None])
    counts, ranges = table[:, :-1], _expert_ranges(table[:, -1], total, shards)
    _require_capacity(counts.sum(axis=0), capacity)

    order, ends = np.argsort(chosen, kind="stable"), np.append(0, np.cumsum(counts[group.rank]))
    parts = [order[ends[owned.start] : ends[owned.stop]] for owned in ranges]
    sent, own = np.concatenate(parts), counts[:, ranges[group.rank]]
    returns = np.argsort(sent, kind="stable").reshape(tokens, top_k, shards)
    live = own.sum(axis=0)
    # Under skewed routing, the busiest rank alone may run out of memory.
    with agreeing(group, "moe_dispatch"):
        outgoing = x[device.from_host(sent // top_k)]
        places = device.from_host(_places(own, capacity))
        rows = (len(places),) if capacity is None else (held, capacity)
        permuted = device.xp.zeros((*rows, hidden), dtype=x.dtype)
    permuted.reshape(-1, hidden)[places] = all_to_all_v(group, outgoing, [*map(len, parts)])
    route = _Route(group, device, places, own.sum(axis=1).tolist(), device.from_host(returns))
    totals = device.from_host(np.cumsum(live) if capacity is None else live)
    return Dispatched(experts, weights, permuted, totals, route)


def moe_combine(
    dispatched: Dispatched,
    outputs: Array,
    *,
    norm_topk_prob: bool = False,
    routed_scaling_factor: float = 1.0,
) -> Array:
    """Each token's weighted sum of its experts' `outputs`, which are laid out as their input."""
    if not isinstance(dispatched, Dispatched):
        raise TypeError(
            f"moe_combine takes what moe_dispatch gave, not {type(dispatched).__name__}"
        )
    route, like = dispatched._route, dispatched.permute_input
    with agreeing(route.group, "moe_combine") as call:
        shape_of(outputs, "outputs", [like.dtype.name], like.shape)
        device = common_device({"permute_input": like, "outputs": outputs})
        agree_on_weighting(call, norm_topk_prob, routed_scaling_factor)
        width = like.shape[-1]
        outgoing = outputs.reshape(-1, width)[route.places]
        y = device.xp.empty((len(route.returns), width), dtype=like.dtype)
    terms = all_to_all_v(route.group, outgoing, route.received), route.returns, dispatched.weights
    sizes = map(np.int64, (*route.returns.shape, width))
    weighting = np.bool_(norm_topk_prob), np.float32(routed_scaling_factor)
    combine = kernel_for(MOE_ROUTING, "combine_outputs<{}>", y)
    device.launch_over(combine, y.size, *terms, *sizes, *weighting, Out(y))
    return y


def agree_on_weighting(call: Call, norm_topk_prob: bool, routed_scaling_factor: float) -> None:
    if not isinstance(norm_topk_prob, bool | np.bool_):
        raise InputError(f"norm_topk_prob must be a bool, not {type(norm_topk_prob).__name__}")
    factor = number(routed_scaling_factor, "routed_scaling_factor", 0, 1e38)
    call.same(norm_topk_prob=norm_topk_prob, routed_scaling_factor=factor)


def _checked(
    call: Call, x: Array, logits: Array, bias: Array, top_k: int, capacity: Any, shards: int
) -> Device:
    tokens, hidden = shape_of(x, "x", HALF_TYPES, ("S", "H"))
    if not hidden:
        raise InputError("x must have at least one column")
    total = shape_of(logits, "gate_logits", ["float32"], (tokens, "E"))[1]
    if bias is not None:
        shape_of(bias, "correction_bias", ["float32"], (total,))
    if call.size % integer(shards, "sub_mesh_size", 1):
        raise InputError(f"sub_mesh_size {shards} does not divide the group's {call.size} ranks")
    call.same(
        dtype=x.dtype,
        the_columns_of_x=hidden,
        the_number_of_experts=total,
        top_k=integer(top_k, "top_k", 1, total),
        capacity=capacity if capacity is None else integer(capacity, "capacity", 0, 2**24),
        sub_mesh_size=shards,
    )
    return common_device({"x": x, "gate_logits": logits, "correction_bias": bias})


def _choose_experts(device: Device, logits: Array, bias: Array, top_k: int) -> tuple[Array, Array]:
    experts, weights = (device.xp.empty((len(logits), top_k), dtype=t) for t in ("i4", "f4"))
    device.launch_over(
        Kernel(MOE_ROUTING, "choose_experts"),
        len(logits),
        *(loadable(device, logits), NULL if bias is None else loadable(device, bias)),
        *(*map(np.int64, (*logits.shape, top_k)), Out(experts), Out(weights)),
    )
    return experts, weights


def _expert_ranges(held: HostArray, total: int, shards: int) -> list[slice]:
    """Each rank's experts. All ranks hold the same table, so all raise alike."""
    for rank in np.flatnonzero(held != np.repeat(held[::shards], shards)):
        raise InputError(
            f"rank {rank} holds {held[rank]} experts, but rank {rank - rank % shards} of the same "
            f"sub-mesh holds {held[rank - rank % shards]}"
        )
    if held[::shards].sum() != total:
        raise InputError(
            f"gate_logits has {total} experts, but the sub-meshes hold {held[::shards].tolist()}"
        )
    ends = np.repeat(np.cumsum(held[::shards]), shards)
    return [slice(int(end - count), int(end)) for end, count in zip(ends, held, strict=True)]


def _require_capacity(tokens: HostArray, capacity: int | None) -> None:
    if capacity is not None and tokens.max() > capacity:
        raise InputError(
            f"expert {tokens.argmax()} gets {tokens.max()} tokens, above the capacity of {capacity}"
        )


def _places(counts: HostArray, capacity: int | None) -> HostArray:
    """Rows arrive by rank and then by expert, in runs whose lengths are `counts`."""
    live, lengths = counts.sum(axis=0), counts.reshape(-1)
    firsts = np.cumsum(live) - live if capacity is None else np.arange(len(live)) * capacity
    starts = (firsts + np.cumsum(counts, axis=0) - counts).reshape(-1)
    shifts = starts - (np.cumsum(lengths) - lengths)
    return np.asarray(np.arange(lengths.sum()) + np.repeat(shifts, lengths))
