"""Lookups and inserts, beside Redis, Valkey, a TensorFlow `ps` and a bare socket."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import tensoryard
from benchmarks.arena import OURS, ROUTES, SAME_HOST, TCP, Arena, Outcome
from benchmarks.report import Report
from benchmarks.turns import Result
from benchmarks.workload import WIDTH, Case, Layout

CLIENTS = "C++", "Python"
BATCH_SIZES = 1, 64, 1024, 16384
BATCH = 1024
CROWD = 32

JOURNALED = Case("insert", BATCH, is_journaled=True)
# The least leads of a lookup on the same host, by client and keys a call.
LEADS: dict[str, dict[int, float]] = {
    "C++": {BATCH: 15, 64: 5, 1: 2},
    "Python": {BATCH: 10, 64: 2.5, 1: 1},
}

Outcomes = dict[tuple[str, str, Case], Outcome]  # By route, client and case.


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
    for route, op, name in (
        (SAME_HOST, "insert", "Overwrites"),
        (SAME_HOST, "find", "Lookups"),
        (TCP, "find", "Lookups over TCP"),
    ):
        add = start_table(report, name, "Keys a call", arena)
        for client in CLIENTS:
            for batch in BATCH_SIZES:
                # The machine's pace shifts over seconds, so the targets get a longer look.
                turns = rounds * (3 if batch <= BATCH and rounds > 1 else 1)
                outcome = arena.race(client, Case(op, batch), turns, route)
                outcomes[route, client, Case(op, batch)] = outcome
                add(client, f"{batch:,}", *cells(arena, outcome))
    return outcomes


def race_journaled(report: Report, arena: Arena, rounds: int) -> Outcomes:
    outcomes: Outcomes = {}
    add = start_table(report, "Overwrites with the journal", "Route", arena)
    for route, daemon in zip(ROUTES, arena.daemons, strict=True):
        with tensoryard.connect(daemon.address) as yard:
            yard.container("bench").set_durability("journal")
        # Not reported: the disk is still taking the whole table, and the journal's pages are new.
        arena.race(CLIENTS[0], JOURNALED, 2 * rounds, route)
        for client in CLIENTS:
            outcomes[route, client, JOURNALED] = arena.race(client, JOURNALED, 2 * rounds, route)
            add(client, route, *cells(arena, outcomes[route, client, JOURNALED]))
    return outcomes


def judge(report: Report, outcomes: Outcomes) -> None:
    def at_least(bound: float, work: str, route: str, client: str, case: Case) -> None:
        name = f"{route}, {client} {work}, times the best peer"
        report.at_least(bound, name, outcomes[route, client, case].lead)

    for client, leads in LEADS.items():
        for batch, lead in leads.items():
            keys = f"{batch:,} keys" if batch > 1 else "one key"
            at_least(lead, f"lookup of {keys}", SAME_HOST, client, Case("find", batch))
    at_least(4, "insert of 1,024 keys", SAME_HOST, "Python", Case("insert", BATCH))
    at_least(6, "insert of 1,024 keys with `journal`", SAME_HOST, "Python", JOURNALED)
    at_least(1.5, "insert of 1,024 keys with `journal`", TCP, "Python", JOURNALED)
    for client, lead in zip(CLIENTS, (6, 5), strict=True):
        at_least(lead, "lookup of 1,024 keys", TCP, client, Case("find", BATCH))
        at_least(1, "lookup of 64 keys", TCP, client, Case("find", 64))
    cpp = outcomes[TCP, "C++", Case("find", BATCH)].results
    over_redis = cpp["Redis"].median / cpp[OURS].median
    report.at_least(5, "TCP, C++ lookup of 1,024 keys, times Redis", over_redis)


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
            outcome = arena.race(client, Case(op, batch, CROWD), turns, shares_client=shares_client)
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
        arena = Arena(stack, Layout(rows), ROUTES)
        outcomes = race_batches(report, arena, rounds)
        race_crowds(report, arena, rounds)
        add = start_table(report, "Variations", "Work", arena)
        race_variations(add, "Zipf keys", arena, rounds)
        outcomes |= race_journaled(report, arena, rounds)
    judge(report, outcomes)
    for work, layout in (
        ("string keys", Layout(rows, has_strings=True)),
        ("width 8", Layout(rows, 8)),
        ("width 512", Layout(max(1, rows * WIDTH // 512 // 1000) * 1000, 512)),
    ):
        with contextlib.ExitStack() as stack:
            race_variations(add, work, Arena(stack, layout), rounds)
    return outcomes
