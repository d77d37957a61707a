"""Lookups and inserts, beside Redis, Valkey, a TensorFlow `ps` and a bare socket."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import tensoryard
from benchmarks.arena import FLOOR, OURS, Arena, Outcome
from benchmarks.report import Report
from benchmarks.turns import Result
from benchmarks.workload import WIDTH, Case, Layout

CLIENTS = "C++", "Python"
BATCH_SIZES = 1, 64, 1024, 16384
BATCH = 1024
CROWD = 32

Outcomes = dict[tuple[str, Case], Outcome]  # By client and case.


def start_table(report: Report, name: str, work: str, arena: Arena) -> Callable[..., None]:
    return report.table(name, "Client", work, *arena.names, "Lead", "Over")


def cells(arena: Arena, outcome: Outcome, has_rate: bool = False) -> list[str]:
    def cell(result: Result) -> str:
        times = result.cell()
        return f"{result.calls_a_second:,.0f} a second<br>{times}" if has_rate else times

    figures = [cell(outcome.results[n]) if n in outcome.results else "" for n in arena.names]
    return [*figures, f"{outcome.lead:.1f}x", outcome.best_setup]


def race_batches(report: Report, arena: Arena, rounds: int) -> Outcomes:
    outcomes: Outcomes = {}
    for op, name in (("insert", "Overwrites"), ("find", "Lookups")):
        add = start_table(report, name, "Keys a call", arena)
        for client in CLIENTS:
            for batch in BATCH_SIZES:
                # The machine's pace shifts over seconds, so the targets get a longer look.
                turns = rounds * (3 if batch in (64, BATCH) and rounds > 1 else 1)
                case = Case(op, batch)
                outcomes[client, case] = arena.race(client, case, turns)
                add(client, f"{batch:,}", *cells(arena, outcomes[client, case]))
    cpp, python = (outcomes[client, Case("find", BATCH)] for client in CLIENTS)
    report.at_least(6, "C++ lookup of 1,024 keys, times the best peer", cpp.lead)
    over_floor = cpp.results[OURS].median / cpp.results[FLOOR].median
    report.at_most(1.2, "Its time over the bare socket's", over_floor)
    report.at_least(3.5, "Python lookup of 1,024 keys, times the best peer", python.lead)
    insert = outcomes["Python", Case("insert", BATCH)]
    report.at_least(4, "Python insert of 1,024 keys, times the best peer", insert.lead)
    for client in CLIENTS:
        lead = outcomes[client, Case("find", 64)].lead
        report.at_least(1, f"{client} lookup of 64 keys, times the best peer", lead)
    over_redis = cpp.results["Redis"].median / cpp.results[OURS].median
    report.at_least(5, "C++ lookup of 1,024 keys, times Redis", over_redis)
    return outcomes


def race_crowds(report: Report, arena: Arena, rounds: int) -> None:
    add = start_table(report, "Many clients", "Work", arena)
    for client in CLIENTS:
        for work, op, batch, shares_client in (
            ("Look up 1, on one client", "find", 1, True),
            ("Look up 1", "find", 1, False),
            ("Look up 1,024", "find", BATCH, False),
            ("Overwrite 1,024", "insert", BATCH, False),
        ):
            turns = rounds if shares_client else min(rounds, 3)
            outcome = arena.race(client, Case(op, batch, CROWD), turns, shares_client)
            add(client, work, *cells(arena, outcome, has_rate=True))
            if shares_client:
                ours, redis = (outcome.results[name].calls_a_second for name in (OURS, "Redis"))
                name = f"Single keys from {CROWD} threads on one {client} client, times Redis"
                report.at_least(1, name, ours / redis)


def race_variations(add: Callable[..., None], work: str, arena: Arena, rounds: int) -> None:
    for op, verb in (("insert", "Overwrite"), ("find", "Look up")):
        for client in CLIENTS:
            case = Case(op, BATCH, is_zipf="Zipf" in work)
            add(client, f"{verb}, {work}", *cells(arena, arena.race(client, case, rounds)))


def run(report: Report, rows: int, rounds: int) -> Outcomes:
    """Gives the outcomes for one client with uniform keys."""
    with contextlib.ExitStack() as stack:
        arena = Arena(stack, Layout(rows))
        outcomes = race_batches(report, arena, rounds)
        race_crowds(report, arena, rounds)
        add = start_table(report, "Variations", "Work", arena)
        race_variations(add, "Zipf keys", arena, rounds)
        tensoryard.connect(arena.daemon.address).container("bench").set_durability("journal")
        journaled = arena.race("Python", Case("insert", BATCH), 2 * rounds)
        add("Python", "Overwrite, tensoryard alone with `journal`", *cells(arena, journaled))
        name = "Python insert of 1,024 keys with `journal`, times the best peer without"
        report.at_least(1.5, name, journaled.lead)
    for work, layout in (
        ("string keys", Layout(rows, has_strings=True)),
        ("width 8", Layout(rows, 8)),
        ("width 512", Layout(max(1, rows * WIDTH // 512 // 1000) * 1000, 512)),
    ):
        with contextlib.ExitStack() as stack:
            race_variations(add, work, Arena(stack, layout), rounds)
    return outcomes
