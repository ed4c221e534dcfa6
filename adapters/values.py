"""Types of the inputs and outputs of operations. They are only annotations: values travel as JSON."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    from typing import NotRequired

    import numpy
    from numpy.typing import NDArray

    Logits = NDArray[numpy.floating[Any]]  # one row per token, or only the last token's row
    # Logits or log probabilities, one row per token. A row is empty if the runtime does not report it.
    Rows = Logits | list[Any]

Messages = list[dict[str, str]]
# A sequence of operations on one cache, as [step, value] pairs:
#   ["extend", ids], ["trim", count], ["reset", null], ["save", null], ["load", null]
#   ["fork", null]      copy the cache, and continue with the copy
#   ["switch", null]    continue with the forked cache that has waited longest
History = list[list[Any]]
# A sequence of operations on a KV cache that holds a batch of rows, as [operation, value] pairs:
#   ["extend", ids per row], ["select", rows], ["reorder", rows], ["repeat", times], ["trim", count]
#   ["merge", chunks per new row]    prefill a cache for each new row, and add these to the batch
#   ["extract", [row, ids]]          feed ids to a copy of one row; the row also stays in the batch
BatchHistory = list[list[Any]]


class CacheClass(TypedDict):
    """A kind of KV cache that a runtime has."""

    name: str
    steps: NotRequired[list[str]]  # the History steps that it supports, besides "extend"
    batch_steps: NotRequired[list[str]]  # the BatchHistory steps that it supports, besides "extend"
    offered: NotRequired[bool]  # false if the runtime has this class, but not for this model
    tolerance: NotRequired[float]  # the largest logit error that is not a fault
    max_tokens: NotRequired[int]
    quantized: NotRequired[bool]
    holds_first: NotRequired[list[int]]  # warm-up token ids fed to every new cache before any test input


class SessionRequest(TypedDict):
    """One prompt in a Session. It may continue an earlier request."""

    after: NotRequired[int]  # start from the prompt and completion of the request with this index
    drop: NotRequired[int]  # remove this many tokens from the end
    add: list[int]  # then append these tokens


class Session(TypedDict):
    """Consecutive generation requests, which may reuse each other's cache."""

    requests: list[SessionRequest]
    generate: int  # new tokens per request
    options: dict[str, Any]  # must not change the output, so the uncached run omits them
    sampling: dict[str, Any]  # changes the output, so the uncached run uses it too


class Batch(TypedDict):
    prompts: list[list[int]]
    generate: int  # new tokens per prompt
    options: dict[str, Any]


class ContinuousBatchRequest(TypedDict):
    prompt: list[int]
    generate: int  # new tokens
    joins: NotRequired[int]  # the batch step at which it is submitted
    cached: NotRequired[int]  # it comes with a cache of this many of its prompt's tokens
    leaves: NotRequired[int]  # it is cancelled after generating this many tokens
    withdrawn: NotRequired[int]  # it is cancelled before any output: while queued (1) or during prefill (2)
    # Its own options, which override the batch's: `repetition_penalty`, `temperature`, `top_k`, `top_p`, and
    #   rank: 2          always pick the second most likely token
    #   stop_below: 30   every id below 30 is a stop token
    #   segment: 2       submit the prompt in segments of two tokens
    #   streaming: 1     return its tokens as they are generated
    options: NotRequired[dict[str, Any]]


class Arrivals(TypedDict):
    """The requests that join and leave a continuous batch."""

    rows: list[ContinuousBatchRequest]
    options: dict[str, Any]


class ForcedRow(TypedDict):
    """A batch row whose generated ids are forced, to test where generation stops."""

    prompt: list[int]  # its first id is unique in the batch, and identifies the row
    says: list[int]  # the ids to force; the last one then repeats forever
    limit: int  # maximum number of new tokens
    stops: list[list[int]]  # stop sequences; each is a single id if the runtime has only stop tokens


class Speeches(TypedDict):
    """A batch of rows whose generated ids are forced."""

    rows: list[ForcedRow]
    stop_strings: NotRequired[list[str]]
    only_used_tokens: NotRequired[bool]  # to save time, the vocabulary may be cut down to the ids in `rows`
    options: dict[str, Any]


class Ending(TypedDict):
    """What a forced row generated before it was stopped."""

    tokens: list[int]  # without padding
    finish_reason: NotRequired[str]


class BeamSearch(TypedDict):
    prompts: list[list[int]]
    generate: int  # maximum number of new tokens
    stops: list[int]  # stop tokens
    options: dict[str, Any]


class Beam(TypedDict):
    tokens: list[int]  # without padding
    score: float  # after the length penalty
    logprob: float  # the sum over its tokens


class AttentionSteps(TypedDict):
    """Passes of one attention layer. suites/model/attention.py defines what the options mean."""

    steps: BatchHistory  # only "extend" and "reorder". Id 0 is left padding
    options: dict[str, Any]


class StoredPrompts(TypedDict):
    """Prompts whose KV caches are put in a store in this order, and prompts that are then looked up."""

    stored: list[list[int]]
    limit: int  # the store has room for this many caches
    prompts: list[list[int]]
    options: dict[str, Any]  # with `recurrent`, the caches cannot be trimmed


class Lookups(TypedDict):
    sizes: list[float]  # the number of stored caches, according to each of the store's counters
    found: list[list[list[int]]]  # for each prompt: the ids in the cache that it got, and the ids left to run


class Penalty(TypedDict):
    """A prompt, with generation options such as a repetition penalty."""

    prompt: list[int]
    options: dict[str, Any]


# A neutral request: a chat-completions or completions body, without `model`. It may have these keys too:
# - `protocol`: in a list of requests, the protocol to send it in, if its form does not imply that.
# - `hangs_up`: in a list of requests, the client disconnects early.
# - `may_refuse`: a 4xx status is a reply, not an error.
# - `shows_reasoning`: ask for the reasoning, in a protocol that leaves it out by default.
# - `searches_context`: it does not count towards a real model's budget.
# - `native`: fields to add to the protocol's own body as they are.
Body = dict[str, Any]


TopIds = list[list[list[Any]]]  # for each step, [id, log probability] pairs, the most likely first


class Continuation(TypedDict):
    prompt: list[int]
    answer: list[int]


class PortCase(TypedDict):
    change: dict[str, Any]  # to the config from which transformers builds the model
    # The change that config.json shows, in the form of published checkpoints. None keeps the files as saved.
    declared: dict[str, Any] | None
    tokens: list[int]


class Padding(TypedDict):
    """Texts to encode as a padded batch."""

    texts: list[str]
    special: bool  # add_special_tokens
    side: str  # padding side: "left" or "right"
    length: NotRequired[int]  # pad to this length instead of the longest row's
    multiple: NotRequired[int]  # pad_to_multiple_of
    truncate: NotRequired[str]  # the side on which rows are truncated to `length`


class Masked(TypedDict):
    """Token ids with an attention mask or a loss mask."""

    ids: list[int]
    mask: list[int]
    special: NotRequired[list[int]]  # special_tokens_mask: 1 for padding and added special tokens


# Keyword arguments for a Hugging Face tokenizer, and for its `apply_chat_template`. Both may also have the
# tokenizer's `truncation_side`. A result made of arrays is returned as lists, under the key "arrays".
EncodeCall = dict[str, Any]
ChatCall = dict[str, Any]


class StreamState(TypedDict):
    before_flush: str  # the pieces that were emitted before the stream was ended
    streamed: str  # all pieces
    text: str  # the decoder's own record of the text
    ids: list[int]  # and of the ids


class LimitedChat(TypedDict):
    messages: Messages
    limit: int  # maximum number of tokens


class Conversation(TypedDict):
    """A chat with tools."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    switches: dict[str, Any]  # template variables, such as enable_thinking


class Sample(TypedDict):
    """An example of model output with one tool call. Providers use it to choose a tool-call parser."""

    tools: list[dict[str, Any]]
    text: str  # as the chat template renders it
    call: dict[str, Any]  # the call's name and arguments
    has_tokens: bool  # the marker that opens a call is a single token, as in models trained on this format


class Reply(TypedDict):
    """A server's parsed response."""

    text: str
    reasoning: str
    calls: list[dict[str, Any]]  # tool calls, each with the id, type, name and arguments that the server sent
    ids: list[int] | None  # the generated ids, if the server reports them
    events: int  # number of streamed events
    choices: int  # all other fields describe the first
    finish_reason: Any  # this and `usage` are in the terms of chat completions
    stop_string: str | None  # the one that ended the response, if the protocol reports it
    usage: Any
    logprobs: list[dict[str, Any]] | None  # for each token: `token`, `logprob`, `bytes` and `top`
    refused: str | None  # the server's error, for a request with `may_refuse`
    raw: NotRequired[dict[str, Any]]  # the response as it was received
    flaws: list[str]  # protocol violations that did not prevent parsing


class Answer(TypedDict):
    """The result of generating from one prompt."""

    tokens: list[int]  # greedy, unless an option turns sampling on
    logits: Rows
    prompt: NotRequired[list[int]]  # present in every role except `batch`
    logprobs: NotRequired[list[float]]  # the log probability that the runtime reports for each token
    barred: NotRequired[list[int]]  # ids that the runtime was told never to generate
    score: NotRequired[float]  # in beam search: the sum of `logprobs`
    reused: NotRequired[int]  # in a Session: how many prompt tokens came from the cache
    passes: NotRequired[Any]  # any record of the work done, such as the size of each forward pass
    renormalized: NotRequired[bool]  # `logprobs` are those after `temperature`, `top_k` and `top_p`
    fed: NotRequired[list[list[int]]]  # the input ids of each forward pass, with any drafted tokens
    prompt_counts: NotRequired[dict[str, int]]  # what the runtime reports as the prompt's length, by name
    token_counts: NotRequired[dict[str, int]]  # the same for the number of generated tokens
