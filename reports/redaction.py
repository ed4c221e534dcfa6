"""Takes API keys and the user's absolute paths out of what a run prints or writes."""

import base64
import hashlib
import html
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from llm_conformance.reports.formats import is_folder

RedactedValue = TypeVar("RedactedValue")

# A message may have been cut in the middle of a key, so this many consecutive characters of one are enough.
MIN_API_KEY_FRAGMENT_LENGTH = 8
# A key such as "sk-no-key-required" shares a word with ordinary text, which must stay as it is.
ORDINARY_WORD_PATTERN = re.compile(r"[a-z]{1,11}|[A-Z]{1,11}|[0-9]{1,11}")
# One character, as JSON, repr, a regular expression, a URL or HTML writes it, however often that was applied.
ESCAPED_CHARACTER_PATTERN = re.compile(
    r"(?:\\|%(?:25)*5[Cc])+(?:(?:u00|x)(?P<escape>[0-7][0-9A-Fa-f]))?"
    r"|%(?:25)*(?P<percent>[0-7][0-9A-Fa-f])"
    r"|&(?:amp;)*(?P<entity>#?\w{1,8};)"
)
PLAIN_OR_ESCAPED_CHARACTER_PATTERN = re.compile(rf"{ESCAPED_CHARACTER_PATTERN.pattern}|(?s:.)")

PATH_START, PATH_END = r"(?:(?<![\w.~-])|(?<=\\[nt]))", r"(?![\w-]|\.\w)"
ABSOLUTE_PATH_PATTERN = re.compile(rf"{PATH_START}(?<!:/)(?:/[\w.@+=~-]*[\w]){{2,}}")
# These say nothing about the user, and a model's text may well hold them.
SYSTEM_FOLDERS = ("bin", "dev", "etc", "lib", "proc", "sys", "usr")


def redact_api_keys(value: RedactedValue, keys: Mapping[str, str]) -> RedactedValue:
    """Replaces each API key with the name of its environment variable. `keys` maps the names to the keys."""
    for variable, key in keys.items():
        value = _map_nested_strings(value, _make_api_key_redactor(key, f"${variable}"))
    return value


@cache
def _make_api_key_redactor(key: str, label: str) -> Callable[[str], str]:
    plain_key = _unescape_text(key)
    size = min(MIN_API_KEY_FRAGMENT_LENGTH, len(plain_key))
    forms = [plain_key]
    if (
        size == MIN_API_KEY_FRAGMENT_LENGTH
    ):  # the raw key differs from `plain_key` if a part of it looks encoded
        forms += [key.replace("\\", ""), os.fsencode(key).hex(), *_base64_forms_of_api_key(os.fsencode(key))]
        forms.append(re.sub(r"\d+", "d+", plain_key))  # as the pattern of a suggested ledger entry has it
    fragments = {form[start : start + size] for form in forms for start in range(len(form) - size + 1)}
    finder = re.compile(f"(?=(?:{'|'.join(map(re.escape, fragments))}))")

    def remove(text: str) -> str:
        plain = _unescape_text(text)
        runs: list[list[int]] = []
        for found in finder.finditer(plain):
            if runs and found.start() <= runs[-1][1]:
                runs[-1][1] = found.start() + size
            else:
                runs.append([found.start(), found.start() + size])
        if not runs:
            return text
        # Where each character of `plain` is in `text`.
        spans = [
            found.span()
            for found in PLAIN_OR_ESCAPED_CHARACTER_PATTERN.finditer(text)
            for _ in _unescape_text(found[0])
        ]
        for start, end in reversed(runs):
            is_whole_key = plain[start:end] == plain_key and size == MIN_API_KEY_FRAGMENT_LENGTH
            if is_whole_key or not ORDINARY_WORD_PATTERN.fullmatch(plain[start:end]):
                text = text[: spans[start][0]] + label + text[spans[end - 1][1] :]
        return text

    # A shorter key is only a placeholder, for a server that needs none.
    return remove if size >= 4 else str


def _unescape_text(text: str) -> str:
    """Backslashes are dropped, since each further layer of escaping adds some."""

    def decode(found: re.Match[str]) -> str:
        if code := found["escape"] or found["percent"]:
            return chr(int(code, 16)).strip("\\")
        return html.unescape(f"&{found['entity']}").strip("\\") if found["entity"] else ""

    return ESCAPED_CHARACTER_PATTERN.sub(decode, text)


def _base64_forms_of_api_key(key: bytes) -> list[str]:
    """A key has three base64 forms, depending on how many bytes precede it."""
    return [base64.b64encode(key[start:]).decode().rstrip("=") for start in range(3)]


def anonymized_path_name(name: str) -> str:
    """An absolute path as ".../DIGEST/NAME", and any other name as it is.

    The digest is that of the parent folder. So two models keep different names, and one model keeps its name
    from run to run, which baselines, `diff` and `report` rely on.
    """
    path = Path(name)
    if not path.is_absolute() or len(path.parts) <= 2:
        return name
    digest = hashlib.sha256(str(path.parent).encode(errors="backslashreplace")).hexdigest()[:8]
    return f".../{digest}/{path.name}"


def redact_local_paths(value: RedactedValue, labels: Mapping[str, str]) -> RedactedValue:
    """Replaces each path in `labels` with its label, and any other local path with its public name."""
    longest_first = sorted(labels, key=len, reverse=True)
    known = re.compile(f"{PATH_START}(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'}){PATH_END}")

    def remove(text: str) -> str:
        if "/" not in text:
            return text
        text = known.sub(lambda found: labels[found[0]], text)
        return ABSOLUTE_PATH_PATTERN.sub(
            lambda found: anonymized_path_name(found[0]) if _is_local_path(found[0]) else found[0], text
        )

    # An input was generated, so it holds no path of the user's, and it must replay as it is.
    return _map_nested_strings(value, remove, keep="input")


def _is_local_path(path: str) -> bool:
    """Whether this is a file path of the user's, and not a route such as /v1/chat/completions."""
    _, top, second, *_ = path.split("/")
    return top in ("home", "Users") or (top not in SYSTEM_FOLDERS and is_folder(f"/{top}/{second}"))


def _map_nested_strings(value: Any, change: Callable[[str], str], keep: str = "") -> Any:
    """A copy in which every text is changed, except under a dataclass's field that is named `keep`."""
    if type(value) is str:
        return change(value)
    if isinstance(value, dict):
        return {
            _map_nested_strings(key, change): _map_nested_strings(each, change, keep)
            for key, each in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(_map_nested_strings(each, change, keep) for each in value)
    if is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in fields(value) if field.name != keep]
        return replace(
            value, **{name: _map_nested_strings(getattr(value, name), change, keep) for name in names}
        )
    return value
