_UNITS = (("days", 86_400), ("h", 3_600), ("min", 60))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    for unit, size in _UNITS:
        if abs(seconds) >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.3g} s"
