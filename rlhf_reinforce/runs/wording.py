"""How measured figures are put into words, so that none reads as more, or less, than was measured."""

from .logs import Line, main_metric, unscored


def figure(value: float, decimals: int = 3) -> str:
    """A value that the decimals would round to almost nothing is given with an exponent."""
    return f"{value:.{decimals}f}" if value == 0 or 1e-3 <= abs(value) < 1e9 else f"{value:.{decimals - 1}e}"


def figures(*values: float) -> list[str]:
    """With enough decimals to tell them apart."""
    choices = [[figure(value, decimals) for value in values] for decimals in range(3, 9)]
    return max(choices, key=lambda texts: len(set(texts)))


def percent(share: float) -> str:
    """Only none reads as 0%, and only all as 100%."""
    if 0 < share < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def headline(line: Line) -> str:
    """The figures of a step or an evaluation that show how training is going."""
    if (main := main_metric(line)) is None:
        return ""
    # A reward model's loss says something about progress, and a policy gradient's does not.
    names = [main, "loss"] if main == "accuracy" and "loss" in line else [main]
    text = "  ".join(f"{name} {'none' if line.get(name) is None else figure(line[name])}" for name in names)
    return f"{text} ({percent(share)} unscored)" if (share := unscored(line)) else text
