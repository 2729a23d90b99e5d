"""The difference between two JSON trees. A conversation grows at its end, so storing these keeps it linear."""

from typing import Any

Change = dict[str, Any]


def difference(old: Any, new: Any) -> Change | None:
    """Returns None if the trees are the same."""
    if isinstance(old, dict) and isinstance(new, dict) and list(old) == list(new)[: len(old)]:
        keys = {key: difference(old[key], value) if key in old else {"is": value} for key, value in new.items()}
        changed = {key: change for key, change in keys.items() if change}
        return {"keys": changed} if changed else None
    if isinstance(old, list) and isinstance(new, list):
        kept = next((n for n, pair in enumerate(zip(old, new, strict=False)) if not _same(*pair)), None)
        kept = min(len(old), len(new)) if kept is None else kept
        return None if kept == len(old) == len(new) else {"keep": kept, "add": new[kept:]}
    return None if _same(old, new) else {"is": new}


def applied(tree: Any, change: Change | None) -> Any:
    """Returns the changed tree, and leaves `tree` as it is."""
    if change is None:
        return tree
    if "keys" in change:
        return tree | {key: applied(tree.get(key), inner) for key, inner in change["keys"].items()}
    return change["is"] if "is" in change else tree[: change["keep"]] + change["add"]


def _same(old: Any, new: Any) -> bool:
    """Unlike ==, it tells 1 from True and from 1.0, and one order of keys from another."""
    return old is new or (old == new and repr(old) == repr(new))
