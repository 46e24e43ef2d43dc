"""Cluster times as integers: seconds in the high 32 bits, the increment in the low 32."""

from bson import Timestamp

ClusterTime = int
SECOND: ClusterTime = 1 << 32
NEVER: ClusterTime = 1 << 64


def from_timestamp(timestamp: Timestamp | None) -> ClusterTime:
    return 0 if timestamp is None else timestamp.time << 32 | timestamp.inc


def to_timestamp(time: ClusterTime) -> Timestamp:
    return Timestamp(*divmod(time, SECOND))


def format_time(time: ClusterTime) -> str:
    """Fixed width, so that the strings sort as the times do."""
    return f"{time >> 32:010d}.{time & 0xFFFFFFFF:010d}"


def parse_time(text: str) -> ClusterTime:
    """The inverse of `format_time`. Raises ValueError."""
    seconds, _, increment = text.partition(".")
    parts = int(seconds), int(increment or 0)
    if not all(0 <= part < SECOND for part in parts):
        raise ValueError(f"{text!r} is not a cluster time")
    return parts[0] << 32 | parts[1]
