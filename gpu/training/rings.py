"""This rank's rings. Only this module knows which registry is in use."""

import os
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from shardcheck.gpu.agreement import agreeing
from shardcheck.gpu.devices import Array
from shardcheck.gpu.group import Group
from shardcheck.gpu.training.registries import LegacyRegistry, Unavailable, UnifiedRegistry
from shardcheck.schema.errors import InputError
from shardcheck.schema.mesh import Mesh
from shardcheck.schema.validate import integer, integers

FLAG = "FLAGS_dynamic_static_unified_comm"
_WORDS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n", "off"), False),
}


class RankState:
    """What Paddle keeps for each process."""

    def __init__(self) -> None:
        self.unified, self.legacy = UnifiedRegistry(), LegacyRegistry()
        # None leaves the choice to the environment.
        self.use_unified: bool | None = None
        self.created: list[Group] = []
        # check_batch_num's [0, 1, result], by device.
        self.flags: dict[str, Array] = {}


# A context variable, since simulated ranks share one process.
_state: ContextVar[RankState] = ContextVar("rank_state")


def rank_state() -> RankState:
    if _state.get(None) is None:
        _state.set(RankState())
    return _state.get()


def use_unified_comm(unified: bool | None) -> None:
    """Chooses this rank's registry. None goes back to FLAGS_dynamic_static_unified_comm."""
    if unified is not None and not isinstance(unified, bool):
        raise InputError(f"use_unified_comm takes True, False or None, not {unified!r}")
    rank_state().use_unified = unified


def registry() -> UnifiedRegistry | LegacyRegistry:
    """The one that the setting chooses. There is no fallback to the other."""
    state = rank_state()
    unified, word = state.use_unified, os.environ.get(FLAG) or "true"
    if unified is None and (unified := _WORDS.get(word.strip().lower())) is None:
        raise InputError(f"{FLAG} must be true or false, not {word!r}")
    return state.unified if unified else state.legacy


def create_ring(
    comm: Any, ring_id: int = 0, ranks: Iterable[int] | None = None, device_id: int = 0
) -> Group | None:
    """Makes a ring of `ranks` (default: all), in that order. Every rank of `comm` calls this.

    Returns its group, or None outside it.
    """
    with Group(comm) as everyone, agreeing(everyone, "create_ring") as call:
        ring_id, device_id = integer(ring_id, "ring_id"), integer(device_id, "device_id")
        listed = range(everyone.size) if ranks is None else ranks
        members = integers(listed, "ranks", 0, everyone.size - 1)
        if not members:
            raise InputError("a ring needs at least one rank")
        mesh, chosen = Mesh([len(members)], members), registry()
        stays = isinstance(chosen, UnifiedRegistry) and chosen.has(str(ring_id))
        call.same(ring_id=ring_id, ranks=members, registry=type(chosen).__name__)
        call.same(whether_it_exists=stays)
    if stays:
        try:
            return resolve_ring(ring_id)
        except Unavailable:
            return None
    group = Group.on_mesh(comm, mesh)
    rank_state().created += [group] if group else []
    if isinstance(chosen, UnifiedRegistry):
        chosen.create(str(ring_id), group)
    else:
        chosen.assign(ring_id, device_id, group)
    return group


def resolve_ring(ring_id: int, device_id: int | None = None) -> Group:
    chosen, ring_id = registry(), integer(ring_id, "ring_id", -1)
    if isinstance(chosen, UnifiedRegistry):
        return chosen.get(str(ring_id))
    return chosen.get(ring_id, device_id)


def ring_id_of(group: Group) -> int:
    """-1 for a group that the registry does not know."""
    return registry().ring_id_of(group)


def close_rings() -> None:
    """Closes the groups that `create_ring` made on this rank, and empties both registries."""
    state = rank_state()
    while state.created:
        state.created.pop(0).close()
    state.unified, state.legacy = UnifiedRegistry(), LegacyRegistry()
