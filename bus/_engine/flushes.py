"""Flushes. Each stores a digest of every message that it sent, so a later run knows message by message what is out."""

import asyncio
from collections import defaultdict, deque
from functools import cached_property

from postbus._engine.journal import Journal
from postbus._engine.names import Names
from postbus._engine.retrace import sites, stops
from postbus._engine.retrace.branches import Branch
from postbus._engine.retrace.entries import REPAIRED, Entry
from postbus._engine.visit import Visit
from postbus._model.addressing import start_id
from postbus._model.errors import Conflict
from postbus._model.plain_data import fingerprint
from postbus._model.rows import MessageRow


class Flushes:
    def __init__(self, journal: Journal, names: Names) -> None:
        self._journal = journal
        self._names = names
        self._effects = journal.run.effects
        self._under_way: set[asyncio.Event] = set()

    @cached_property
    def _sent(self) -> dict[str, deque[Entry]]:
        """The flush of each message that earlier runs sent, and that this run has not yet come to."""
        sent: defaultdict[str, deque[Entry]] = defaultdict(deque)
        for entry in self._journal.record.by_name.values():
            if entry.kind == "flush":
                for mark in (entry.digest or "").split():
                    sent[mark].append(entry)
        return dict(sent)

    @cached_property
    def _by_address(self) -> dict[str, set[Entry]]:
        flushes: defaultdict[str, set[Entry]] = defaultdict(set)
        for mark, entries in self._sent.items():
            flushes[mark.partition(":")[0]].update(entries)
        return flushes

    async def wait_for_others(self) -> bool:
        """Waits for one of the flushes that are under way. Returns False if there is none."""
        for done in self._under_way:
            return await done.wait()
        return False

    async def flush(self, branch: Branch, name: str | None, site: str, old_name: str | None) -> None:
        self._under_way.add(done := asyncio.Event())
        try:
            await self._flush(branch, name, site, old_name)
        finally:
            self._under_way.discard(done)
            done.set()

    async def _flush(self, branch: Branch, name: str | None, site: str, old_name: str | None) -> None:
        effects, record = self._effects, self._journal.record
        rows, effects.messages, effects.size = effects.messages, [], 0
        marked = [(row, self._mark(row)) for row in rows]
        named = (
            record.by_name.get(self._names.take(f"flush:{name}")) if name is not None else record.old(old_name or "")
        )
        earlier: list[Entry] = []
        if named and named.version is None:  # revision 0002 kept no digests
            marked = []
        else:
            marked, earlier = self._without_sent(marked)
        if named:
            marked = self._without_alike(named, marked)
            earlier.append(named)
        # A flush in a branch that outlives its handler never begins, and its messages commit with the rest.
        effects.flushing[key := object()] = [row for row, _ in marked]
        new = Entry("" if name is None or named else f"flush:{name}", "flush", site=site)
        for stored in dict.fromkeys(earlier):
            if not stored.is_reached:
                async with Visit(self._journal, branch) as visit:
                    await visit.retrace(stored)
        if marked:
            await self._send(branch, new, marked, earlier, key)
        effects.flushing.pop(key, None)
        for row in rows:
            effects.sources.pop(row.message_id, None)

    def unsent(self, rows: list[MessageRow] | None) -> list[MessageRow] | None:
        """Of the messages that commit with the handler, those that no earlier run has flushed."""
        if not (rows and self._sent):
            return rows
        return [row for row, _ in self._without_sent([(row, self._mark(row)) for row in rows])[0]] or None

    async def _send(
        self, branch: Branch, new: Entry, marked: list[tuple[MessageRow, str]], earlier: list[Entry], key: object
    ) -> None:
        journal = self._journal
        async with Visit(journal, branch) as visit:
            here = []
            if self._sent:
                await visit.settled()
                here = journal.record.any_of_kind_here(visit.branch, "flush")
                rivals = () if new.name else (each for each in here if not sites.are_apart(each.site, new.site))
                for stored in (*earlier, *rivals):
                    marked = self._without_alike(stored, marked)
                self._effects.flushing[key] = [row for row, _ in marked]
                if not marked:
                    if here and not earlier:
                        await visit.retrace(here[0])
                    return
            if journal.halt:
                await journal.halt.skip_flush(visit)
                return
            await visit.prepare(new, checks=not (earlier or here))
            rows = await journal.run.intercepted([row for row, _ in marked])
            del self._effects.flushing[key]
            new.name, new.digest = new.name or self._names.unused("flush"), " ".join(mark for _, mark in marked)
            visit.begin(new)
            spent = self._effects.spent.copy()
            write = journal.charged(new.write(journal.claim, "done", messages=rows, seen=visit.number()))
            try:
                refusal = await journal.send(write)
            except Conflict as conflict:  # a handler that caught it would go on without the other messages
                self._effects.spent += spent  # for the failure to charge
                await visit.stop(conflict)
            if refusal and journal.halt:
                self._effects.spent += spent
                await journal.halt.skip_flush(visit)
            else:
                await visit.hand_over()

    def _without_sent(self, marked: list[tuple[MessageRow, str]]) -> tuple[list[tuple[MessageRow, str]], list[Entry]]:
        fresh, earlier = [], []
        for row, mark in marked:
            if flushes := self._sent.get(mark):
                earlier.append(flushes.popleft())
            else:
                fresh.append((row, mark))
        # A task's id goes by the order of the starts, and a second first message under one id would be dropped.
        for start in [item for item in fresh if _is_start(item[0])]:
            for stored in self._by_address.get(start[1].partition(":")[0], ()):
                if not self._without_alike(stored, [start]):
                    fresh.remove(start)
                    earlier.append(stored)
                    break
        return fresh, list(dict.fromkeys(earlier))

    def _without_alike(self, stored: Entry, marked: list[tuple[MessageRow, str]]) -> list[tuple[MessageRow, str]]:
        """A message of the same type and address in the same place may be the old one, changed, or another."""
        left = self._left_of(stored)
        is_corrected = stored.version == REPAIRED and not stored.excused  # what differs since is meant to
        fresh = []
        for row, mark in marked:
            if not (alike := left.get(mark.partition(":")[0])) or (is_corrected and not _is_start(row)):
                fresh.append((row, mark))
            elif stored.excused or stored.name.startswith("flush:"):  # a name says that it is the same
                self._sent[alike.pop()].remove(stored)
            else:
                stop = stops.other_start if _is_start(row) else stops.other_messages
                raise stop(stored, row.type, self._journal.version)
        return fresh

    def _left_of(self, stored: Entry) -> dict[str, list[str]]:
        """By type and address, the marks of its messages that this run has not come to."""
        left: defaultdict[str, list[str]] = defaultdict(list)
        for mark in set((stored.digest or "").split()):
            left[mark.partition(":")[0]] += [mark] * self._sent[mark].count(stored)
        return left

    def _mark(self, row: MessageRow) -> str:
        address = address_mark(row.type, row.topic, row.recipient, row.task_id)
        return f"{address}:{fingerprint((row.key, self._effects.sources.get(row.message_id)))}"


def address_mark(type: str, topic: str, recipient: str | None, task_id: str | None) -> str:
    """The first half of a message's mark in the digest of a flush."""
    return fingerprint((type, topic, recipient, task_id))[:12]


def _is_start(row: MessageRow) -> bool:
    return row.message_id == start_id(row.task_id)
