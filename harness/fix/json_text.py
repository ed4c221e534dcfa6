"""Changes one value in the text of a JSON object, and leaves every other character as it is."""

import json
import re
from dataclasses import dataclass
from typing import Any

JSON_WHITESPACE_PATTERN = re.compile(r"[ \t\r\n]*")


@dataclass(frozen=True)
class JsonMember:
    """A key and its value, with the (start, end) offsets of both in the text."""

    key: str
    key_span: tuple[int, int]
    value: Any
    value_span: tuple[int, int]


def set_json_value(text: str, keys: list[str], value: Any) -> str:
    """Returns the text with `value` at the path `keys`. Missing parent objects are created."""
    start, members, remaining = _deepest_json_object_on_path(text, keys)
    for key in reversed(remaining[1:]):
        value = {key: value}
    key_json, value_json = json.dumps(remaining[0]), json.dumps(value, ensure_ascii=False)
    if member := _find_json_member(members, remaining[0]):
        return text[: member.value_span[0]] + value_json + text[member.value_span[1] :]
    if not members:
        return f"{text[: start + 1]}{key_json}: {value_json}{text[start + 1 :]}"
    # The new member copies the last member's line break, indent and spacing around the colon.
    last = members[-1]
    indent = text[len(text[: last.key_span[0]].rstrip()) : last.key_span[0]]
    colon, end = text[last.key_span[1] : last.value_span[0]], last.value_span[1]
    return f"{text[:end]},{indent}{key_json}{colon}{value_json}{text[end:]}"


def rename_json_key(text: str, keys: list[str], new_name: str) -> str:
    _, members, remaining = _deepest_json_object_on_path(text, keys)
    if member := _find_json_member(members, remaining[0]):
        return text[: member.key_span[0]] + json.dumps(new_name) + text[member.key_span[1] :]
    return text


def get_json_value(text: str, keys: list[str]) -> Any:
    _, members, remaining = _deepest_json_object_on_path(text, keys)
    member = _find_json_member(members, remaining[0])
    return member.value if member and len(remaining) == 1 else None


def _deepest_json_object_on_path(text: str, keys: list[str]) -> tuple[int, list[JsonMember], list[str]]:
    """Follows `keys` as far as objects exist. Returns that object's offset and members, and the keys left."""
    start = _skip_whitespace(text, 0)
    members = _parse_json_object_members(text, start)
    while (
        len(keys) > 1 and (member := _find_json_member(members, keys[0])) and isinstance(member.value, dict)
    ):
        start = member.value_span[0]
        members, keys = _parse_json_object_members(text, start), keys[1:]
    return start, members, keys


def _find_json_member(members: list[JsonMember], key: str) -> JsonMember | None:
    """If a key appears twice, JSON parsers use the last one."""
    return next((member for member in reversed(members) if member.key == key), None)


def _parse_json_object_members(text: str, start: int) -> list[JsonMember]:
    decode, members = json.JSONDecoder().raw_decode, []
    offset = _skip_whitespace(text, start + 1)
    while text[offset] == '"':
        key, key_end = decode(text, offset)
        colon = _skip_whitespace(text, key_end)
        value_start = _skip_whitespace(text, colon + 1)
        value, value_end = decode(text, value_start)
        members.append(JsonMember(key, (offset, key_end), value, (value_start, value_end)))
        offset = _skip_whitespace(text, value_end)
        if text[offset] == ",":
            offset = _skip_whitespace(text, offset + 1)
    return members


def _skip_whitespace(text: str, offset: int) -> int:
    match = JSON_WHITESPACE_PATTERN.match(text, offset)
    assert match
    return match.end()
