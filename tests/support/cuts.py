"""Runs generated programs side by side on one worker, and cuts each short at chosen commits."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from random import Random

from postbus import Bus
from postbus._engine import endings
from postbus._engine.run import Run
from postbus._model.rows import Finished
from postbus._tools.chaos.checker.programs import judge
from postbus._tools.chaos.workload import routines
from postbus._tools.chaos.workload.programs.generator import Program, generate
from tests.support import running

WAYS = ("before", "after", "hand back")


@dataclass
class Case:
    seed: int
    cuts: dict[int, str] = field(default_factory=dict)  # one of WAYS, by the number of the commit
    suspends: bool = False  # at every wait
    interrupts: bool = False  # as scratch_bus(interrupt=True) does
    tree: dict | None = None  # in place of the seed's
    commits: int = 0  # so far, over all its runs
    task_id: str = ""
    faults: list[str] = field(default_factory=list, repr=False)

    @property
    def program(self):
        return Program(self.tree, False, []) if self.tree else generate(Random(self.seed))

    def next_cut(self):
        self.commits += 1
        return self.cuts.get(self.commits)


class Cutter:
    def __init__(self, monkeypatch, sql):
        self.bus = None
        self.lines = defaultdict(list)
        self._sql = sql
        self._cases = {}
        self._ids = count()
        self._room = asyncio.Semaphore(40)
        self._reading = asyncio.Lock()
        store, ending = Run.store, endings.ending_of

        def cut_store(run, write):
            if not hasattr(run, "is_lost"):
                way = self._case(run).next_cut()
                if way == "hand back":
                    asyncio.get_running_loop().call_soon(run.yield_at_rest)
                elif way:
                    run.is_lost = True  # like a worker that is killed, it stores nothing more
                    run.interrupt("release")
                if way != "before":
                    stored = store(run, write)
                    if way != "after":
                        return stored
            lost = asyncio.get_running_loop().create_future()
            asyncio.get_running_loop().call_soon(lost.cancel)
            return lost

        def cut_ending(run, result):
            is_cut = isinstance(result, Finished) and self._case(run).next_cut() == "before"
            return ending(run, None if is_cut or hasattr(run, "is_lost") else result)

        monkeypatch.setattr(Run, "store", cut_store)
        monkeypatch.setattr(endings, "ending_of", cut_ending)
        monkeypatch.setattr(Run, "is_crowded", property(lambda run: self._case(run).suspends))
        monkeypatch.setattr(Run, "cuts_short", property(lambda run: self._case(run).interrupts))

    def _case(self, run):
        return self._cases[run.claim.task_id] if run.claim.agent == "Performer" else Case(0)

    def write(self, event, **fields):
        self.lines[fields["task_id"]].append({"event": event, **fields})

    def runs_of(self, case):
        return len({line["run"] for line in self.lines[case.task_id]})

    async def run(self, case, patience=60):
        """Returns the case, with its faults."""
        program = case.program
        case.task_id = f"{case.seed}-{next(self._ids)}"
        self._cases[case.task_id] = case
        routine = routines.Routine(label=case.task_id, tree=program.tree, is_blocking=program.is_blocking)
        async with self._room:
            task = await self.bus.start(routine, task_id=case.task_id)
            await routines.send_signals(task, program, Random(case.task_id))
            try:
                result = await task.result(patience)
            except Exception as error:
                case.faults = [f"did not complete: {error!r}"]
                with suppress(Exception):
                    await task.cancel()
                return case
        async with self._reading:
            sent = await self._sql.column(
                "SELECT payload ->> 'text' FROM postbus.messages WHERE task_id = $1 AND sender = 'Performer'", task.id
            )
            errors = await self._sql.column("SELECT error FROM postbus.failures WHERE task_id = $1", task.id)
        lines = self.lines[task.id]
        case.faults = [words for _, words in judge(routine.model_dump(), result, lines, sent)]
        case.faults += [f"failed with {error}" for error in errors]
        case.faults += [f"called {name} again after its result." for name in _repeated(lines)]
        return case

    async def run_cut_everywhere(self, seed):
        """Runs the program straight, and then once for each way to cut each of its commits."""
        straight = await self.run(Case(seed))
        points = range(1, straight.commits + 1)
        chance = Random(seed)
        cases = [Case(seed, {point: way}, suspends=chance.random() < 0.5) for point in points for way in WAYS]
        return [straight, *await asyncio.gather(*map(self.run, cases))]

    async def run_cut_often(self, seed):
        chance = Random(seed)
        cases = [Case(seed, suspends=True), Case(seed, suspends=True, interrupts=True)]
        for suspends in (False, True):
            cuts = {point: chance.choice(WAYS) for point in range(1, 100) if chance.random() < 0.25}
            cases.append(Case(seed, cuts, suspends))
        return await asyncio.gather(*map(self.run, cases))


def _repeated(lines):
    finished = set()
    for line in lines:
        if line["event"] == "program got":
            finished.add(line["name"])
        elif line["event"] == "program called" and line["name"] in finished:
            yield line["name"]


@asynccontextmanager
async def cutting(dsn, sql, monkeypatch):
    cutter = Cutter(monkeypatch, sql)
    async with running(Bus(dsn, agents=routines.agents(cutter.write), concurrency=500)) as cutter.bus:
        yield cutter
