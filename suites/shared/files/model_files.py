"""`ModelFiles`, `claim` and `file_rule`, with which the rules of the `files` runtime are written."""

import functools
import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Unpack

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.errors import ModelError
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.vocabulary import vocabulary_of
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
from llm_conformance.suites.shared.files import relations
from llm_conformance.suites.shared.files.model_settings import (
    SPECIAL_TOKEN_LIKE_PATTERN,
    ModelSettings,
    malformed_files_error,
)
from llm_conformance.suites.shared.files.tool_samples import (
    MESSAGE_WITH_ONE_TOOL_CALL,
    MESSAGE_WITH_TWO_TOOL_CALLS,
    SAMPLE_TOOLS,
)
from llm_conformance.suites.shared.template import (
    TEMPLATE_RENDER_TIMEOUT_SECONDS,
    TWO_TURN_CHAT,
    hung_or_crashed,
    needs_content_parts,
)

# Each message is one distinct word, so that it is easy to find in a prompt. The user says "Question", the
# assistant "Answer", and the user then "Sequel". The system message is "Rules".
SINGLE_USER_MESSAGE_CHAT = TWO_TURN_CHAT[:1]
CHAT_WITH_FOLLOW_UP = [*TWO_TURN_CHAT, {"role": "user", "content": "Sequel"}]
SYSTEM_MESSAGE_ONLY = [{"role": "system", "content": "Rules"}]
SIMPLE_CHATS = [
    SINGLE_USER_MESSAGE_CHAT,
    CHAT_WITH_FOLLOW_UP,
    SYSTEM_MESSAGE_ONLY + SINGLE_USER_MESSAGE_CHAT,
    SYSTEM_MESSAGE_ONLY + CHAT_WITH_FOLLOW_UP,
    TWO_TURN_CHAT + CHAT_WITH_FOLLOW_UP,
]
# With these relations the "expected" value is a forbidden one, so reports put these words before it.
REPORT_PREFIX_BY_NEGATED_COMPARISON: dict[Any, str] = {
    relations.is_none_of: "none of",
    relations.does_not_contain: "no",
    relations.does_not_start_with: "no leading",
}


class ModelFiles(ModelSettings):
    """A model's folder or GGUF, with what its chat template renders.

    For a GGUF that was given with --gguf, `source` is the folder that it was converted from.
    """

    def __init__(self, loaded: Loaded, model: Model, source: "ModelFiles | None" = None) -> None:
        super().__init__(loaded, model)
        self.source = source
        self._needs_content_parts: dict[str, bool] = {}  # keyed by the template's place

    def template_renderer(self, place: str, prompt: bool = True) -> Pipeline:
        """Renders messages with the template saved at `place`. `prompt` is add_generation_prompt."""
        roles = [role for role in ("bos", "eos", "pad", "unk") if self.model.token(role)]
        tokens = {f"{role}_token": self.model.special_token_locations(role)[0] for role in roles}
        render = (
            self.operation(Files.chat)
            .using(place=place, tokens=tokens, prompt=prompt)
            .within(TEMPLATE_RENDER_TIMEOUT_SECONDS)
        )
        if place not in self._needs_content_parts:
            self._needs_content_parts[place] = needs_content_parts(render)
        return render.using(parts=True) if self._needs_content_parts[place] else render

    def chat(self, prompt: bool = True) -> Pipeline:
        """Renders messages with the model's main template. Raises Unsupported if that is broken."""
        render = self.template_renderer(self.chat_template_location, prompt)
        if not self.template_renders:
            raise Unsupported("the chat template does not render; see chat.prefix")
        return render

    @property
    def chat_template_location(self) -> str:
        if not self.model.templates:
            raise Unsupported("the model has no chat template")
        return next(iter(self.model.templates))

    @cached_property
    def rendered_simple_chats(self) -> list[Any]:
        """The prompt or the error for each of SIMPLE_CHATS. Stops at a hang, since each costs a timeout."""
        outputs: list[Any] = []
        for chat in SIMPLE_CHATS if self.model.templates else []:
            outputs.append(self.template_renderer(self.chat_template_location)(chat))
            if hung_or_crashed(outputs[-1]):
                break
        return outputs

    @property
    def rendered_single_user_message(self) -> Any:
        return self.rendered_simple_chats[0] if self.rendered_simple_chats else None

    @property
    def template_renders(self) -> bool:
        """Whether the template renders a single user message, and hangs on none of the simple chats."""
        return isinstance(self.rendered_single_user_message, str) and not hung_or_crashed(
            self.rendered_simple_chats[-1]
        )

    @cached_property
    def sample_prompts(self) -> list[str]:
        """The prompts for up to three simple chats. Empty if there is no working template."""
        if not self.template_renders:
            return []
        return [output for output in self.rendered_simple_chats[:3] if isinstance(output, str)]

    @cached_property
    def added_token_ids_in_prompts(self) -> list[int]:
        """The ids of the added tokens that appear in ordinary prompts, including BOS."""
        return sorted(
            {*self.ids_prepended_to_every_text, *self.added_token_ids_in(" ".join(self.sample_prompts))}
        )

    @cached_property
    def turn_end_ids(self) -> list[int]:
        """The ids that can end an assistant turn. The first one comes right after the answer."""
        if not self.sample_prompts:
            return []
        as_last_turn, as_earlier_turn = (
            self.chat(prompt=False)(TWO_TURN_CHAT),
            self.chat()(CHAT_WITH_FOLLOW_UP),
        )
        # After the last turn only the first token counts, since some templates then append an extra EOS.
        ends = self._added_token_ids_after_assistant_message(as_last_turn)[:1]
        ends = list(dict.fromkeys(ends + self._added_token_ids_after_assistant_message(as_earlier_turn)))
        opening_ids = self.added_token_ids_in(self.rendered_single_user_message.partition("Question")[0])
        return ends[:1] + [id for id in ends[1:] if id not in opening_ids]

    @property
    def stops_at_turn_end(self) -> bool:
        return not set(self.turn_end_ids).isdisjoint(self.stop_ids)

    @cached_property
    def tool_call_end_ids(self) -> list[int]:
        """The special tokens after an assistant's last tool call, if the template renders tool calls."""
        if not self.sample_prompts:
            return []
        # Some templates end a turn with one call differently from a turn with two.
        render = self.chat(prompt=False).using(tools=SAMPLE_TOOLS)
        prompts = [
            render([*SINGLE_USER_MESSAGE_CHAT, message])
            for message in (MESSAGE_WITH_ONE_TOOL_CALL, MESSAGE_WITH_TWO_TOOL_CALLS)
        ]
        tails = [
            prompt.rpartition("Argument")[2]
            for prompt in prompts
            if isinstance(prompt, str) and "Argument" in prompt
        ]
        ids = [id for tail in tails for id in reversed(self.added_token_ids_in(tail))]
        return [id for id in dict.fromkeys(ids) if self.vocabulary.added[id].special or id in self.stop_ids]

    @cached_property
    def text_that_starts_user_turn(self) -> str | None:
        """The text that starts a user turn, from the last point where it differs from an assistant turn's."""
        match = re.search("(?s)Question(.*)Answer(.*)Sequel", str(self.chat()(CHAT_WITH_FOLLOW_UP)))
        if not match:
            return None
        before_assistant, before_user = (
            re.findall(rf"{SPECIAL_TOKEN_LIKE_PATTERN.pattern}|\w+|\S", gap) for gap in match.groups()
        )
        user_only = [index for index, piece in enumerate(before_user) if piece not in before_assistant]
        if not user_only:
            return None
        # Keep a role name such as "user" together with the marker that precedes it in every header.
        last = user_only[-1]
        is_role_name = before_user[last].isalpha() and last > 0 and last - 1 not in user_only
        return "".join(before_user[last - 1 if is_role_name else last :])

    def _added_token_ids_after_assistant_message(self, prompt: Any) -> list[int]:
        """The first run of consecutive added tokens after the assistant's answer."""
        if not isinstance(prompt, str) or "Answer" not in prompt:
            return []
        tail = prompt.rpartition("Answer")[2].partition("Sequel")[0]
        runs = re.findall(f"(?:{self.vocabulary.added_token_regex.pattern})+", tail)
        return next(filter(None, map(self.added_token_ids_in, runs)), [])


def claim(
    check: Check,
    label: str,
    pipeline: Pipeline,
    expected: Any,
    inputs: Source | Iterable[Any],
    describe: Callable[[Failure], str],
    **options: Unpack[ClaimOptions],
) -> bool:
    """Like `Check.that`, but `expected` may be a constant, and an exception is an error and not a finding."""

    def require_readable(failure: Failure) -> None:
        if failure.raised:
            raise malformed_files_error(failure.raised)

    options |= {"explain": describe, "excuse": require_readable}
    if prefix := REPORT_PREFIX_BY_NEGATED_COMPARISON.get(options.get("relation")):
        options["show"] = lambda failure: (
            f"{prefix} {json.dumps(failure.expected, ensure_ascii=False)}",
            failure.actual,
        )
    source = inputs if isinstance(inputs, Source) else Given(list(inputs))
    return check.that(
        label, pipeline, expected if callable(expected) else lambda _: expected, source, **options
    )


@functools.lru_cache(maxsize=1)
def open_folder_and_gguf(runtime: Runtime, model: Model) -> list[ModelFiles]:
    """The model's own files, followed by its GGUF if one was given with --gguf."""
    main = ModelFiles(runtime.open(model, Files), model)
    if model.conversion in (None, model):
        return [main]
    assert model.conversion
    return [main, ModelFiles(runtime.open(model, Files, gguf=True), model.conversion, source=main)]


def run_rule_on_folder_and_gguf(
    file_sets: list[ModelFiles], check: Check, run_rule: Callable[[ModelFiles], None]
) -> None:
    """Runs a rule on the folder and on the GGUF. An error in one does not prevent checking the other."""
    errors = []
    for files in file_sets:
        try:
            with check.part():
                run_rule(files)
        except ModelError as error:
            errors.append(error)
    if errors:
        raise errors[0]


FileRule = Callable[[ModelFiles, Check], None]


def file_rule(
    id: str, gguf: bool | None = None, tokenizer: bool = True
) -> Callable[[FileRule], Callable[..., None]]:
    """Makes a function a rule of the property `id`. It is called on the model's folder and on its GGUF.

    `gguf=True` limits it to the GGUF, and `gguf=False` to the folder. With `tokenizer=False`, it is called
    even if those files have no readable tokenizer.
    """

    def decorate(function: FileRule) -> Callable[..., None]:
        def run_on_file_sets(runtime: Runtime, model: Model, check: Check) -> None:
            def run_rule(files: ModelFiles) -> None:
                if tokenizer:
                    vocabulary_of(files.model)  # raises if there is no readable tokenizer
                function(files, check)

            file_sets = [
                files for files in open_folder_and_gguf(runtime, model) if gguf in (None, files.is_gguf)
            ]
            run_rule_on_folder_and_gguf(file_sets, check, run_rule)

        run_on_file_sets.__name__, run_on_file_sets.__doc__ = function.__name__, function.__doc__
        run_on_file_sets.__module__ = function.__module__
        return rule(id, files=True)(run_on_file_sets)

    return decorate
