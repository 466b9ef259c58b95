"""What all ranks' accounts show together."""

from collections import Counter
from collections.abc import Iterable, Mapping

from shardcheck.sim.worlds.base import Pending, describe_open_request, describe_unreceived
from shardcheck.sim.worlds.processes.messages import Accounts, Channel, Sighting


def unreceived(accounts: Iterable[Accounts]) -> Counter[Channel]:
    balance: Counter[Channel] = Counter()
    for one in accounts:
        balance.update(one.sent)
        balance.subtract(one.received)
    return +balance


def is_deadlock(before: Mapping[int, Sighting], now: Mapping[int, Sighting]) -> bool:
    """Whether no rank can ever move again.

    Ranks are not seen at one instant. But if none changed between two rounds of looking, there
    was an instant at which each was as seen.
    """
    accounts = {rank: sighting.accounts for rank, sighting in now.items()}
    if before.keys() != now.keys() or not all(
        before[rank].at_rest
        and now[rank].at_rest
        and one.complete
        and one.changes == before[rank].accounts.changes
        for rank, one in accounts.items()
    ):
        return False
    about_to_arrive = any(
        pattern.matches(channel)
        for channel in unreceived(accounts.values())
        for pattern in accounts[channel.dest].unfinished_receives
    )
    about_to_end = any(
        place < accounts[channel.dest].received.get(channel, 0)
        for one in accounts.values()
        for channel, place in one.unfinished_sends
    )
    return not about_to_arrive and not about_to_end


def leftovers(accounts: Mapping[int, Accounts]) -> list[tuple[int, str]]:
    found = []
    if all(one.complete for one in accounts.values()):
        for channel in unreceived(accounts.values()):
            origin = accounts[channel.source].last_sends[channel]
            send = Pending("send", (channel.dest,), channel.tag, origin.call, origin.line)
            found.append((channel.source, describe_unreceived(send)))
    for rank, one in accounts.items():
        found += [(rank, describe_open_request(started)) for started in one.open_requests]
    return found
