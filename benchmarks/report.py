"""Collects results as Markdown tables, prints them, and puts them into pages."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path


class Report:
    def __init__(self) -> None:
        self._tables: dict[str, list[str]] = {}
        self._targets: list[tuple[str, str, float, bool]] = []

    def table(self, name: str, *columns: object) -> Callable[..., None]:
        """Gives the function that adds a line of cells."""
        lines = self._tables[name] = []

        def add(*cells: object) -> None:
            lines.append("| " + " | ".join(map(str, cells)) + " |")
            print(lines[-1], flush=True)

        print(f"\n{name}:\n")
        add(*columns)
        add(*["---"] * len(columns))
        return add

    def at_least(self, bound: float, name: str, measured: float) -> None:
        self._targets.append((name, f"at least {bound}", measured, measured >= bound))

    def at_most(self, bound: float, name: str, measured: float) -> None:
        self._targets.append((name, f"at most {bound}", measured, measured <= bound))

    def finish(self) -> bool:
        """Gives whether all targets are met."""
        add = self.table("Targets", "Measure", "Target", "Measured", "")
        for name, bound, measured, is_met in self._targets:
            add(name, bound, f"{measured:.3g}", "met" if is_met else "**missed**")
        return all(is_met for *_, is_met in self._targets)

    def write_into(self, page: Path) -> None:
        """Replaces the table under each comment `<!-- make bench: NAME -->` that it has one for."""

        def replace(found: re.Match[str]) -> str:
            lines = self._tables.get(found[2])
            return found[0] if lines is None else "\n".join([found[1], *lines, ""])

        pattern = r"^(<!-- make bench: (.+) -->)\n(?:\|.*\n)*"
        page.write_text(re.sub(pattern, replace, page.read_text(), flags=re.MULTILINE))
