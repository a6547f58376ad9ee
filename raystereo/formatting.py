"""Human-readable formatting of counts, percentages, lists and durations."""


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_percent(fraction: float) -> str:
    digits = 1 if abs(fraction) < 0.095 else 0
    return f"{round(100 * fraction, digits) + 0.0:.{digits}f}%".replace("-", "−")


def format_list(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def format_duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"
