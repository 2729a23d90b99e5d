"""Tells a loop that branches from a fan-out, by who caused whom among a sample of messages. No I/O.

A message's kind is its type and sender, and a cycle is a set of kinds that each lead to all the others. Honest jobs
have cycles too, so messages of one cycle count as a loop that branches only if both of these hold.

- Their branches branch again, three times over. Pages, rounds and a refinement of each part stay below that, however
  long they go on. The measure is the Strahler number.
- In several separate branches, a message has led to two or more of its own kind. In rounds of a deep fan-out that
  happens along one line only.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

_LEAST_ORDER = 4
_LEAST_FORKS = 3


class Kind(NamedTuple):
    type: str
    sender: str | None


class Link(NamedTuple):
    position: int
    message_id: str
    caused_by: str | None
    kind: Kind


def branching_loop(links: Iterable[Link]) -> set[Kind]:
    """The kinds of message in a loop that branches. Empty if there is none."""
    kinds: dict[str, Kind] = {}  # causes come before their effects
    causes: dict[str, str] = {}
    for _, message_id, caused_by, kind in sorted(links):
        if caused_by in kinds:
            causes[message_id] = caused_by
        kinds[message_id] = kind
    leads_to = _reachable({(kinds[cause], kinds[effect]) for effect, cause in causes.items()})
    causes = {effect: cause for effect, cause in causes.items() if kinds[cause] in leads_to[kinds[effect]]}
    # A sample seldom holds two answers to one message, and the newest messages have none yet. So a type that several
    # agents answer is taken to branch wherever it occurs, and whoever sent it.
    shared = _answered_by_several(kinds, causes)
    merged = {each: Kind(kind.type, None) if kind.type in shared else kind for each, kind in kinds.items()}
    repeats = _count_repeats(merged, causes)

    orders: defaultdict[str, list[int]] = defaultdict(list)  # of each message's effects
    forks: Counter[str] = Counter()  # the most among its descendants of which none descends from another
    for message_id, kind in reversed(kinds.items()):
        below = orders.pop(message_id, [1])
        answers = 2 if kind.type in shared else 1
        order = max(answers, max(below) + (below.count(max(below)) > 1))
        separate = forks[message_id] or int(answers * repeats[message_id] > 1)
        if order >= _LEAST_ORDER and separate >= _LEAST_FORKS:
            return {other for other in leads_to[kind] if kind in leads_to[other]}
        if (cause := causes.get(message_id)) is not None:
            orders[cause].append(order)
            forks[cause] += separate
    return set()


def largest_family(links: Iterable[Link], positions: Iterable[int]) -> int:
    """The most of the messages at these positions that descend from one message. A position may come repeatedly."""
    firsts: dict[str | None, str] = {}
    by_position: dict[int, str] = {}
    for position, message_id, caused_by, _ in sorted(links):
        firsts[message_id] = by_position[position] = firsts.get(caused_by, message_id)
    return max(Counter(filter(None, map(by_position.get, positions))).values(), default=0)


def _reachable(edges: set[tuple[Kind, Kind]]) -> defaultdict[Kind, set[Kind]]:
    reached: defaultdict[Kind, set[Kind]] = defaultdict(set)
    for cause, effect in edges:
        reached[cause].add(effect)
    for via, onward in reached.items():
        for found in reached.values():
            if via in found:
                found |= onward
    return reached


def _answered_by_several(kinds: dict[str, Kind], causes: dict[str, str]) -> set[str]:
    """The types of the messages that more than one agent has answered."""
    answers = Counter(cause for cause, _ in {(cause, kinds[effect].sender) for effect, cause in causes.items()})
    return {kinds[cause].type for cause, count in answers.items() if count > 1}


def _count_repeats(kinds: dict[str, Kind], causes: dict[str, str]) -> Counter[str]:
    """For each message, how many have it as their nearest ancestor of their own kind."""
    repeats: Counter[str] = Counter()
    nearest: dict[str, dict[Kind, str]] = {}
    for message_id, kind in kinds.items():
        above = nearest[causes[message_id]] if message_id in causes else {}
        if kind in above:
            repeats[above[kind]] += 1
        nearest[message_id] = above | {kind: message_id}
    return repeats
