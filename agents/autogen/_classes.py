"""The registry that turns a stored tag back into a class. It knows only classes that are already defined."""

from collections.abc import Callable, Iterator


def tag_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


class Classes:
    def __init__(self) -> None:
        self._by_tag: dict[str, type] = {}

    def add(self, kind: type) -> str:
        self._by_tag[tag := tag_of(kind)] = kind
        return tag

    def find(self, tag: str, fits: Callable[[type], bool]) -> type | None:
        """A class may have moved, as one in a script does when a worker imports that script. Then its name decides."""
        if tag not in self._by_tag:
            name = tag.partition(":")[2]
            alike = {tag_of(kind): kind for kind in _defined() if kind.__qualname__ == name and fits(kind)}
            if tag not in alike and len(alike) != 1:
                return None
            self._by_tag[tag] = alike.get(tag) or alike.popitem()[1]
        return self._by_tag[tag] if fits(self._by_tag[tag]) else None


def _defined() -> Iterator[type]:
    """Yields every class. Of two definitions of one class, the later comes later."""
    found: list[type] = [object]
    seen = {id(object)}
    for kind in found:
        yield kind
        subclasses: list[type] = type.__subclasses__(kind)
        found += [each for each in subclasses if id(each) not in seen]
        seen.update(map(id, subclasses))
