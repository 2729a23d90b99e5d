"""Whether a handler has a clean-up anywhere, for a run that did not get far enough to find out.

It reads the program's own functions that the handler names, and those that these name. A method counts if its name is
used and its class is in sight.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from postbus._engine.retrace.blocks import has_clean_up
from postbus._model.libraries import is_a_library


def may_clean_up(function: Callable[..., Any]) -> bool:
    names: set[str] = set()
    owners: list[Any] = []  # modules, classes and objects
    seen: dict[int, object] = {}
    left: list[Any] = [function]
    while left := [each for each in left if id(each) not in seen]:
        found, left = {id(each): each for each in left}, []
        seen |= found
        for each in found.values():
            if isinstance(each, MethodType):
                left += [each.__func__, each.__self__]
            elif isinstance(each, (staticmethod, classmethod)):
                left.append(each.__func__)
            elif isinstance(each, partial):
                left += [each.func, *each.args]
            elif isinstance(each, (list, tuple, dict)):
                left += filter(callable, each.values() if isinstance(each, dict) else each)
            elif isinstance(each, FunctionType):
                left += [*_closure(each), vars(each).get("__wrapped__")]
                if _is_own(each.__globals__):
                    codes = list(_codes(each.__code__))
                    if any(map(has_clean_up, codes)):
                        return True
                    names.update(*(code.co_names for code in codes))
                    left += [each.__globals__.get(name) for code in codes for name in code.co_names]
                    owners += [kind for kind in list(each.__globals__.values()) if inspect.isclass(kind)]
            elif isinstance(each, ModuleType) or _is_own_class(type(each)):
                owners.append(each)
                left.append(type(each))
            elif inspect.isclass(each):
                owners.append(each)
                left += [value for name, value in _attributes(each) if name in ("__aexit__", "__exit__", "__call__")]
        owners = list({id(owner): owner for owner in owners}.values())
        left += [value for owner in owners for name, value in _attributes(owner) if name in names]
    return False


def _is_own(names: dict[str, Any]) -> bool:
    return not (str(names.get("__name__")).partition(".")[0] == "postbus" or is_a_library(names))


def _is_own_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ != "builtins" and (module is None or _is_own(vars(module)))


def _attributes(owner: Any) -> list[tuple[str, Any]]:
    if inspect.isclass(owner):
        return [item for kind in owner.__mro__ if _is_own_class(kind) for item in vars(kind).items()]
    if isinstance(owner, ModuleType) and not _is_own(vars(owner)):
        return []
    return list(getattr(owner, "__dict__", {}).items())


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
