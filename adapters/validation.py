"""Holds an adapter against roles.py as it is imported. A typo would else pass for a lack of the runtime."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, cast, get_args, get_origin, get_type_hints

from llm_conformance.adapters.errors import BadAdapter
from llm_conformance.adapters.roles import KINDS, ROLES, Kind, Role, Traits

TRAIT_TYPES = get_type_hints(Traits)


def kind_named(kind: type[Kind] | str) -> type[Kind]:
    name = kind if isinstance(kind, str) else kind.name
    if name not in KINDS:
        raise BadAdapter(f"There is no kind {name!r} to provide.{_choices(name, KINDS)}")
    return KINDS[name]


def role_named(role: Role[Any, Any] | str) -> Role[Any, Any]:
    if (known := ROLES.get(str(role))) is None:
        raise BadAdapter(f"There is no role {role!r}.{_choices(str(role), ROLES)}")
    return known


def all_traits(role: Role[Any, Any], given: Mapping[str, Any]) -> Traits:
    """The given traits, and the role's others as false or empty."""
    for name, value in given.items():
        if name not in role.traits:
            raise BadAdapter(f"The role {role} has no trait {name!r}.{_choices(name, role.traits)}")
        if not _is_of(value, TRAIT_TYPES[name]):
            wanted = inspect.formatannotation(TRAIT_TYPES[name])
            raise BadAdapter(f"The trait {name} of {role} should be a {wanted}, and is {value!r}.")
    empty: list[Any] = [False, {}, ""]
    unset = {name: next(each for each in empty if _is_of(each, TRAIT_TYPES[name])) for name in role.traits}
    return cast(Traits, {**unset, **given})


def _is_of(value: Any, wanted: Any) -> bool:
    if get_origin(wanted) is Literal:
        return value in get_args(wanted)
    return isinstance(value, get_origin(wanted) or wanted) and isinstance(value, str) == (wanted is str)


def check_operation(function: Callable[..., Any], role: Role[Any, Any], replaces: Any) -> None:
    try:
        inspect.signature(function).bind_partial("loaded", "input", **dict.fromkeys(role.takes))
    except TypeError:
        wanted = ", ".join(["loaded", "input", *role.takes])
        raise BadAdapter(f"As {role}, {function.__name__} must take ({wanted}).") from None
    if replaces and getattr(getattr(replaces, "operation", None), "role", None) is not role:
        raise BadAdapter(f"{function.__name__} replaces {replaces.__name__}, which is no {role} operation.")


def check_provider(function: Callable[..., Any], kind: type[Kind]) -> None:
    """It may have parameters of its own, if they have defaults and look like none of the kind's."""
    for each in list(inspect.signature(function).parameters.values())[2:]:
        needed = each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if each.name not in kind.parameters and (needed or _nearest(each.name, kind.parameters)):
            hint = _choices(each.name, kind.parameters)
            raise BadAdapter(f"A provider of a {kind.name} is given no {each.name!r}.{hint}")


def _nearest(name: str, known: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(name, list(known), 1, 0.75)


def _choices(name: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {each!r}?" for each in _nearest(name, known)) or " See docs/adapters.md."
