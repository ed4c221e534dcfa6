"""Everything that an adapter can offer: the kinds of object that it loads, their roles, and role traits.

An operation implements a role. `Role[Input, Output]` gives it the type `function(loaded, input) -> output`.
The tables in docs/adapters.md are generated from this module. Workers import it, so it may use only the
standard library.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Literal, TypedDict, TypeVar

if TYPE_CHECKING:
    from llm_conformance.adapters.values import (
        Answer,
        Arrivals,
        AttentionSteps,
        Batch,
        BatchHistory,
        Beam,
        BeamSearch,
        Body,
        CacheClass,
        ChatCall,
        Continuation,
        Conversation,
        EncodeCall,
        Ending,
        History,
        LimitedChat,
        Logits,
        Lookups,
        Masked,
        Messages,
        Padding,
        Penalty,
        PortCase,
        Reply,
        Rows,
        Session,
        Speeches,
        StoredPrompts,
        StreamState,
        TopIds,
    )

Input = TypeVar("Input")
Output = TypeVar("Output")


class Traits(TypedDict, total=False):
    """Traits distinguish the operations of one role. An undeclared trait is false or empty."""

    default: Annotated[bool, "Uses the runtime's default flags"]
    remote: Annotated[
        bool, "Each call is an HTTP request, so sweeps batch their inputs and timings are wall-clock"
    ]
    parses: Annotated[bool, "Parses special tokens in text"]
    adds: Annotated[
        Literal[False, "bos", "eos", "both", "declared"],
        "Special tokens added; `declared` follows the model's files",
    ]
    refuses_special: Annotated[bool, "Raises on special tokens in text"]
    skips: Annotated[bool, "Skips special tokens"]
    ends_at_eos: Annotated[bool, "Drops everything after EOS"]
    slow: Annotated[bool, "Only nightly effort sweeps every id"]
    never_flushes: Annotated[bool, "Has no flush call, so may withhold an incomplete character"]
    marks_special: Annotated[bool, "Also returns a special-tokens mask"]
    omits: Annotated[Collection[str], "Arguments that it does not take"]
    ids_only: Annotated[bool, "Takes one text or pair, and returns only `input_ids`"]
    markers: Annotated[Mapping[str, int], "Special tokens that it adds to each message, by role"]
    reads_config: Annotated[bool, "Must match the model's config files"]
    omits_bos: Annotated[bool, "May omit BOS from the text and add it when tokenizing"]
    sets_thinking: Annotated[bool, "Sets `enable_thinking` or `date_string` by default"]
    own_format: Annotated[bool, "Formats chats in code, without the model's template"]
    wire_form: Annotated[bool, "Takes OpenAI-format messages"]
    options: Annotated[Collection[Any], "Runtime options to try: values per option, or whole combinations"]
    sampling: Annotated[Mapping[str, Any], "Values of options that change the output"]
    effects: Annotated[Collection[str], "Options that must change the logits or `passes`"]
    pads_only: Annotated[Collection[str], "Options that change only padding or its mask"]
    quantizes: Annotated[
        Mapping[str, float], "Cache-quantizing options, with their allowed median logit error"
    ]
    recomputes: Annotated[str, "Where the runtime documents discarding a cache that cannot be trimmed"]
    per_row: Annotated[bool, "Each row has its own token limit and stops"]
    stops_on_runs: Annotated[bool, "Supports multi-token stop sequences"]
    drops_stop: Annotated[bool, "Omits the stop token from its output"]
    arrivals: Annotated[Collection[str], "Which of `joins`, `cached`, `leaves` and `withdrawn` it supports"]
    row_options: Annotated[Mapping[str, Any], "Values of the options that each request can set for itself"]
    plain_only: Annotated[bool, "Runs only on a plain twin"]
    ids: Annotated[bool, "Settings give tokens by id, as in a GGUF"]
    mlx: Annotated[bool, "Reads MLX-quantized weights"]
    refusals: Annotated[Collection[str], "Any role: exact messages of documented refusals"]


class Role(Generic[Input, Output]):
    def __init__(self, meaning: str, *traits: str, takes: Sequence[str] = ()) -> None:
        """`takes` lists the keyword arguments that the role's operations must also accept."""
        self.meaning = meaning
        self.traits = (*traits, "refusals")
        self.takes = takes

    def __set_name__(self, kind: type[Kind], name: str) -> None:
        self.kind, self.name = kind, name

    def __str__(self) -> str:
        return f"{self.kind.name}.{self.name}"


class Kind:
    """A part of a model that a runtime loads. A property requests it with a parameter called `name`."""

    name: ClassVar[str]
    parameters: ClassVar[
        Mapping[str, str]
    ] = {}  # the parameters that a provider may take, with their meanings
    has_vocabulary: ClassVar[bool] = False  # it uses the token ids of the model's tokenizer
    runs_model: ClassVar[bool] = False  # --device and --dtype apply to it
    is_server: ClassVar[bool] = False  # a lost connection counts as a crash, and a timeout as a hang


class Tokenizer(Kind):
    """The model's tokenizer, with its chat template and stop tokens."""

    name = "tokenizer"
    parameters: ClassVar = {
        "reloaded": "Use, save and reload the tokenizer first",
        "minimal": "Use the smallest vocabulary possible, to shorten an exception's repro script",
    }
    has_vocabulary = True

    encode: Role[str, list[int]] = Role("Token ids", "parses", "adds", "default", "refuses_special", "remote")
    decode: Role[list[int], str] = Role("Decoded text", "skips", "default", "ends_at_eos", "remote")
    encode_batch: Role[list[str], list[list[int]]] = Role("Ids per text, parsing special tokens")
    decode_batch: Role[list[list[int]], list[str]] = Role("Text per row", "skips")
    encode_padded: Role[Padding, list[Masked]] = Role(
        "Ids and attention mask per text. `pad` is a fallback pad id",
        "marks_special",
        takes=["pad"],
    )
    encode_call: Role[EncodeCall, dict[str, Any]] = Role(
        "The fields that a Hugging Face tokenizer returns for these arguments",
        "omits",
        "ids_only",
        takes=["pad"],
    )
    decode_tokens: Role[list[int], str] = Role("Decoded text, by way of token strings", "skips")
    decode_cleaned: Role[list[int], str] = Role("Decoded text, without spaces before punctuation")
    size: Role[object, int] = Role("The vocabulary size, with or without added tokens")
    offsets: Role[str, list[list[Any]]] = Role("Each token's id, start character and end character (or None)")
    stream: Role[list[int], str] = Role("Streamed text, concatenated", "slow", "never_flushes")
    stream_state: Role[list[int], StreamState] = Role("What a reused streaming decoder emits and records")
    special_id: Role[str, int | list[int] | None] = Role("A special token's id")
    pad_id: Role[object, int | None] = Role("The effective pad id", "reads_config")
    stops_on: Role[int, bool] = Role("Whether generation stops on an id", "reads_config")
    render: Role[Messages, str] = Role("Chat prompt text", "omits_bos", "sets_thinking")
    render_given: Role[Messages, str | dict[str, str]] = Role(
        "Prompt text from `template`, or its error under `refused`", takes=["template"]
    )
    chat: Role[Messages, list[int]] = Role("Chat prompt ids", "own_format", "sets_thinking")
    chat_call: Role[ChatCall, Any] = Role(
        "What `apply_chat_template` returns for these arguments", takes=["template", "pad"]
    )
    prefill: Role[Messages, str] = Role(
        "Prompt that continues the final assistant message", "omits_bos", "sets_thinking"
    )
    mask: Role[Messages, Masked] = Role(
        "Chat ids and loss mask. `template` overrides the model's",
        "own_format",
        takes=["template"],
    )
    marked: Role[Messages, Masked] = Role("Like `mask`, with images, tool calls or the like", "markers")
    truncated: Role[LimitedChat, Masked] = Role(
        "Like `mask`, right-truncated", "own_format", takes=["template"]
    )
    conversation: Role[Conversation, str] = Role(
        "Prompt text for a chat with tools", "omits_bos", "wire_form", "own_format"
    )
    stop_strings: Role[Speeches, list[Ending]] = Role("Each row's output under stop strings", "options")


class ModelConfig(Kind):
    """The model's config.json, as the runtime parsed it. No weights are loaded."""

    name = "config"

    read: Role[str, Any] = Role('A setting such as "rope_theta", or None')


class Twin(Kind):
    """A runnable model: the tiny twin, or the checkpoint with `--real-weights`."""

    name = "twin"
    parameters: ClassVar = {
        "seed": "Weight seed, varied to tell near-ties from faults",
        "scale": "Widens a twin whose output depends too little on its prefix",
        "select_all": "Top-k selects every expert or key, preventing ties",
        "dtype": "Overrides `--dtype`, to measure rounding noise",
    }
    runs_model = True

    uncached: Role[list[int], Logits] = Role("Uncached logits. The first such operation is the oracle")
    packed: Role[list[list[int]], list[Logits]] = Role(
        "Logits per sample, with all of them packed into one row"
    )
    caches: Role[None, list[CacheClass]] = Role("Cache classes, default first")
    cached: Role[list[list[int]], list[Logits]] = Role("Logits per chunk, sharing one cache", takes=["cache"])
    one_pass: Role[list[int], Logits] = Role("Logits with an empty cache", takes=["cache"])
    history: Role[History, list[Logits]] = Role(
        "Logits per `extend`, until a step is refused", takes=["cache"]
    )
    rollback: Role[History, list[Logits]] = Role(
        "Like `history`, with a cache that can partly undo its last pass"
    )
    batch_history: Role[BatchHistory, list[Logits]] = Role(
        "Logits per extended or extracted row, until a step is refused", takes=["cache"]
    )
    next_logits: Role[list[int], Rows] = Role("First generation step, with default options")
    reuse: Role[Session, list[Answer]] = Role(
        "Generation that reuses prefixes, unless `cold`",
        "options",
        "sampling",
        "effects",
        "recomputes",
        takes=["cold"],
    )
    batch: Role[Batch, list[Answer]] = Role(
        "Batched generation, or each prompt `alone`", "options", "pads_only", takes=["alone"]
    )
    steps: Role[Batch, list[Answer]] = Role(
        "Generation from equal-length prompts, per prompt or beam",
        "options",
        "effects",
        "quantizes",
        "plain_only",
    )
    continuous: Role[Arrivals, list[Answer]] = Role(
        "Generation with continuous batching", "options", "arrivals", "row_options", "plain_only"
    )
    stops: Role[Speeches, list[Ending]] = Role(
        "Each forced row's output until it stops", "options", "per_row", "stops_on_runs", "drops_stop"
    )
    beams: Role[BeamSearch, list[Beam]] = Role(
        "Beam search in which `score(ids)` gives each next id's log probability", "options", takes=["score"]
    )
    attention: Role[AttentionSteps, list[list[list[int]]]] = Role(
        "For each fed row, the ids that each of its tokens attends to", "options"
    )
    prompt_store: Role[StoredPrompts, Lookups] = Role("Lookups in a store of prompt caches", "options")


class Checkpoint(Kind):
    """The user's own weights, in the runtime whose format they have."""

    name = "checkpoint"
    parameters: ClassVar = {
        "gguf": "Use the GGUF given with `--gguf`",
        "source": (
            'Use what is compared with: the "source", the "base" with the source as its adapter, or '
            'the "folder"'
        ),
    }

    greedy: Role[list[int], TopIds] = Role("The most likely ids at each greedy step", takes=["steps", "top"])
    scores: Role[Continuation, TopIds] = Role(
        "The most likely ids before each token of an answer", takes=["top"]
    )


PORT_CLAIM_LABELS = ("published form", "saved form", "changed setting")


class Port(Kind):
    """A runtime's port of an architecture: it loads tiny checkpoints that transformers saves.

    `adapters/ports.py` saves them, and implements the roles that start with `original`.
    """

    name = "port"
    runs_model = True

    logits: Role[PortCase, Logits] = Role("The logits at each position, or their log-softmax", "reads_config")
    layers: Role[PortCase, list[Logits]] = Role("The output of each layer")
    original_logits: Role[PortCase, Logits] = Role("`logits` in transformers")
    original_layers: Role[PortCase, list[Logits]] = Role("`layers` in transformers")


class ShortHead(Kind):
    """A tiny model whose embedding has more rows than its LM head."""

    name = "short_head"
    parameters: ClassVar = {"embedding_rows": "Input vocabulary size", "head_rows": "Output vocabulary size"}
    runs_model = True

    changed_logits: Role[Penalty, list[int]] = Role(
        "Ids whose logits are modified in the first generation step",
        "options",
        "effects",
    )


class Server(Kind):
    """An OpenAI-protocol server with the scripted or the real model.

    `adapters/shared/client.py` implements its roles.
    """

    name = "server"
    parameters: ClassVar = {
        "imported": "The server converts the folder itself, instead of loading our GGUF",
        "parsing": "Enable a tool-call parser that can parse this `Sample`",
    }
    has_vocabulary = is_server = True

    chat: Role[Body, Reply] = Role("Response from /v1/chat/completions", takes=["stream"])
    completions: Role[Body, Reply] = Role("Response from /v1/completions", takes=["stream"])
    responses: Role[Body, Reply] = Role("Response from /v1/responses", takes=["stream"])
    messages: Role[Body, Reply] = Role("Response from /v1/messages", takes=["stream"])
    in_turn: Role[list[Body], list[Reply]] = Role("Responses to sequential requests")
    at_once: Role[list[Body], list[Reply]] = Role("Responses to concurrent requests")
    invalid_json: Role[str, int] = Role("HTTP status for a request to this protocol whose JSON is cut off")
    spent: Role[object, dict[str, int]] = Role("The requests and tokens that a real model has cost so far")


class Architectures(Kind):
    """For `tiny:all`. The provider runs in the worker and returns the supported model types."""

    name = "architectures"


class Files(Kind):
    """The path of the model's folder or GGUF. Only the `files` runtime has it. A location is a GGUF key, or a
    file and key such as "config.json: eos_token_id".
    """

    name = "files"
    parameters: ClassVar = {
        "gguf": "Use the user's GGUF, not the folder",
        "base": "Use the `--base` model",
        "source": "Use the `--source` model",
        "assembled": "Use a folder with the tokenizer as tokenizer.json or tokenizer.model",
    }

    setting: Role[str, Any] = Role("The value at a location", "ids")
    ids: Role[list[str], list[Any]] = Role("Ids at several locations, flattened")
    id_at: Role[str, Any] = Role("A setting, with token text converted to its id")
    stated: Role[str, Any] = Role('A setting such as "rope_theta", under any of its keys')
    respelled: Role[str, dict[str, Any]] = Role("Settings found only in `rope_parameters`")
    saved: Role[list[str], list[str]] = Role("File names matching any pattern")
    encoding: Role[str, str] = Role("A file's text encoding")
    value_type: Role[str, str] = Role("A GGUF value's type")
    length: Role[str, int] = Role("A GGUF array's length")

    template: Role[str, Any] = Role("The chat template at a location")
    render: Role[Messages, str] = Role("Prompt from a given template")
    chat: Role[Messages, str | None] = Role("Prompt from a saved template")
    conversation: Role[Conversation, str] = Role("Like `chat`, with tools and template variables")
    variables: Role[str, list[str]] = Role("Variables that a template reads")
    turns: Role[Messages, list[str]] = Role("Prompts before and after the last assistant turn")
    unknown: Role[str, list[str]] = Role("Prompt markers missing from the vocabulary")

    token_id: Role[str, int | None] = Role("A token's id")
    token_type: Role[int, str] = Role("A GGUF token's type")
    listed: Role[str, list[str]] = Role("Added tokens listed at a location")
    listed_as: Role[str, Any] = Role("One field of a listed added token")
    unlisted: Role[str, list[str]] = Role("A setting's tokens that have no id")
    last_id: Role[object, int] = Role("The highest id")
    shared_ids: Role[object, list[Any]] = Role("First id shared by two tokens, and both tokens")
    repeated: Role[str, list[Any]] = Role("First token with two ids, and both ids")
    merges: Role[object, int | None] = Role("Number of merges in tokenizer.json")
    difference: Role[object, dict[str, Any] | None] = Role("First difference between two tokenizer tables")
    encode: Role[str, list[int]] = Role("Ids from tokenizer.json")
    encode_all: Role[list[str], list[list[int]]] = Role("Like `encode`, for several texts")
    sentencepiece_encode: Role[str, list[int]] = Role("Ids from the SentencePiece file")
    tekken_encode: Role[str, list[int]] = Role("Ids from tekken.json")
    piece: Role[int, str | None] = Role("An id's vocabulary entry")
    round_trip: Role[str, str] = Role("Text encoded and decoded by tokenizer.json")
    count: Role[list[str], int] = Role("How often a token is matched between two texts")
    added_bos_eos: Role[str, list[int]] = Role('Ids added "before" or "after" every text')
    split: Role[str, list[str]] = Role("The pre-tokenizer's pieces")
    cut: Role[int, dict[str, Any]] = Role("Sampled tokens that the pre-tokenizer splits")

    shape: Role[str, list[int] | None] = Role("A stored tensor's shape")
    implied: Role[str, list[int]] = Role("A tensor's shape according to the config")
    names: Role[str, list[str]] = Role("Tensor names matching a pattern")
    absent: Role[object, list[str]] = Role("Missing shards or GGUF parts")
    unindexed: Role[object, list[str]] = Role("Tensors missing from their indexed shard")
    stale: Role[object, list[str]] = Role("Weight files that would not be loaded")
    head: Role[str, str | None] = Role("Source of the LM head's weights")
    packing: Role[object, dict[str, bool]] = Role("Declared and actual quantization")
    rows: Role[Sequence[int], Any] = Role("Rows of a stored matrix, as float32", "mlx")
    not_finite: Role[list[Any], list[int]] = Role("Rows in a range with NaN or infinity")
    zero: Role[list[Any], list[int]] = Role("All-zero rows in a range")
    any_nonzero: Role[list[list[Any]], bool] = Role("Whether any row range has a nonzero value")
    tied_head_distance: Role[list[str], float] = Role("Distance between a stored head and its tied embedding")
    median_row_norm: Role[str, float] = Role("A matrix's typical row norm")
    moved: Role[int, bool] = Role("Whether a row differs from the base model's beyond rounding")
    distance: Role[dict[str, Any], dict[str, Any]] = Role("How far a tensor is from its source")
    row_state: Role[int, str] = Role('Whether an embedding row is "trained", or else the sign that it is not')


KINDS = {kind.name: kind for kind in Kind.__subclasses__()}
ROLES = {str(role): role for kind in KINDS.values() for role in vars(kind).values() if isinstance(role, Role)}
