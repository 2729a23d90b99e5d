"""What `postbus serve` is started with."""

import re
from dataclasses import dataclass, field

from postbus._model.errors import InvalidInput
from postbus._operations.tokens import READ_VARIABLE, WRITE_VARIABLE, Holder, is_named

MAX_BODY = 16 * 2**20


@dataclass(frozen=True, kw_only=True)
class Settings:
    token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    max_body: int = MAX_BODY

    def __post_init__(self) -> None:
        for holder, token in self.tokens.items():
            if not re.fullmatch("[!-~]+", token):
                raise InvalidInput(
                    f"{holder.name} must be printable ASCII with no spaces. `openssl rand -hex 32` makes a good one."
                )
        if self.token is not None and self.token == self.read_token:
            raise InvalidInput(f"{READ_VARIABLE} is the same as {WRITE_VARIABLE}, so it could write. Change one.")

    @property
    def tokens(self) -> dict[Holder, str]:
        """The tokens that are set. A named one is left to the database, or it would outlast its revocation."""
        both = {Holder(WRITE_VARIABLE, "write"): self.token, Holder(READ_VARIABLE, "read"): self.read_token}
        return {holder: token for holder, token in both.items() if token is not None and not is_named(token)}
