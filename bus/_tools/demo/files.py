"""Reads the demo's input, before anything starts."""

from collections.abc import Sequence
from pathlib import Path

from postbus._model.errors import InvalidInput
from postbus.agents._demo.messages import Submitted
from postbus.agents._demo.prose import printable

MAX_BYTES = 256 * 1024


def submissions(paths: Sequence[Path]) -> list[Submitted]:
    """A submission for each file, or with no files, for each page of the project's own docs."""
    if paths:
        return [_submission(str(path), path) for path in paths]
    here = Path(__file__).resolve().parent
    # A wheel carries a copy. An editable install has none, and reads the checkout.
    root = here / "texts" if (here / "texts").is_dir() else here.parents[2]
    pages = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    return [_submission(page.relative_to(root).as_posix(), page) for page in pages]


def _submission(name: str, path: Path) -> Submitted:
    name = " ".join(printable(name).split())
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"Cannot read {name}: {error.strerror}. Name one or more text files.") from None
    if len(data) > MAX_BYTES:
        raise InvalidInput(f"{name} is larger than the demo's limit of {MAX_BYTES // 1024} KiB. Pass a part of it.")
    if b"\0" in data:
        raise InvalidInput(f"{name} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{name} is not UTF-8, at line {line}. Save it as UTF-8 text.") from None
    return Submitted(name=name, text=printable("\n".join(text.splitlines())))
