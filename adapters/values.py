"""The shapes of what operations take and return. They are for annotations: on the wire all is JSON."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    from typing import NotRequired

    import numpy
    from numpy.typing import NDArray

    Logits = NDArray[numpy.floating[Any]]  # a row for each token, or for the last one alone
    # Logits or log probabilities, a row for each token. A row is empty where the runtime reports none.
    Rows = Logits | list[Any]

Config = dict[str, Any]
Messages = list[dict[str, str]]
# [step, value] pairs: ["extend", ids], ["trim", count], and "reset", "fork", "switch", "save" and "load"
# with null. A fork goes on with the copy, and a switch turns to the cache that has waited longest.
History = list[list[Any]]


class CacheClass(TypedDict):
    name: str
    steps: NotRequired[list[str]]  # those of a History that it takes, besides "extend"
    offered: NotRequired[bool]  # false: the runtime has the class, but not for this model
    tolerance: NotRequired[float]
    max_tokens: NotRequired[int]
    quantized: NotRequired[bool]
    holds_first: NotRequired[list[int]]  # the tokens that a fresh one is given before any input


class Request(TypedDict):
    """A prompt: that of the request `after` with its completion, less `drop` tokens, and then `add`."""

    after: NotRequired[int]
    drop: NotRequired[int]
    add: list[int]


class Session(TypedDict):
    requests: list[Request]
    generate: int  # tokens for each request
    options: dict[str, Any]  # must change nothing, so the cold run has none
    sampling: dict[str, Any]  # changes what is generated, so the cold run has it too


class Batch(TypedDict):
    prompts: list[list[int]]
    generate: int
    options: dict[str, Any]


class Penalty(TypedDict):
    prompt: list[int]
    options: dict[str, Any]


# A request of the OpenAI protocol, without its `model`. Among several, one with `hangs_up` is not waited for.
Body = dict[str, Any]


class Padding(TypedDict):
    texts: list[str]
    special: bool  # whether special tokens are added, as by default
    side: str  # of the padding: "left" or "right"
    length: NotRequired[int]  # to pad to, in place of the longest row's
    multiple: NotRequired[int]  # the padded length is rounded up to one of this
    truncate: NotRequired[str]  # the side on which rows are cut to `length`


class Masked(TypedDict):
    ids: list[int]
    mask: list[int]


class Conversation(TypedDict):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    switches: dict[str, Any]  # variables of the template, such as enable_thinking


class Sample(TypedDict):
    """An answer with one call, by which a provider can tell whether a parser fits the template."""

    tools: list[dict[str, Any]]
    text: str
    call: dict[str, Any]  # its name and arguments
    has_tokens: bool  # the marker that opens a call is a token, as in the format's own models


class Reply(TypedDict):
    text: str
    reasoning: str
    calls: list[dict[str, Any]]  # each with its id, type, name and arguments, as the server gave them
    ids: list[int] | None  # those that the model emitted, where the server shows them
    events: int
    finish_reason: Any
    usage: Any
    flaws: list[str]  # where it departs from the protocol, and can still be read


class Answer(TypedDict):
    tokens: list[int]  # by greedy choice
    logits: Rows
    prompt: NotRequired[list[int]]  # in a Session, as is `reused`
    reused: NotRequired[int]  # how many of the prompt's tokens came from the cache
    passes: NotRequired[Any]  # any record of the work that was done, such as the size of each forward pass
