"""Lays the four source folders out as one package for editable installs, with git-ignored links."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LINKS = {".dev/postbus": "../bus"} | {f"bus/{n}": f"../{n}" for n in ("agents", "migrations", "recovery")}


class EditableLinks(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            return
        for name, target in LINKS.items():
            link = Path(self.root, name)
            link.parent.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(target, target_is_directory=True)
