"""Changes one value in the text of a JSON object, and leaves every other character as it is."""

import json
import re
from dataclasses import dataclass
from typing import Any

SPACE = re.compile(r"[ \t\r\n]*")


@dataclass(frozen=True)
class Member:
    key: str
    key_span: tuple[int, int]
    value: Any
    value_span: tuple[int, int]


def with_value(text: str, keys: list[str], value: Any) -> str:
    """Objects that the keys lead through are made where they are absent."""
    start, members, rest = _descend(text, keys)
    for key in reversed(rest[1:]):
        value = {key: value}
    written = json.dumps(value, ensure_ascii=False)
    if member := _named(members, rest[0]):
        return text[: member.value_span[0]] + written + text[member.value_span[1] :]
    if not members:
        return f"{text[: start + 1]}{json.dumps(rest[0])}: {written}{text[start + 1 :]}"
    last = members[-1]
    gap = text[len(text[: last.key_span[0]].rstrip()) : last.key_span[0]]  # a line break and an indent
    colon, end = text[last.key_span[1] : last.value_span[0]], last.value_span[1]
    return f"{text[:end]},{gap}{json.dumps(rest[0])}{colon}{written}{text[end:]}"


def with_key(text: str, keys: list[str], name: str) -> str:
    _, members, rest = _descend(text, keys)
    if member := _named(members, rest[0]):
        return text[: member.key_span[0]] + json.dumps(name) + text[member.key_span[1] :]
    return text


def value_at(text: str, keys: list[str]) -> Any:
    _, members, rest = _descend(text, keys)
    member = _named(members, rest[0])
    return member.value if member and not rest[1:] else None


def _descend(text: str, keys: list[str]) -> tuple[int, list[Member], list[str]]:
    """The innermost object on the way: its start, its members, and the keys that are left."""
    members = _members(text, start := _past_space(text, 0))
    while keys[1:] and (member := _named(members, keys[0])) and isinstance(member.value, dict):
        members, keys = _members(text, start := member.value_span[0]), keys[1:]
    return start, members, keys


def _named(members: list[Member], key: str) -> Member | None:
    """Of a key that is there twice, readers take the last."""
    return next((member for member in reversed(members) if member.key == key), None)


def _members(text: str, start: int) -> list[Member]:
    decode, members = json.JSONDecoder().raw_decode, []
    at = _past_space(text, start + 1)
    while text[at] == '"':
        key, key_end = decode(text, at)
        value, end = decode(text, value_start := _past_space(text, _past_space(text, key_end) + 1))
        members.append(Member(key, (at, key_end), value, (value_start, end)))
        at = _past_space(text, end)
        at = _past_space(text, at + 1) if text[at] == "," else at
    return members


def _past_space(text: str, at: int) -> int:
    found = SPACE.match(text, at)
    assert found
    return found.end()
