"""Paddle's two tables from ring id to communicator. None is a ring without this rank."""

from shardcheck.gpu.group import Group
from shardcheck.schema.errors import InputError


class Unavailable(InputError):
    """The ring exists, but has no communicator on this rank."""


class UnifiedRegistry:
    """Keyed by the ring id as a string."""

    def __init__(self) -> None:
        self._groups: dict[str, Group | None] = {}

    def has(self, key: str) -> bool:
        return key in self._groups

    def create(self, key: str, group: Group | None) -> None:
        """Does nothing if the key is there."""
        if not self.has(key):
            self.insert(key, group)

    def insert(self, key: str, group: Group | None) -> None:
        if not isinstance(key, str):
            raise InputError(f"a key of comm_context_manager is a string, not {key!r}")
        if self.has(key):
            raise InputError(f"ring {key} is already in comm_context_manager")
        self._groups[key] = group

    def get(self, key: str) -> Group:
        if not self.has(key):
            raise InputError(
                f"ring {key} is not found in comm_context_manager, which has "
                f"{sorted(self._groups)}: create it first, under the same setting"
            )
        return _available(self._groups[key], key)

    def ring_id_of(self, group: Group) -> int:
        """-1 if it is unknown, or its key is no number."""
        keys = (key for key, known in self._groups.items() if known is group and key.isdecimal())
        return int(next(keys, -1))


class LegacyRegistry:
    """Keyed by ring id and device id."""

    def __init__(self) -> None:
        self._groups: dict[int, dict[int, Group | None]] = {}

    def assign(self, ring_id: int, device_id: int, group: Group | None) -> None:
        """Replaces what was there."""
        self._groups.setdefault(ring_id, {})[device_id] = group

    def get(self, ring_id: int, device_id: int | None = None) -> Group:
        """Without a device, the ring must have exactly one."""
        if ring_id not in self._groups:
            raise InputError(
                f"ring {ring_id} has not been initialized in the legacy registry, which has "
                f"{sorted(self._groups)}: create it first, under the same setting"
            )
        by_device = self._groups[ring_id]
        if device_id is None and len(by_device) > 1:
            raise InputError(f"ring {ring_id} is on the devices {sorted(by_device)}: name one")
        if device_id is not None and device_id not in by_device:
            raise InputError(f"ring {ring_id} has not been initialized on device {device_id}")
        return _available(by_device[min(by_device) if device_id is None else device_id], ring_id)

    def ring_id_of(self, group: Group) -> int:
        """-1 if it is unknown."""
        rings = (ring for ring, groups in self._groups.items() if group in groups.values())
        return next(rings, -1)


def _available(group: Group | None, ring: object) -> Group:
    if group is None:
        raise Unavailable(f"ring {ring} is unavailable: this rank is outside it")
    return group
