"""All that an adapter can offer: the kinds of thing that it loads, their roles, and the roles' traits.

An operation fills a role. `Role[Input, Output]` types it as `function(loaded, input) -> output`.
Workers import this module, so it needs the standard library alone. docs/adapters.md's tables come from it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Literal, TypedDict, TypeVar

if TYPE_CHECKING:
    from llm_conformance.adapters.values import (
        Answer,
        Arrivals,
        Batch,
        BatchHistory,
        Body,
        CacheClass,
        Conversation,
        Ending,
        History,
        LimitedChat,
        Logits,
        Masked,
        Messages,
        Padding,
        Penalty,
        Reply,
        Rows,
        Session,
        Speeches,
    )

Input = TypeVar("Input")
Output = TypeVar("Output")


class Traits(TypedDict, total=False):
    """How one operation differs from the others of its role. What it does not declare is false or empty."""

    default: Annotated[bool, "It is the call with the runtime's default flags"]
    remote: Annotated[bool, "Each call is a request, so sweeps stay packed and time is the wall clock's"]
    parses: Annotated[bool, "A special token's text becomes that token"]
    adds: Annotated[
        Literal[False, "bos", "eos", "both", "declared"],
        "What it adds, where the files' choice is `declared`",
    ]
    refuses_special: Annotated[bool, "It raises on a special token's text"]
    skips: Annotated[bool, "It leaves special tokens out"]
    ends_at_eos: Annotated[bool, "It drops all that follows EOS"]
    slow: Annotated[bool, "The sweep over every id is left to nightly effort"]
    never_flushes: Annotated[bool, "It has no call for the end, so it may hold back half a character"]
    marks_special: Annotated[bool, "It gives a mask of the special tokens too"]
    reads_config: Annotated[bool, "It must find what the model's files name"]
    omits_bos: Annotated[bool, "It may leave BOS out of the text, and add it when it tokenizes"]
    sets_thinking: Annotated[
        bool, "It gives the template a value for `enable_thinking` or `date_string` unasked"
    ]
    own_format: Annotated[bool, "It formats chats by its own code, and not by the model's template"]
    wire_form: Annotated[
        bool, "It takes messages as the OpenAI protocol has them, and not as the template does"
    ]
    options: Annotated[
        Collection[Any], "Options under the runtime's names: the values of each, or whole sets of them"
    ]
    sampling: Annotated[Mapping[str, Any], "The values of each option that changes what is generated"]
    effects: Annotated[Collection[str], "The options that must change an answer's logits or its `passes`"]
    pads_only: Annotated[Collection[str], "The options that change only the padding or its mask"]
    quantizes: Annotated[
        Mapping[str, float], "The options that quantize the cache, each with the error of a median step"
    ]
    recomputes: Annotated[str, "Where it is documented that a cache which cannot go back is given up"]
    per_row: Annotated[bool, "Each row has its own limit and stops"]
    stops_on_runs: Annotated[bool, "A stop may be a run of several ids"]
    drops_stop: Annotated[bool, "The stop token is not among the tokens that it returns"]
    arrivals: Annotated[Collection[str], "Which of `joins`, `cached`, `leaves` and `withdrawn` it takes"]
    ids: Annotated[bool, "Tokens are named by their ids, as in a GGUF"]
    mlx: Annotated[bool, "It reads MLX's quantization"]
    refusals: Annotated[Collection[str], "In any role: the exact messages of the refusals that it documents"]


class Role(Generic[Input, Output]):
    def __init__(self, meaning: str, *traits: str, takes: Sequence[str] = ()) -> None:
        """An operation `takes` these keyword arguments too."""
        self.meaning = meaning
        self.traits = (*traits, "refusals")
        self.takes = takes

    def __set_name__(self, kind: type[Kind], name: str) -> None:
        self.kind, self.name = kind, name

    def __str__(self) -> str:
        return f"{self.kind.name}.{self.name}"


class Kind:
    """Something of a model that a runtime loads. A property asks for it by a parameter of this name."""

    name: ClassVar[str]
    parameters: ClassVar[Mapping[str, str]] = {}  # those that a provider may take, with their meaning
    has_vocabulary: ClassVar[bool] = False  # its ids are those of the model's tokenizer
    runs_model: ClassVar[bool] = False  # so --device and --dtype matter
    is_server: ClassVar[bool] = False  # its crash is a lost connection, and its hang a timeout


class Tokenizer(Kind):
    """The model's tokenizer, with its chat template and stop tokens."""

    name = "tokenizer"
    parameters: ClassVar = {"reloaded": "If true, the tokenizer after it was used, saved and loaded again"}
    has_vocabulary = True

    encode: Role[str, list[int]] = Role(
        "A text's ids", "parses", "adds", "default", "refuses_special", "remote"
    )
    decode: Role[list[int], str] = Role("The text of some ids", "skips", "default", "ends_at_eos", "remote")
    encode_batch: Role[list[str], list[list[int]]] = Role("Each text's ids, with special tokens parsed")
    decode_batch: Role[list[list[int]], list[str]] = Role("Each row's text", "skips")
    encode_padded: Role[Padding, list[Masked]] = Role(
        "Each text's ids and attention mask. `pad` is the id to use if it has no pad",
        "marks_special",
        takes=["pad"],
    )
    offsets: Role[str, list[list[Any]]] = Role(
        "For each token its id, and its start and end in characters. The end is None if it gives none"
    )
    stream: Role[list[int], str] = Role("The streamed pieces, joined", "slow", "never_flushes")
    special_id: Role[str, int | list[int] | None] = Role("The id of a token's text")
    pad_id: Role[object, int | None] = Role("The pad, after any fallback", "reads_config")
    stops_on: Role[int, bool] = Role("Whether generation stops on an id", "reads_config")
    render: Role[Messages, str] = Role("A chat's prompt, as text", "omits_bos", "sets_thinking")
    render_given: Role[Messages, str | dict[str, str]] = Role(
        "The same by a given `template`, or the message with which that is `refused`", takes=["template"]
    )
    chat: Role[Messages, list[int]] = Role("A chat's prompt, as ids", "own_format", "sets_thinking")
    prefill: Role[Messages, str] = Role(
        "The prompt that continues a last answer", "omits_bos", "sets_thinking"
    )
    mask: Role[Messages, Masked] = Role(
        "A chat's ids, with 1 for each that is trained on. A `template` is in place of the model's",
        "own_format",
        takes=["template"],
    )
    truncated: Role[LimitedChat, Masked] = Role(
        "The same, cut on the right to a limit of tokens", "own_format", takes=["template"]
    )
    conversation: Role[Conversation, str] = Role(
        "The prompt of a chat with tools, as text", "omits_bos", "wire_form", "own_format"
    )
    stop_strings: Role[Speeches, list[Ending]] = Role(
        "Where generation with stop strings ends each row", "options"
    )


class ModelConfig(Kind):
    """The model's own config.json, as the runtime has read it. No weights are loaded."""

    name = "config"

    read: Role[str, Any] = Role(
        'The value that it holds for a name such as "rope_theta", or None if it has no such setting'
    )


class Twin(Kind):
    """A model that runs: the tiny twin, or with `--real-weights` the checkpoint."""

    name = "twin"
    parameters: ClassVar = {
        "seed": "Of the weights. Another seed tells a tie from a fault",
        "scale": "Widens the twin, where the usual one depends too little on its prefix",
        "select_all": "If true, each top-k of experts or keys takes them all, so that none can tie",
        "dtype": "In place of `--dtype`, to measure the noise of that",
    }
    runs_model = True

    uncached: Role[list[int], Logits] = Role("One pass with no cache. The first is the other roles' oracle")
    caches: Role[None, list[CacheClass]] = Role("The cache classes, the default first")
    cached: Role[list[list[int]], list[Logits]] = Role("A pass for each chunk, on one cache", takes=["cache"])
    one_pass: Role[list[int], Logits] = Role("One pass on a fresh cache", takes=["cache"])
    history: Role[History, list[Logits]] = Role(
        "A pass for each `extend`, up to the first step that is refused", takes=["cache"]
    )
    rollback: Role[History, list[Logits]] = Role(
        "The same on a default cache that keeps what it needs to undo a part of its last pass"
    )
    batch_history: Role[BatchHistory, list[Logits]] = Role(
        "A pass for each row of an `extend`, and for each `extract`, up to a refused step", takes=["cache"]
    )
    next_logits: Role[list[int], Rows] = Role("The first step of generation, with default options")
    reuse: Role[Session, list[Answer]] = Role(
        "Generation that reuses prefixes, or with `cold` none",
        "options",
        "sampling",
        "effects",
        "recomputes",
        takes=["cold"],
    )
    batch: Role[Batch, list[Answer]] = Role(
        "Generation for all prompts at once, or for each `alone`", "options", "pads_only", takes=["alone"]
    )
    steps: Role[Batch, list[Answer]] = Role(
        "Generation from prompts of one length: an answer for each, or for each of its beams",
        "options",
        "effects",
        "quantizes",
    )
    continuous: Role[Arrivals, list[Answer]] = Role(
        "Generation in a batch that rows join and leave", "options", "arrivals"
    )
    stops: Role[Speeches, list[Ending]] = Role(
        "Where generation ends each row", "options", "per_row", "stops_on_runs", "drops_stop"
    )


class ShortHead(Kind):
    """A tiny model whose embedding has more rows than its head."""

    name = "short_head"
    parameters: ClassVar = {"embedding_rows": "How many ids it reads", "head_rows": "How many it can emit"}
    runs_model = True

    changed_logits: Role[Penalty, list[int]] = Role(
        "The ids whose logits generation changes at its first step",
        "options",
        "effects",
    )


class Server(Kind):
    """An OpenAI-protocol server, with the scripted model. `adapters/shared/client.py` fills its roles."""

    name = "server"
    parameters: ClassVar = {
        "imported": "If true, with its own conversion of the folder in place of our GGUF",
        "parsing": "With a parser for tool calls. It is a `Sample`: an answer as the template spells it",
    }
    has_vocabulary = is_server = True

    chat: Role[Body, Reply] = Role("The answer of /v1/chat/completions", takes=["stream"])
    completions: Role[Body, Reply] = Role("The answer of /v1/completions", takes=["stream"])
    in_turn: Role[list[Body], list[Reply]] = Role("The answers to requests that are sent one after another")
    at_once: Role[list[Body], list[Reply]] = Role("The answers to requests that are sent together")


class Architectures(Kind):
    """For `tiny:all`. Nothing is loaded: the provider runs in the worker, and returns the model types."""

    name = "architectures"


class Files(Kind):
    """The path of the model's folder or GGUF. Only the `files` runtime has it."""

    name = "files"
    parameters: ClassVar = {
        "gguf": "If true, the user's GGUF and not the folder",
        "base": "If true, the model that `--base` names",
        "assembled": "If true, a folder with its tokenizer as tokenizer.json or tokenizer.model",
    }

    setting: Role[str, Any] = Role(
        'The value at a place, such as "config.json: eos_token_id", or under a GGUF\'s key', "ids"
    )
    ids: Role[list[str], list[Any]] = Role("The values at several places, in one list")
    id_at: Role[str, Any] = Role("A setting, with a token's text turned into its id")
    stated: Role[str, Any] = Role('A value such as "rope_theta", however the config or the GGUF spells it')
    respelled: Role[str, dict[str, Any]] = Role("The values that a config has only in `rope_parameters`")
    saved: Role[list[str], list[str]] = Role("The folder's files whose names match one of these patterns")
    encoding: Role[str, str] = Role("The encoding in which a file was saved")
    value_type: Role[str, str] = Role("The type in which a GGUF stores a key")
    length: Role[str, int] = Role("The length of a GGUF's list")

    template: Role[str, Any] = Role("The chat template that is saved at a place")
    render: Role[Messages, str] = Role("The prompt that a given template makes")
    chat: Role[Messages, str | None] = Role("The prompt that a saved template makes")
    conversation: Role[Conversation, str] = Role("The same of a chat with tools and switches")
    variables: Role[str, list[str]] = Role("The variables that a given template reads")
    turns: Role[Messages, list[str]] = Role("The prompt before the last answer, and the one after it")
    unknown: Role[str, list[str]] = Role("The markers in a prompt that are no tokens")

    token_id: Role[str, int | None] = Role("A token's id")
    token_type: Role[int, str] = Role("A token's type in a GGUF")
    listed: Role[str, list[str]] = Role("The added tokens that are listed at a place")
    listed_as: Role[str, Any] = Role("A field of an added token in one such list")
    unlisted: Role[str, list[str]] = Role("The tokens that a setting names and that have no id")
    last_id: Role[object, int] = Role("The highest id")
    shared_ids: Role[object, list[Any]] = Role("The first id that two texts have, and those texts")
    repeated: Role[str, list[Any]] = Role("The first text that has two ids, and those ids")
    merges: Role[object, int | None] = Role("How many merges tokenizer.json has")
    difference: Role[object, dict[str, Any] | None] = Role(
        "Where two copies of a tokenizer's list first differ"
    )
    encode: Role[str, list[int]] = Role("The ids that tokenizer.json gives")
    encode_all: Role[list[str], list[list[int]]] = Role("The same for several texts")
    sentencepiece_encode: Role[str, list[int]] = Role("The ids that the SentencePiece file gives")
    tekken_encode: Role[str, list[int]] = Role("The ids that tekken.json gives")
    piece: Role[int, str | None] = Role("An id's token, as the vocabulary spells it")
    round_trip: Role[str, str] = Role("A text, encoded and decoded by tokenizer.json")
    count: Role[list[str], int] = Role("How often a token is matched between two texts")
    frame: Role[str, list[int]] = Role('The ids that are put "before" or "after" each text')
    split: Role[str, list[str]] = Role("The pieces into which the pre-tokenizer cuts a text")
    cut: Role[int, dict[str, Any]] = Role("Those of a sample of tokens that the pre-tokenizer cuts")

    shape: Role[str, list[int] | None] = Role("A stored tensor's shape")
    implied: Role[str, list[int]] = Role("The shape that the config implies for a tensor")
    names: Role[str, list[str]] = Role("The tensors whose names match a pattern")
    absent: Role[object, list[str]] = Role("The shards or parts that are not there")
    unindexed: Role[object, list[str]] = Role("Tensors that are not in the file where the index has them")
    stale: Role[object, list[str]] = Role("Weight files that would not be loaded")
    head: Role[str, str | None] = Role("Where the loaded model's head comes from")
    packing: Role[object, dict[str, bool]] = Role(
        "Whether the weights are said to be quantized, and whether they are"
    )
    rows: Role[Sequence[int], Any] = Role("Rows of a stored matrix, as float32", "mlx")
    not_finite: Role[list[Any], list[int]] = Role("The rows of a span that hold NaN or infinity")
    zero: Role[list[Any], list[int]] = Role("The rows of a span that are all zeros")
    any_nonzero: Role[list[list[Any]], bool] = Role("Whether any of these spans holds anything but zeros")
    apart: Role[list[str], float] = Role("How far a stored head is from the embedding to which it is tied")
    blank: Role[str, float] = Role("The usual norm of a matrix's rows")
    moved: Role[int, bool] = Role("Whether a row differs from the base's by more than rounding")
    row_state: Role[int, str] = Role('Whether a row is "trained", or else what it looks like')


KINDS = {kind.name: kind for kind in Kind.__subclasses__()}
ROLES = {str(role): role for kind in KINDS.values() for role in vars(kind).values() if isinstance(role, Role)}
