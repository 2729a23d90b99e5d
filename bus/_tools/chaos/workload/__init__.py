"""The agents under test, and what is sent to them: one module for each subject.

Each message has one handler, and each handler leaves a trace that tells its runs apart.
"""

from postbus import Bus
from postbus._tools.chaos.journal import Journal
from postbus._tools.chaos.workload import (
    charges,
    counters,
    errands,
    jobs,
    notes,
    orders,
    pages,
    polls,
    routines,
    takeovers,
    trees,
)

# In the order of their drills. The first two need workers that have nothing else to commit.
SUBJECTS = [
    module.SUBJECT
    for module in (takeovers, errands, trees, orders, polls, jobs, routines, counters, notes, charges, pages)
]


def worker_bus(url: str, journal: Journal) -> Bus:
    agents = [agent for subject in SUBJECTS for agent in subject.agents(journal)]
    return Bus(url, agents=agents, max_sessions=3, drain_timeout=0.2)
