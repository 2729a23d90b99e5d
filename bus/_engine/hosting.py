"""All that a pattern or a framework adapter may use of the engine, beyond the public API."""

from postbus._db.statements import Statements

__all__ = ["Statements"]
