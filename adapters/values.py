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

Messages = list[dict[str, str]]
# [step, value] pairs: ["extend", ids], ["trim", count], and "reset", "fork", "switch", "save" and "load"
# with null. A fork goes on with the copy, and a switch turns to the cache that has waited longest.
History = list[list[Any]]
# The same for a cache of several rows: ["extend", ids for each row], ["merge", chunks for each new row],
# ["select" or "reorder", rows], ["repeat", times], ["trim", count] and ["extract", [row, ids]]. A merge warms
# a cache for each new row, and adds them to the batch. An extracted row is fed alone, and stays in the batch.
BatchHistory = list[list[Any]]


class CacheClass(TypedDict):
    name: str
    steps: NotRequired[list[str]]  # those of a History that it takes, besides "extend"
    batch_steps: NotRequired[list[str]]  # those of a BatchHistory, likewise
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


class Arrival(TypedDict):
    """A request to a running batch."""

    prompt: list[int]
    generate: int
    joins: NotRequired[int]  # after so many steps of the batch
    cached: NotRequired[int]  # it brings a cache of so many of its prompt's tokens
    leaves: NotRequired[int]  # it is cancelled once it has so many tokens
    withdrawn: NotRequired[int]  # no answer: it is cancelled while it waits (1) or is prefilled (2)


class Arrivals(TypedDict):
    rows: list[Arrival]
    options: dict[str, Any]


class Speech(TypedDict):
    """A row that is made to say these ids, and then the last of them again and again."""

    prompt: list[int]  # no two rows' begin alike
    says: list[int]
    limit: int
    stops: list[list[int]]  # runs of ids. Where the runtime has only stop tokens, each run is one


class Speeches(TypedDict):
    rows: list[Speech]
    stop_strings: NotRequired[list[str]]
    options: dict[str, Any]


class Ending(TypedDict):
    tokens: list[int]  # without padding
    finish_reason: NotRequired[str]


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
    special: NotRequired[list[int]]  # in a padded row: 1 for each token that the text did not give


class LimitedChat(TypedDict):
    messages: Messages
    limit: int  # of tokens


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
    tokens: list[int]  # by greedy choice, unless an option says otherwise
    logits: Rows
    prompt: NotRequired[list[int]]  # in all roles but `batch`
    logprobs: NotRequired[list[float]]  # those that it reports for the tokens
    barred: NotRequired[list[int]]  # ids that it was told never to choose
    score: NotRequired[float]  # of a beam: the sum of those
    reused: NotRequired[int]  # in a Session: how many of the prompt's tokens came from the cache
    passes: NotRequired[Any]  # any record of the work that was done, such as the size of each forward pass
