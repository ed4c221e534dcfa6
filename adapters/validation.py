"""Checks an adapter against roles.py on import, so that a typo is not mistaken for a missing feature."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, cast, get_args, get_origin, get_type_hints

from llm_conformance.adapters.errors import BadAdapter
from llm_conformance.adapters.roles import KINDS, ROLES, Kind, Role, Traits

OPERATION_TRAIT_TYPES = get_type_hints(Traits)


def look_up_loadable_kind(kind: type[Kind] | str) -> type[Kind]:
    name = kind if isinstance(kind, str) else kind.name
    if name not in KINDS:
        raise BadAdapter(
            f"@provides was given the unknown kind {name!r}, which is not something that an adapter can "
            f"load.{_did_you_mean_hint(name, KINDS)}"
        )
    return KINDS[name]


def look_up_operation_role(role: Role[Any, Any] | str) -> Role[Any, Any]:
    if (known := ROLES.get(str(role))) is None:
        raise BadAdapter(
            f"@operation was given the unknown role {role!r}, which is not a task that an adapter can "
            f"implement.{_did_you_mean_hint(str(role), ROLES)}"
        )
    return known


def traits_with_defaults(role: Role[Any, Any], given: Mapping[str, Any]) -> Traits:
    """Validate the given traits, and fill in the role's other traits as false or empty."""
    for name, value in given.items():
        if name not in role.traits:
            raise BadAdapter(f"The role {role} has no trait {name!r}.{_did_you_mean_hint(name, role.traits)}")
        if not _value_has_trait_type(value, OPERATION_TRAIT_TYPES[name]):
            type_name = inspect.formatannotation(OPERATION_TRAIT_TYPES[name])
            raise BadAdapter(
                f"In the @operation decorator, the trait {name} of {role} must have the type {type_name}, "
                f"but is {value!r}."
            )
    defaults = {name: _default_for_trait_type(OPERATION_TRAIT_TYPES[name]) for name in role.traits}
    return cast(Traits, {**defaults, **given})


def _default_for_trait_type(trait_type: Any) -> Any:
    candidates: list[Any] = [False, {}, ""]
    return next(value for value in candidates if _value_has_trait_type(value, trait_type))


def _value_has_trait_type(value: Any, trait_type: Any) -> bool:
    if get_origin(trait_type) is Literal:
        return value in get_args(trait_type)
    # A string is technically a Collection[str], but it is never what a collection trait means.
    return isinstance(value, get_origin(trait_type) or trait_type) and isinstance(value, str) == (
        trait_type is str
    )


def validate_operation_signature(function: Callable[..., Any], role: Role[Any, Any], replaces: Any) -> None:
    try:
        inspect.signature(function).bind_partial("loaded", "input", **dict.fromkeys(role.takes))
    except TypeError:
        parameters = ", ".join(["loaded", "input", *role.takes])
        raise BadAdapter(
            f"To implement {role}, {function.__name__} must take ({parameters}) as parameters."
        ) from None
    if replaces and getattr(getattr(replaces, "operation", None), "role", None) is not role:
        raise BadAdapter(
            f"{function.__name__} replaces {replaces.__name__}, which is not a {role} operation."
        )


def validate_provider_signature(function: Callable[..., Any], kind: type[Kind]) -> None:
    """A provider may have extra parameters if they are optional, and do not look like typos of the kind's."""
    for parameter in list(inspect.signature(function).parameters.values())[2:]:
        if parameter.name in kind.parameters:
            continue
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        required = parameter.default is parameter.empty and not variadic
        if required or _most_similar_name(parameter.name, kind.parameters):
            hint = _did_you_mean_hint(parameter.name, kind.parameters)
            raise BadAdapter(
                f"The @provides function that loads a {kind.name} is never passed a parameter "
                f"{parameter.name!r}.{hint}"
            )


def _most_similar_name(name: str, known: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(name, list(known), n=1, cutoff=0.75)
    return matches[0] if matches else None


def _did_you_mean_hint(name: str, known: Iterable[str]) -> str:
    match = _most_similar_name(name, known)
    return f" Did you mean {match!r}?" if match else " See docs/adapters.md."
