"""Handlers made at random end as a straight run could, wherever they are cut short. None of them is stopped."""

import asyncio

import pytest

from postbus._engine.journal import Journal
from postbus._engine.retrace.gate import Gate
from tests.support.cuts import Case, cutting


@pytest.fixture
async def cutter(dsn, sql, monkeypatch):
    async with cutting(dsn, sql, monkeypatch) as cutter:
        yield cutter


async def cases_of(run, seeds):
    return [case for cases in await asyncio.gather(*map(run, seeds)) for case in cases]


def assert_sound(cases):
    for case in cases:
        assert not case.faults, f"{case} {case.faults}\n{case.program.tree}"


@pytest.mark.timeout(400)
@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 50), marks=pytest.mark.slow)], ids=["few", "many"])
async def test_a_handler_that_is_cut_at_any_one_commit_ends_as_a_straight_run(seeds, cutter):
    cases = await cases_of(cutter.run_cut_everywhere, seeds)

    assert_sound(cases)
    assert sum(cutter.runs_of(case) > 1 for case in cases) > len(cases) / 2


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "seeds", [range(100, 150), pytest.param(range(150, 450), marks=pytest.mark.slow)], ids=["few", "many"]
)
async def test_a_handler_that_is_cut_again_and_again_ends_as_a_straight_run(seeds, cutter):
    cases = await cases_of(cutter.run_cut_often, seeds)

    assert_sound(cases)
    assert sum(map(cutter.runs_of, cases)) > 3 * len(cases)


async def test_a_step_that_fails_beside_a_branch_may_run_again_after_that_branch_has_gone_on(cutter):
    def step(name, seconds, **options):
        return {"op": "step", "id": name, "seconds": seconds, **options}

    parts = [step("winner", 0), step("failing", 0.1, fails="always"), step("unaware", 0, nap=0.2)]
    race = {"op": "race", "id": "race", "losers": "left", "parts": parts}
    tree = {"op": "sequence", "id": "all", "parts": [race, step("last", 0.4)]}

    assert_sound([await cutter.run(Case(0, {2: "after"}, tree=tree))])


def forget_the_order(monkeypatch):
    """Stored outcomes are handed over as the branches come to them."""
    ticket = Gate.ticket
    monkeypatch.setattr(Gate, "ticket", lambda gate, stored=None: ticket(gate, None if stored is None else 0))
    monkeypatch.setattr(Gate, "_waits_for_straggler", lambda gate, head: False)


def forget_errors(monkeypatch):
    monkeypatch.setattr(Journal, "_note_unsaved", lambda journal, scope, *_: setattr(scope, "unsaved", ()))


@pytest.mark.slow
@pytest.mark.parametrize("plant", [forget_the_order, forget_errors])
async def test_a_flaw_in_the_engine_shows(plant, cutter, monkeypatch):
    plant(monkeypatch)
    runs = [asyncio.create_task(cutter.run_cut_often(seed)) for seed in range(100, 150)]
    try:
        for run in asyncio.as_completed(runs):
            if any("Diverged" in fault or "acted on" in fault for case in await run for fault in case.faults):
                return
        pytest.fail("No case shows it.")
    finally:
        for run in runs:
            run.cancel()
        await asyncio.wait(runs)
