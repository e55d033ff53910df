"""The cost model: a step is its arithmetic, plus its bytes over the rate, plus its round trips."""

from .results import FAST, Link, Row

# DDP's ring takes at least one. Its buckets overlap, so the true count depends on their timing.
ROUND_TRIPS = {"ddp": 1, "thinwire": 2, "one-round": 1, "hook": 2}


def network_ms(sent_bytes: float, round_trips: int, link: Link) -> float:
    return 8 * sent_bytes / (1000 * link.mbit) + round_trips * link.round_trip_ms


def predict_ms(fast: Row, link: Link, round_trips: int = 0) -> float:
    """The step on `link`, from the row that was measured at 1 Gbit/s."""
    arithmetic_ms: float = fast["step_ms"] - network_ms(fast["sent_bytes"], 0, FAST)
    return arithmetic_ms + network_ms(fast["sent_bytes"], round_trips, link)


def host_bytes(payload_bytes: float, nodes: int) -> float:
    """What each host sends in a ring all-reduce, and equally with a shard on every host.

    It pushes all but its own share, and its shard sends that share to everyone else.
    """
    return 2 * payload_bytes * (nodes - 1) / nodes
