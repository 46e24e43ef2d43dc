"""A run's counts and verdicts."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

MIB = 1 << 20
# Until about here, the bounded buffers and memos are still filling.
WRITES_TO_JUDGE_MEMORY = 20_000
_PARTS_SHOWN = 12


def peaks(samples, parts):
    """The highest resident memory in each of so many equal parts of the run."""
    edges = [len(samples) * part // parts for part in range(parts + 1)]
    return [max(samples[start:end], default=0) for start, end in pairwise(edges)]


def is_flat(samples):
    _, middle, last = peaks(samples, 3)
    return last <= middle * 1.05 + 4 * MIB


def lost_or_doubled(expected, documents):
    """Compares each writer's counters with what was acknowledged to it."""
    stored = {it["_id"]: it for it in documents}
    for (key, writer), (least, most) in expected.items():
        found = stored.get(key, {}).get(writer, 0)
        if not least <= found <= most:
            kind = "LOST" if found < least else "DOUBLED"
            yield f"{kind} write: {writer} counted {found} in {key}, and not {least} to {most}"


@dataclass
class Report:
    heading: str
    counts: Counter = field(default_factory=Counter)
    failures: list = field(default_factory=list)
    memory: dict = field(default_factory=lambda: defaultdict(list))
    notes: list = field(default_factory=list)

    def total(self, group):
        return sum(count for (of, _), count in self.counts.items() if of == group)

    def judge_memory(self, writes, seconds):
        for name, samples in self.memory.items():
            verdict = "flat" if is_flat(samples) else "GROWING"
            if writes < WRITES_TO_JUDGE_MEMORY:
                verdict = "too short to judge"
            if verdict == "GROWING":
                self.failures.append(f"The memory of the {name} keeps growing.")
            sizes = ", ".join(f"{it / MIB:.0f}" for it in peaks(samples, _PARTS_SHOWN))
            each = f"each {seconds / _PARTS_SHOWN:.0f} s"
            self.notes.append(f"Peak memory of the {name} in {each}: {sizes} MiB ({verdict})")

    def __str__(self):
        lines = [self.heading]
        for group in sorted({group for group, _ in self.counts}):
            kinds = [(kind, it) for (of, kind), it in self.counts.most_common() if of == group]
            listed = ", ".join(f"{kind.replace('_', ' ')} {it:,}" for kind, it in kinds)
            lines.append(f"{group.capitalize()}: {listed}")
        verdict = "FAILED" if self.failures else "PASSED: no wrong, stale, lost or doubled result"
        return "\n".join([*lines, *self.notes, *self.failures[:20], verdict])
