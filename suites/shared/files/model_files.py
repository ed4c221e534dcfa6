"""What the rules of the `files` runtime are written against: one set of files, and what it declares."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Unpack

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.errors import ModelError
from llm_conformance.fixtures.families import PRE_TOKENIZERS, architecture
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokenizer_files import rank_file
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.fixtures.weights import Weights, read_weights
from llm_conformance.harness.api import (
    Check,
    ClaimOptions,
    Failure,
    Given,
    Loaded,
    Pipeline,
    Runtime,
    Source,
    rule,
)
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.steps import instead, plus, rows_in
from llm_conformance.suites.shared.relations import as_ranges
from llm_conformance.suites.shared.template import EXCHANGE, RENDER_SECONDS, is_endless, needs_parts

MARKER = re.compile(r"<[|｜][^\s<>]{1,40}[|｜]>|</?[A-Za-z][\w:-]{0,40}>|\[/?[A-Z_]{3,40}\]")
TOKENS = "tokenizer.ggml.tokens"
CONFIG_LIST = "tokenizer_config.json: added_tokens_decoder"
JSON_LIST = "tokenizer.json: added_tokens"
QUESTION = EXCHANGE[:1]
FOLLOW_UP = [*EXCHANGE, {"role": "user", "content": "Sequel"}]
SYSTEM = [{"role": "system", "content": "Rules"}]
PLAIN_CHATS = [QUESTION, FOLLOW_UP, SYSTEM + QUESTION, SYSTEM + FOLLOW_UP, EXCHANGE + FOLLOW_UP]
_WORD = {
    "type": "object",
    "properties": {"word": {"type": "string", "description": "Any"}},
    "required": ["word"],
}
TOOLS = [
    {"type": "function", "function": {"name": "look_up", "description": "Finds a word", "parameters": _WORD}}
]
_CALL = {
    "id": "call12345",
    "type": "function",
    "function": {"name": "look_up", "arguments": {"word": "Argument"}},
}
CALLS = [[*QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL] * count}] for count in (1, 2)]
MEDIA_KEYS = [f"{kind}_token_{key}" for kind in ("image", "video", "audio") for key in ("index", "id")]
# Under these relations, what a claim calls expected is what must not be there.
NEGATIONS: dict[Any, str] = {is_.none_of: "none of", is_.lacks: "no", is_.does_not_begin_with: "no leading"}


class ModelFiles:
    """A folder, or a GGUF. A GGUF given with --gguf has the folder as its `source`."""

    def __init__(self, loaded: Loaded, model: Model, source: "ModelFiles | None" = None) -> None:
        self.model, self.source, self.gguf = model, source, model.lone_gguf
        self.operation = loaded.operation
        self.setting = loaded.operation(Files.setting, ids=self.gguf)
        self._in_parts: dict[str, bool] = {}  # by the place of a template

    @property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.model)

    @cached_property
    def weights(self) -> Weights:
        return read_weights(self.model)

    @cached_property
    def has_json(self) -> bool:
        return self.model.file("tokenizer.json") is not None

    def read(self, pipeline: Pipeline, value: Any = None) -> Any:
        """For what a rule needs to know, as opposed to what it claims."""
        if isinstance(output := pipeline(value), Raised):
            raise ModelError(unreadable(output))
        return output

    @cached_property
    def token_id(self) -> Pipeline:
        if self.only_ranks:
            raise Unsupported("a rank file names no special tokens")
        self.model.json("added_tokens.json")  # says so if it is unreadable
        return self.operation(Files.token_id)

    @property
    def only_ranks(self) -> bool:
        """The tokenizer is a rank file whose special tokens no file names."""
        named = self.has_json or self.model.file("tekken.json") or self.model.setting(CONFIG_LIST)
        return not self.gguf and rank_file(self.model) is not None and not named

    @property
    def id_at(self) -> Pipeline:
        """From a place to its id or ids, be it a token's text or a number that stands there."""
        if self.gguf or not any(map(self.model.token_places, ("bos", "eos", "pad", "unk"))):
            return self.setting
        return self.operation(Files.id_at).using(find=self.token_id.function)

    @property
    def ids_at(self) -> Pipeline:
        """From places whose values are numbers, to all of those in one list."""
        return self.operation(Files.ids).using(read=self.setting.function)

    def role_id(self, role: str) -> int | None:
        """The id of the tokenizer's own "bos", "eos", "pad" or "unk"."""
        places = self.model.token_places(role)
        id = self.read(self.id_at, places[0]) if places else None
        return id if type(id) is int else None

    def config_places(self, key: str) -> list[str]:
        """Where the generation config and the config have a key."""
        places = [] if self.gguf else [f"generation_config.json: {key}", self.model.config_place(key)]
        return [place for place in places if self.model.setting(place) is not None]

    def arch(self, key: str) -> str:
        """A GGUF's key for a size of its architecture."""
        return f"{self.model.setting('general.architecture')}.{key}"

    @cached_property
    def generates(self) -> bool:
        if self.gguf:
            pools = self.model.setting(self.arch("pooling_type"))
            return not pools and self.model.setting(self.arch("attention.causal")) is not False
        if self.model.file("modules.json"):  # sentence-transformers' mark of an embedding model
            return False
        if classes := self.model.config.get("architectures"):
            return bool(re.search("CausalLM|LMHead|ConditionalGeneration", str(classes)))
        return bool(self.model.generation_config or self.model.chat_template)

    @property
    def continues_text(self) -> bool:
        """A decoder alone. An encoder's input may well end with EOS."""
        if self.gguf:
            return self.generates and self.model.setting("tokenizer.ggml.model") not in ("t5", "bert")
        return self.generates and not self.model.config.get("is_encoder_decoder")

    @cached_property
    def stop_places(self) -> list[str]:
        """What decides where generation stops. Empty if no config does."""
        if self.gguf:
            return [f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom")]
        if self.model.generation_config or self.model.file("generation_config.json"):
            return ["generation_config.json: eos_token_id"]
        return self.config_places("eos_token_id")

    @cached_property
    def stops(self) -> list[int]:
        ids = self.read(self.ids_at, self.stop_places) if self.stop_places else [self.role_id("eos")]
        return [id for id in ids if type(id) is int]

    @cached_property
    def frame(self) -> list[int]:
        """The ids that the tokenizer puts before each text."""
        if self.has_json:
            return self.read(self.operation(Files.frame), "before")
        flag = self.model.setting(self.adds_place("bos"))
        if flag is None and self.gguf:  # llama.cpp's defaults
            kind, pre = (self.model.setting(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
            flag = kind == "llama" or (pre in PRE_TOKENIZERS and PRE_TOKENIZERS[pre].adds_bos)
        bos = self.role_id("bos") if flag else None
        return [] if bos is None else [bos]

    def adds_place(self, role: str) -> str:
        return f"tokenizer.ggml.add_{role}_token" if self.gguf else f"tokenizer_config.json: add_{role}_token"

    @cached_property
    def row_count(self) -> Pipeline | None:
        """From any input to the number of ids that the embedding has a row for."""
        with contextlib.suppress(ModelError):  # the rules on weights say why those cannot be read
            if self.weights.rows(self.weights.embedding):
                return self.operation(Files.shape).after(instead, value=self.weights.embedding).then(rows_in)
        if self.gguf:
            return self.operation(Files.length).after(instead, value=TOKENS)
        for place in (self.model.config_place("vocab_size"), "params.json: vocab_size"):
            if type(size := self.model.setting(place)) is int and size > 0:
                more = architecture(self.model.model_type).input_only_rows
                pipeline = self.setting.after(instead, value=place)
                return pipeline.then(plus, more=more) if more else pipeline
        return None

    def chat_at(self, place: str, prompt: bool = True) -> Pipeline:
        """From messages to the prompt that the template saved at a place makes of them."""
        roles = [role for role in ("bos", "eos", "pad", "unk") if self.model.token(role)]
        tokens = {f"{role}_token": self.model.token_places(role)[0] for role in roles}
        chat = (
            self.operation(Files.chat).using(place=place, tokens=tokens, prompt=prompt).within(RENDER_SECONDS)
        )
        if place not in self._in_parts:
            self._in_parts[place] = needs_parts(chat)
        return chat.using(parts=True) if self._in_parts[place] else chat

    @property
    def template_place(self) -> str:
        if not self.model.templates:
            raise Unsupported("the model has no chat template")
        return next(iter(self.model.templates))

    @cached_property
    def plain_prompts(self) -> list[Any]:
        """Of PLAIN_CHATS, up to one on which the template hangs. That costs its time limit on each try."""
        prompts: list[Any] = []
        for chat in PLAIN_CHATS if self.model.templates else []:
            if not (prompts and is_endless(prompts[-1])):
                prompts.append(self.chat_at(self.template_place)(chat))
        return prompts

    @property
    def first_prompt(self) -> Any:
        return self.plain_prompts[0] if self.plain_prompts else None

    @property
    def renders(self) -> bool:
        return isinstance(self.first_prompt, str) and not is_endless(self.plain_prompts[-1])

    def chat(self, prompt: bool = True) -> Pipeline:
        pipeline = self.chat_at(self.template_place, prompt)
        if not self.renders:
            raise Unsupported("the chat template does not render; see chat.prefix")
        return pipeline

    @cached_property
    def sample_prompts(self) -> list[str]:
        """Of plain chats. Empty without a template that works."""
        return [prompt for prompt in self.plain_prompts[:3] if isinstance(prompt, str)] * self.renders

    def added_ids(self, text: str) -> list[int]:
        """The added tokens in a text, but for those that are only whitespace."""
        return [self.vocabulary.ids[t.text] for t in self.vocabulary.added_in(text) if t.text.strip()]

    @cached_property
    def prompt_ids(self) -> list[int]:
        """The added tokens that ordinary prompts hold."""
        return sorted({*self.frame, *self.added_ids(" ".join(self.sample_prompts))})

    @cached_property
    def turn_ends(self) -> list[int]:
        """The tokens on which an answer can end. The first is the one right after it."""
        if not self.sample_prompts:
            return []
        last, earlier = self.chat(prompt=False)(EXCHANGE), self.chat()(FOLLOW_UP)
        # Of a last turn only the first token counts: some templates append an EOS that no turn ends with.
        ends = self._run_after_answer(last)[:1]
        ends = list(dict.fromkeys(ends + self._run_after_answer(earlier)))
        opening = self.added_ids(self.first_prompt.partition("Question")[0])
        return ends[:1] + [id for id in ends[1:] if id not in opening]

    @cached_property
    def call_ends(self) -> list[int]:
        """The special tokens that follow an assistant's last tool call, if the template writes calls."""
        if not self.sample_prompts:
            return []
        # Some templates close a turn of one call otherwise than a turn of two.
        prompts = [self.chat(prompt=False).using(tools=TOOLS)(chat) for chat in CALLS]
        rests = [
            each.rpartition("Argument")[2] for each in prompts if isinstance(each, str) and "Argument" in each
        ]
        ids = [id for rest in rests for id in reversed(self.added_ids(rest))]
        return [id for id in dict.fromkeys(ids) if self.vocabulary.added[id].special or id in self.stops]

    @cached_property
    def user_header(self) -> str | None:
        """The text with which the template opens a user's turn, as far as it differs from an assistant's."""
        found = re.search("(?s)Question(.*)Answer(.*)Sequel", str(self.chat()(FOLLOW_UP)))
        if not found:
            return None
        before_answer, before_user = (
            re.findall(rf"{MARKER.pattern}|\w+|\S", each) for each in found.groups()
        )
        own = [index for index, piece in enumerate(before_user) if piece not in before_answer]
        if not own:
            return None
        # A role's name is taken with the marker that precedes it in every header.
        last = own[-1]
        is_name = before_user[last].isalpha() and last > 0 and last - 1 not in own
        return "".join(before_user[last - 1 if is_name else last :])

    def _run_after_answer(self, prompt: Any) -> list[int]:
        if not isinstance(prompt, str) or "Answer" not in prompt:
            return []
        rest = prompt.rpartition("Answer")[2].partition("Sequel")[0]
        pattern = f"(?:{self.vocabulary.added_pattern.pattern})+"
        return next(filter(None, map(self.added_ids, re.findall(pattern, rest))), [])

    def is_text(self, id: Any) -> bool:
        return (
            type(id) is int
            and id in self.vocabulary.pieces
            and not MARKER.fullmatch(self.vocabulary.show(id))
        )

    def is_token(self, id: Any) -> bool:
        return type(id) is int and (id in self.vocabulary.pieces or id in self.vocabulary.added)

    def control_ranges(self, *ids: Any) -> list[list[int]]:
        """[first, last] of each run of added tokens, with those of `ids` that are tokens and no text."""
        others = [id for id in ids if self.is_token(id) and not self.is_text(id)]
        return as_ranges(sorted({*self.vocabulary.added, *others}))

    def name(self, id: Any) -> str:
        """An id in words."""
        if not self.is_token(id):
            number = isinstance(id, float) or (isinstance(id, str) and id.isdecimal())
            fault = "is not written as an integer" if number else "is no token"
            return f"{json.dumps(id, ensure_ascii=False)}, which {fault}"
        text = self.vocabulary.show(id)
        return (
            f"the text {json.dumps(text, ensure_ascii=False)} ({id})"
            if self.is_text(id)
            else f"{text} ({id})"
        )

    def where(self, place: str) -> str:
        """A place in words."""
        if self.model.gguf and self.gguf:
            return f"{place} in {self.model.gguf.path.name}"
        file, _, key = place.partition(": ")
        return f"{key} in {file}" if key else file


def unreadable(raised: Raised) -> str:
    return f"The model's files are not laid out as their format says: {raised}"


def claim(
    check: Check,
    label: str,
    pipeline: Pipeline,
    expected: Any,
    inputs: Source | Iterable[Any],
    describe: Callable[[Failure], str],
    **options: Unpack[ClaimOptions],
) -> bool:
    """`Check.that`, where `expected` may be a constant, and a file that cannot be read is no finding."""

    def require_readable(failure: Failure) -> None:
        if failure.raised:
            raise ModelError(unreadable(failure.raised))

    options |= {"explain": describe, "excuse": require_readable}
    if words := NEGATIONS.get(options.get("relation")):
        options["show"] = lambda f: (f"{words} {json.dumps(f.expected, ensure_ascii=False)}", f.actual)
    source = inputs if isinstance(inputs, Source) else Given(list(inputs))
    return check.that(
        label, pipeline, expected if callable(expected) else lambda _: expected, source, **options
    )


@functools.lru_cache(maxsize=1)
def sides(runtime: Runtime, model: Model) -> list[ModelFiles]:
    main = ModelFiles(runtime.open(model, Files), model)
    if model.conversion in (None, model):
        return [main]
    assert model.conversion
    return [main, ModelFiles(runtime.open(model, Files, gguf=True), model.conversion, source=main)]


def judge_each(each: list[ModelFiles], check: Check, judge: Callable[[ModelFiles], None]) -> None:
    """What keeps one from being judged does not keep the other."""
    errors = []
    for files in each:
        try:
            with check.part():
                judge(files)
        except ModelError as error:
            errors.append(error)
    if errors:
        raise errors[0]


FileRule = Callable[[ModelFiles, Check], None]


def file_rule(
    id: str, gguf: bool | None = None, tokenizer: bool = True
) -> Callable[[FileRule], Callable[..., None]]:
    """A part of a property that judges the folder and the GGUF in turn, or by `gguf` only one of them.

    With `tokenizer`, it is not called unless that side has one that can be read.
    """

    def mark(function: FileRule) -> Callable[..., None]:
        def on_each_side(runtime: Runtime, model: Model, check: Check) -> None:
            def judge(files: ModelFiles) -> None:
                if tokenizer:
                    vocabulary_of(files.model)
                function(files, check)

            judge_each([files for files in sides(runtime, model) if gguf in (None, files.gguf)], check, judge)

        on_each_side.__name__, on_each_side.__doc__ = function.__name__, function.__doc__
        on_each_side.__module__ = function.__module__
        return rule(id, files=True)(on_each_side)

    return mark
