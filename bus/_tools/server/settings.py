"""Who may use the server."""

import ipaddress
import re
from dataclasses import dataclass, field

from postbus._model.errors import InvalidInput


@dataclass(frozen=True, kw_only=True)
class Settings:
    token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    max_body: int = 16 * 2**20

    def __post_init__(self) -> None:
        for name, token in (("POSTBUS_TOKEN", self.token), ("POSTBUS_READ_TOKEN", self.read_token)):
            if token is not None and not re.fullmatch("[!-~]+", token):
                raise InvalidInput(
                    f"{name} must be printable ASCII with no spaces. `openssl rand -hex 32` makes a good one."
                )
        if self.token is not None and self.token == self.read_token:
            raise InvalidInput("POSTBUS_READ_TOKEN is the same as POSTBUS_TOKEN, so it could write. Change one.")

    @property
    def tokens(self) -> dict[str, str]:
        """The tokens that are set, by the access that each gives."""
        return {access: token for access, token in (("write", self.token), ("read", self.read_token)) if token}


def is_loopback(host: str) -> bool:
    """Asks no name server: what a name resolves to is up to its owner."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"
