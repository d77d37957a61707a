"""Prints results as Markdown tables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Target(NamedTuple):
    name: str
    measured: float
    least: float | None = None
    most: float | None = None


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title: str, *cells: object) -> None:
    print(f"\n{title}\n")
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_targets(targets: Iterable[Target]) -> bool:
    """Gives whether all are met."""
    print_header("Targets:", "Measure", "Target", "Measured", "")
    all_met = True
    for name, measured, least, most in targets:
        met = measured >= least if least is not None else most is not None and measured <= most
        all_met &= met
        target = f"at least {least}" if least is not None else f"at most {most}"
        print_row(name, target, f"{measured:.3g}", "met" if met else "MISSED")
    return all_met
