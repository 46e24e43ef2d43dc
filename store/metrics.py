"""Prometheus metrics of the library. No label ever holds a tenant or a user's text."""

from collections.abc import Callable
from functools import cache

from truetally.store.meters import Counter, Histogram

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 60, 300)


def counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"truetally_{name}", meaning, labels)


def seconds(name: str, meaning: str, *labels: str) -> Histogram:
    return Histogram(f"truetally_{name}_seconds", meaning, labels, buckets=_SECONDS)


READS = counter("reads", "Bundles answered", "source", "reason")
READ_SECONDS = seconds("read", "Time to answer a bundle", "source")
SHADOW_COMPARISONS = counter("shadow_comparisons", "Shadow reads", "result")
DAMAGE_REPORTS = counter("damage_reports", "Audits that a reader asked for, on finding rows wrong")
CACHE_CHECKS = counter("cache_checks", "Cached tenants compared with the stored rows", "result")

HOOK_SECONDS = seconds("hook_write", "Time of a hooked write")
DUPLICATES = counter("duplicate_operations", "Repeated operations answered from their receipt")
CONFLICTS = counter("conflicts", "Operations refused for a conflict", "kind")
RETRIES = counter("transaction_retries", "Transactions run again after a transient error")
UNKNOWN_COMMITS = counter("unknown_commits", "Commits whose result had to be asked for again")
SWITCH_CHANGES = counter("switch_changes", "Changes of a switch or of the allowlist")

FOLD_SECONDS = seconds("fold", "Time to commit one fold")
FOLDED_EVENTS = counter("folded_events", "Change events folded")
RESTARTS = counter("stream_restarts", "Restarts that made all counts Stale", "cause")
REBUILD_SECONDS = seconds("rebuild", "Time to reconcile one tenant")
AUDITS = counter("audits", "Families audited", "result")
MISMATCHES = counter("mismatches", "Families whose stored counts were wrong")
REPAIRS = counter("repairs", "Families made Fresh")


@cache
def read_meters(
    source: str, reason: str | None
) -> tuple[Callable[[], None], Callable[[float], None]]:
    """What counts a read, and what records its seconds."""
    return READS.labels(source, reason or "").inc, READ_SECONDS.labels(source).observe
