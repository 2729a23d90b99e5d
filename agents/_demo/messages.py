"""What the workshop's agents say to each other. The prefix keeps these messages apart from a user's own."""

from postbus import Message
from postbus.agents._demo.summary import Kind


class Submitted(Message, name="demo.Submitted"):
    name: str
    text: str


class Manuscript(Message, name="demo.Manuscript"):
    text: str


class Draft(Message, name="demo.Draft"):
    number: int
    extract: dict[int, str]


class SentBack(Message, name="demo.SentBack"):
    number: int
    objections: list[str]


class Digest(Message, name="demo.Digest"):
    text: str
    kind: Kind
    drafts: int = 0


class Keywords(Message, name="demo.Keywords"):
    words: list[str]
    picked_by: int  # the id of the process
