"""Participants that take turns on a task until a condition stops them."""

from postbus.agents.teams._file import load_team
from postbus.agents.teams._kinds import HandoffTeam, RoundRobinTeam, SelectorTeam
from postbus.agents.teams._stop import (
    HandoffTo,
    MaxTokens,
    MaxTurns,
    Outside,
    StopCondition,
    TextMention,
    TimeLimit,
    When,
)
from postbus.agents.teams._team import Team
from postbus.agents.teams._watching import Question, TeamResult

__all__ = [
    "HandoffTeam",
    "HandoffTo",
    "MaxTokens",
    "MaxTurns",
    "Outside",
    "Question",
    "RoundRobinTeam",
    "SelectorTeam",
    "StopCondition",
    "Team",
    "TeamResult",
    "TextMention",
    "TimeLimit",
    "When",
    "load_team",
]
