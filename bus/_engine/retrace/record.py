"""What earlier runs of a delivery stored: which entry a call means, and whether this run has strayed. No I/O."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice

from postbus._engine.retrace import sites, stops
from postbus._engine.retrace.branches import Branch
from postbus._engine.retrace.entries import KEPT_NAME, Entry, Place
from postbus._engine.retrace.given_back import GivenBack
from postbus._engine.retrace.requests import has_same_key

_PLACES = 8  # how many of its earlier places a branch remembers
_HORIZON = 50  # how many entries ahead are searched for a call that new code has changed


class Record:
    """Its methods raise Diverged. Under the same code version a run must retrace; new code may add and remove."""

    def __init__(self, version: str, entries: Iterable[Entry] = (), *, is_handled: bool = False) -> None:
        """With `is_handled`, as for a rebuild, the run will have no effect."""
        self.version = version
        self.by_name: dict[str, Entry] = {}
        self.unreached: defaultdict[str | None, int] = defaultdict(int)  # by the step that they are within
        self.extended: set[str | None] = set()  # the steps, and None for the handler, in which this run began work
        self._within: defaultdict[str | None, list[Entry]] = defaultdict(list)
        self._at: defaultdict[Place, deque[Entry]] = defaultdict(deque)
        self._alike: defaultdict[tuple[object, ...], deque[Entry]] = defaultdict(deque)
        self._kin: defaultdict[tuple[object, ...], deque[Entry]] = defaultdict(deque)
        # The unreached entries, by the one that they follow.
        self._followers: defaultdict[str | None, int] = defaultdict(int)
        self._lent: dict[tuple[object, ...], Entry] = {}  # given by their place to a call with other content
        self._lent_old: list[Entry] = []
        self._lent_places: set[Place | None] = set()
        self._after_loan: Entry | None = None  # the first new entry since one was lent
        # The steps of other code that have had an effect: by what they called, and those unsafe to repeat.
        self._paid: defaultdict[tuple[object, ...], deque[Entry]] = defaultdict(deque)
        self._by_arguments: dict[tuple[object, ...], Entry] = {}  # the same, reached or not
        self._reused: set[Entry] = set()  # for other arguments
        self._displaced: dict[Entry, Entry] = {}  # entries of earlier code, and what this code has in their place
        entries = list(entries)
        notes = [entry for entry in entries if (entry.kind, entry.subject) == ("value", KEPT_NAME)]
        # By the name that the handler calls each step: see renaming.py.
        self.kept_names: dict[str, str] = {each.name.partition(":")[2]: json.loads(each.result or "") for each in notes}
        entries = [entry for entry in entries if entry.subject != KEPT_NAME or entry.kind != "value"]
        old = [entry for entry in entries if entry.version is None]
        _give_places(old)
        self.has_old_entries = bool(old)
        # Revision 0002 stored no sites.
        self.may_clean_up = bool(old) or any(sites.is_near_a_try(entry.site) for entry in entries)
        for entry in entries:
            self.by_name[entry.name] = entry
            self._within[entry.within].append(entry)
            self._offer(entry)
        self.given_back = GivenBack(version, self.by_name) if entries and not is_handled else None
        self._owed = deque(entry for entry in self.within(None) if entry.version == version and entry.is_binding)
        self._latest_seen = max((entry.seen or 0 for entry in entries), default=0)
        self.numbers = count(max(self._latest_seen, 0) + 1)
        self._positions = count(entries[-1].position + 1 if entries else 1)

    def within(self, step: str | None) -> list[Entry]:
        return self._within.get(step, [])

    def has_unreached(self, step: str | None) -> bool:
        """Within the step. For the handler itself, also within any step that has to run again."""
        if step is not None:
            return self.unreached.get(step, 0) > 0
        steps = (self.by_name.get(name or "") for name, left in self.unreached.copy().items() if left > 0)
        return any(not (stored and stored.has_outcome) for stored in steps)

    def is_strict(self, stored: Entry) -> bool:
        return stored.version == self.version and not stored.excused

    # Finding the entry that a call means.

    def named(self, new: Entry, former_names: Iterable[str] = ()) -> Entry | None:
        stored = self.by_name.get(new.name)
        for former in filter(None, map(self.by_name.get, former_names)):
            if not former.is_reached:
                # The step may have run under its new name before was= was added. The one that was built on counts.
                keeps_former = stored is None or (self._followers[former.name] > 0 and not former.excused)
                stored, spare = (former, stored) if keeps_former else (stored, former)
                if spare:
                    self.mark(spare)
        if self._by_arguments and (stored is None or stored.digest != new.digest):
            self._check_shift(stored, new)
        if stored is None:
            return None
        if stored.kind != new.kind:
            raise stops.other_kind(stored, new)
        if new.kind == "step" and stored.digest != new.digest and self.is_strict(stored):
            raise stops.other_arguments(stored)
        return stored

    def _check_shift(self, stored: Entry | None, new: Entry) -> None:
        """New code may change a step's arguments. If it changes them to another step's, the results are misplaced."""
        owner = self._by_arguments.get(_likeness(new))
        if owner and not owner.excused and (stored or owner in self._reused):
            raise stops.shifted(owner, new)
        if stored:
            self._reused.add(stored)

    def old(self, name: str) -> Entry | None:
        """The entry that revision 0002 stored under that name."""
        stored = self.by_name.get(name)
        return stored if stored and stored.version is None and not stored.is_reached else None

    def old_alike(self, new: Entry, is_same: Callable[[Entry], bool]) -> Entry | None:
        """The ask of revision 0002 that has this request, although the digest in its name differs."""
        for lent in self._lent_old:
            if lent.subject == new.subject and is_same(lent):
                raise stops.taken_by_another(lent, self._after_loan)
        return next(filter(is_same, _unreached(self._alike.get((new.kind, new.subject, None, None)))), None)

    def old_rival(self, branch: Branch, new: Entry) -> Entry | None:
        """An ask of revision 0002 that the new one would repeat, unless another branch comes to it."""
        alike = self._alike.get((new.kind, new.subject, None, None)) if self.has_old_entries else None
        return next((old for old in _unreached(alike) if old.has_had_effect and not branch.has_passed(old)), None)

    def same_outside(self, new: Entry) -> Entry | None:
        """A wait that new code has moved into a step."""
        alike = self._alike.get((new.kind, new.subject, new.digest, None)) if new.within else None
        return next((stored for stored in _unreached(alike) if stored.version != self.version), None)

    def same_here(self, branch: Branch, new: Entry) -> Entry | None:
        if not self._alike.get(_likeness(new)):
            return None
        return next((stored for stored in self._here(branch, new) if stored.digest == new.digest), None)

    def any_of_kind_here(self, branch: Branch, kind: str) -> list[Entry]:
        return [stored for stored in self._ahead(branch) if stored.kind == kind and not branch.has_passed(stored)]

    def any_here(self, branch: Branch, new: Entry) -> Entry | None:
        """An entry of that kind and subject in the branch's place, whatever its content."""

        def distance(stored: Entry) -> tuple[bool, bool]:
            return sites.match(stored.site, new.site) is not sites.Match.SAME, stored.digest != new.digest

        nearest = next(self._here(branch, new), None)
        if nearest and nearest.version != self.version and any(distance(nearest)):
            return min(islice(self._here(branch, new), _HORIZON), key=distance)  # new code may have removed the nearest
        return nearest

    def stand_in(self, branch: Branch, new: Entry) -> Entry | None:
        """The ask or run that a call with other content means: that of its statement, or else the one in its place."""
        nearest = next(self._here(branch, new), None)
        if nearest and nearest.version == self.version:
            return nearest
        stored, is_sure = sites.closest(new.site, nearest, self.rivals(branch, new))
        if stored and not (is_sure or stored.excused) and has_same_key(stored, new):
            raise stops.unsure(stored)
        return stored

    def kin(self, new: Entry) -> Iterator[Entry]:
        """The unreached entries of its kind and subject that have no name, wherever they are."""
        return _unreached(self._kin.get((new.kind, new.subject, new.within)))

    def rivals(self, branch: Branch, new: Entry) -> Iterator[Entry]:
        """Those of earlier code that it may mean. In a fan-out they may be its siblings', so there it has none."""
        for stored in () if any(branch.widths()) else islice(self.kin(new), _HORIZON):
            if stored.version not in (None, self.version) and _may_mean(branch, new, stored):
                yield stored

    def has_lent_place(self, branch: Branch) -> bool:
        return not self._lent_places.isdisjoint(branch.places)

    def same_unnamed(self, branch: Branch, new: Entry) -> Entry | None:
        """The wait that earlier code made here, before it was given a name."""
        stored = self.same_here(branch, new)
        return stored if stored and stored.version != self.version else None

    def same_anywhere(self, new: Entry) -> Entry | None:
        if lent := self._lent.get(_likeness(new)):
            raise stops.taken_by_another(lent, self._after_loan)
        return next(_unreached(self._alike.get(_likeness(new))), None)

    def same_moved(self, branch: Branch, new: Entry) -> Entry | None:
        """An equal entry elsewhere, if new code or a skipped sleep has moved it, or the call has no place."""
        for stored in _unreached(self._alike.get(_likeness(new))):
            before = self.by_name.get(stored.follows or "")
            is_loose = not (branch.places and stored.place) or (before and not (before.is_reached or before.is_binding))
            if (is_loose or not self.is_strict(stored)) and _may_mean(branch, new, stored):
                return stored
        return None

    def lend(self, stored: Entry) -> Entry:
        self._lent[_likeness(stored)] = stored
        self._lent_places.add(stored.place)
        if stored.version is None:
            self._lent_old.append(stored)
        return stored

    def may_stand_in(self, stored: Entry, new: Entry) -> bool:
        """Whether a request with other fields may mean this ask. Mended code may replace one that ended the handler."""
        was_renewed = stored.status == "abandoned" and stored.seen is not None and stored.raised is None
        is_dead_end = was_renewed or (stored.status == "failed" and (stored.seen or 0) >= self._latest_seen)
        return not self.is_strict(stored) and not is_dead_end and has_same_key(stored, new)

    def _here(self, branch: Branch, new: Entry) -> Iterator[Entry]:
        for stored in self._ahead(branch):
            is_alike = (stored.kind, stored.subject) == (new.kind, new.subject) and _is_unnamed(stored)
            if is_alike and _may_mean(branch, new, stored):
                yield stored

    # Moving on.

    def reach(self, branch: Branch, stored: Entry) -> None:
        self.mark(stored)
        if stored.version is not None or branch.parent is None:
            before = self.by_name.get(stored.follows or "")
            while before and not (before.is_reached or before.is_passed):
                if before in self._displaced:
                    raise stops.renamed(before, self._displaced[before])
                before.is_passed = before.version != self.version
                before = self.by_name.get(before.follows or "") if before.is_passed else None
        self._advance(branch, stored)

    def mark(self, stored: Entry) -> None:
        """Counts it as reached, and leaves the branch where it is."""
        stored.is_reached = True
        self.unreached[stored.within] -= 1
        self._followers[stored.follows] -= 1

    def check(self, branch: Branch, new: Entry) -> None:
        """Stops a new entry before it has any effect, where it is known by now that the run has strayed."""
        for stored in self._ahead(branch):
            if stored.version == self.version:
                is_resent = stored.kind == new.kind == "ask" and stored.subject == new.subject and not stored.excused
                is_cut_off = stored.is_forgone and not sites.is_a_clean_up(stored.site)
                if stored.is_binding or (is_resent and not is_cut_off):
                    raise stops.other_path(stored, new)
            elif stored.has_had_effect and not branch.has_passed(stored):
                is_sure = stored.version is not None or branch.parent is None
                is_alike = (stored.kind, stored.subject) == (new.kind, new.subject)
                if (new.once and is_sure) or (is_alike and not sites.are_apart(stored.site, new.site)):
                    raise stops.renamed(stored, new)
        # New code may have moved what it renamed.
        for stored in _unreached(self._paid.get(_likeness(new))):
            if stored.once or not branch.has_passed(stored):
                raise stops.renamed(stored, new)
        for stored in _unreached(self._paid.get(("once", new.within)) if new.once else None):
            if not branch.has_passed(stored) and (stored.version is not None or branch.parent is None):
                raise stops.renamed(stored, new)
        if new.kind == "ask" and (old := self.old_rival(branch, new)):
            raise stops.renamed(old, new)

    def place(self, branch: Branch, new: Entry) -> None:
        new.version, new.position, new.is_reached = self.version, next(self._positions), True
        if branch.places:
            new.follows, new.fork = branch.places[0]
        if new.within is not None:  # the step around it may be tried again in this run
            self._within[new.within].append(new)
            if (outer := branch.scope.outer) and outer.step:
                new.site = sites.with_outer_steps(new.site, outer)

    def begin(self, branch: Branch, new: Entry) -> None:
        self.place(branch, new)
        if self.by_name:
            if new.kind != "value":
                self.extended.add(new.within)
            self._after_loan = self._after_loan or (new if self._lent else None)
            self._advance(branch, new)
        elif branch.places:
            branch.places = ((new.name, ""),)

    def _advance(self, branch: Branch, entry: Entry) -> None:
        if not branch.places:
            return
        if entry.kind in ("step", "ask"):
            for stored in self._ahead(branch):
                is_older = stored.version not in (entry.version, self.version) and stored.position < entry.position
                is_sure = stored.version is not None or branch.parent is None
                if is_older and is_sure and stored.has_had_effect and not branch.has_passed(stored):
                    self._displaced.setdefault(stored, entry)
        left = [place for place in branch.places if self._followers[place[0]] > 0]
        branch.places = ((entry.name, ""), *left[:_PLACES])
        others = (each for each in branch.progress if each[0] != entry.version)
        branch.progress = (*others, (entry.version, entry.position))

    def _ahead(self, branch: Branch) -> Iterator[Entry]:
        """The unreached entries in the branch's places, and those after them as far as the first that is binding."""
        places = list(branch.places)
        for place in places:
            for stored in _unreached(self._at.get(place)):
                yield stored
                if not stored.is_binding:
                    places.append((stored.name, ""))

    # Endings.

    def owed(self) -> Entry | None:
        """An entry of the handler itself that this very code stored, and has not come to."""
        return next((entry for entry in _unreached(self._owed) if not entry.is_forgone), None)

    def effect_after(self, stored: Entry) -> Entry | None:
        """What its branch went on to, and cannot take back."""
        before = {stored.name}
        for entry in self.within(stored.within):
            if entry.follows in before:
                if entry.has_had_effect or entry.kind == "flush":
                    return entry
                before.add(entry.name)
        return None

    def check_end(self) -> None:
        if owed := self.owed():
            raise stops.left_out(owed, "ended")
        if self.given_back:
            self.given_back.check_end()
        for stored, new in self._displaced.items():
            if not stored.is_reached and stored.within is None:
                raise stops.renamed(stored, new)

    def passed_over(self, within: str | None, prefixes: tuple[str, ...]) -> Entry | None:
        """A step of earlier code with such a name that has had its effect, and that this run has not come to."""
        for entry in self.within(within) if self._paid else ():
            is_left = not entry.is_reached and entry.version != self.version
            if is_left and entry.name.startswith(prefixes) and entry.has_had_effect:
                return entry
        return None

    def unawaited(self) -> list[Entry]:
        return [entry for entry in self.by_name.values() if entry.status == "waiting" and not entry.is_reached]

    def reopen(self, step: str) -> Iterator[str]:
        """Offers the entries within a step again, for its next attempt in this run. Yields their names."""
        entries = self.within(step)
        for entry in entries:
            yield entry.name
            yield from self.reopen(entry.name)
        for entry in entries:
            if not entry.is_reached:
                self.mark(entry)
            self._at.pop(entry.place or (None, "?"), None)
            self._alike.pop(_likeness(entry), None)
            self._kin.pop((entry.kind, entry.subject, step), None)
        entries[:] = [entry for entry in entries if entry.status]
        for entry in entries:
            entry.is_reached = False
            self.by_name[entry.name] = entry
            self._offer(entry)
        for key in [key for key, entry in self._lent.items() if entry.within == step]:
            del self._lent[key]

    def _offer(self, entry: Entry) -> None:
        self.unreached[entry.within] += 1
        self._followers[entry.follows] += 1
        if place := entry.place:
            self._at[place].append(entry)
        if entry.kind == "step" and entry.version != self.version and entry.has_had_effect:
            self._paid[_likeness(entry)].append(entry)
            self._by_arguments[_likeness(entry)] = entry
            if entry.once:
                self._paid["once", entry.within].append(entry)
        if _is_unnamed(entry):
            self._alike[_likeness(entry)].append(entry)
            self._kin[entry.kind, entry.subject, entry.within].append(entry)


def _unreached(entries: deque[Entry] | None) -> Iterator[Entry]:
    while entries and entries[0].is_reached:
        entries.popleft()
    return (entry for entry in entries or () if not entry.is_reached)


def _likeness(entry: Entry) -> tuple[object, ...]:
    return entry.kind, entry.subject, entry.digest, entry.within


def _is_unnamed(entry: Entry) -> bool:
    return entry.kind != "step" and entry.name.startswith(entry.kind) and "#" in entry.name


def _may_mean(branch: Branch, new: Entry, stored: Entry) -> bool:
    """A signal that was taken is never left behind, or the handler would wait for a second."""
    return new.kind == "signal" or not (branch.has_passed(stored) or sites.are_apart(stored.site, new.site))


def _give_places(old: list[Entry]) -> None:
    """Revision 0002 stored no places and no order. Its entries count as one line, seen as they finished."""
    for before, entry in zip([None, *old], old, strict=False):
        entry.follows, entry.fork = before.name if before else None, ""
        if _is_unnamed(entry) and entry.kind in ("ask", "signal"):
            stem = entry.name.partition(":")[2].rpartition("#")[0]
            entry.subject = stem.rpartition(":")[0] if entry.kind == "ask" else stem
    finished = [entry for entry in old if entry.seen is None and entry.finished_at]
    finished.sort(key=lambda entry: (entry.finished_at, entry.position))
    for number, entry in enumerate(finished, -len(finished)):
        entry.seen = number
