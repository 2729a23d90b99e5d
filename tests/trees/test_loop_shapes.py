"""Which ancestries count as a loop that branches."""

from collections import deque
from itertools import count

import pytest

from postbus.recovery.sweep.ancestry import Kind, Link, branching_loop


class History:
    def __init__(self):
        self.links = []
        self._positions = count()

    def add(self, cause, kind):
        """`kind` is as in 'Say/Ann'. Returns the new message's id."""
        position = next(self._positions)
        self.links.append(Link(position, str(position), cause, Kind(*kind.split("/"))))
        return str(position)

    def fan_out(self, cause, kinds, width=4):
        """One level for each kind. Returns the last level."""
        level = [cause]
        for kind in kinds:
            level = [self.add(above, kind) for above in level for _ in range(width)]
        return level

    def rounds(self, cause, kinds, rounds=4):
        """Each round is caused by the last reply of the one before."""
        for _ in range(rounds):
            cause = [self.add(part, f"Done/{kinds[-1].replace('/', '')}") for part in self.fan_out(cause, kinds)][-1]
        return cause

    def loop(self):
        return branching_loop(reversed(self.links))


@pytest.mark.parametrize("agents", [2, 3, 10, 30])
def test_a_loop_is_named_without_what_led_to_it_or_follows_from_it(agents):
    history = History()
    unanswered = deque([history.add(history.add(None, "Go/User"), "Say/Lead")])
    while len(history.links) < 3000:
        cause = unanswered.popleft()
        history.add(cause, "Note/Scribe")
        unanswered.extend(history.add(cause, f"Say/Talker{n}") for n in range(agents))
    assert history.loop() == {Kind("Say", f"Talker{n}") for n in range(agents)}


@pytest.mark.parametrize(("levels", "is_loop"), [(3, False), (4, True)])
def test_an_agent_may_split_its_own_messages_over_three_levels(levels, is_loop):
    history = History()
    history.fan_out(history.add(None, "Go/User"), ["Part/Splitter"] * levels)
    assert bool(history.loop()) == is_loop


def test_a_deep_fan_out_of_one_type_through_different_agents_is_none_also_in_rounds():
    history = History()
    history.rounds(None, [f"Work/Level{n}" for n in range(5)])
    assert not history.loop()


def test_rounds_within_each_part_of_a_round_are_none():
    history, cause = History(), None
    for _ in range(4):
        for part in history.fan_out(cause, ["Part/Lead"], width=10):
            cause = history.add(history.rounds(part, ["Draft/Editor"]), "Result/Editor")
    assert not history.loop()


def test_many_lines_of_deep_rounds_side_by_side_are_none():
    history = History()
    for line in history.fan_out(history.add(None, "Go/User"), ["Line/Lead"], width=10):
        history.rounds(line, ["A/One", "B/Two", "C/Three"])
    assert not history.loop()


def test_a_panel_that_reviews_each_part_several_times_is_none():
    history, cause = History(), None
    for _ in range(3):
        for draft in history.fan_out(cause, ["Part/Lead"], width=20):
            for _ in range(5):
                draft = history.add(draft, "Draft/Writer")
                draft = [history.add(draft, f"Review/Judge{n}") for n in range(3)][-1]
            cause = history.add(draft, "Result/Writer")
    assert not history.loop()
