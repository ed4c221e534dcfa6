"""The settings and special tokens that a model's folder or GGUF declares.

A *place* is the location of a setting: "config.json: eos_token_id" in a folder, or a key in a GGUF.
Members that return a Pipeline read the files when it runs, so a claim can put them into its repro script.
"""

import contextlib
import json
import re
from functools import cached_property
from typing import Any

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.errors import ModelError
from llm_conformance.fixtures.families import PRE_TOKENIZERS, architecture
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokenizer_files import rank_file
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.fixtures.weights import Weights, read_weights
from llm_conformance.harness.api import Loaded, Pipeline
from llm_conformance.suites.shared.files.steps import (
    add_to_row_count,
    first_dimension,
    replace_input_with_constant,
)
from llm_conformance.suites.shared.relations import ids_as_ranges

# Text that looks like a control token, such as <|im_end|>, </s> or [INST]. We call it a marker.
SPECIAL_TOKEN_LIKE_PATTERN = re.compile(
    r"<[|｜][^\s<>]{1,40}[|｜]>|</?[A-Za-z][\w:-]{0,40}>|\[/?[A-Z_]{3,40}\]"
)
GGUF_TOKENS_KEY = "tokenizer.ggml.tokens"
ADDED_TOKENS_IN_TOKENIZER_CONFIG = "tokenizer_config.json: added_tokens_decoder"
ADDED_TOKENS_IN_TOKENIZER_JSON = "tokenizer.json: added_tokens"
MULTIMODAL_TOKEN_CONFIG_KEYS = [
    f"{kind}_token_{key}" for kind in ("image", "video", "audio") for key in ("index", "id")
]
RANK_FILE_HAS_NO_SPECIAL_TOKENS_REASON = (
    "the tokenizer is a tiktoken rank file, which does not list special tokens"
)


def malformed_files_error(raised: Raised) -> ModelError:
    return ModelError(
        f"One of the model's files does not have the structure that its format requires: {raised}"
    )


class ModelSettings:
    def __init__(self, loaded: Loaded, model: Model) -> None:
        self.model, self.is_gguf = model, model.is_gguf_only
        self.operation = loaded.operation
        self.setting = loaded.operation(Files.setting, ids=self.is_gguf)

    @property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.model)

    @cached_property
    def weights(self) -> Weights:
        return read_weights(self.model)

    @cached_property
    def has_tokenizer_json(self) -> bool:
        return self.model.file("tokenizer.json") is not None

    def read(self, pipeline: Pipeline, value: Any = None) -> Any:
        """Runs a pipeline to get a value that a rule needs, without making a claim about it."""
        if isinstance(output := pipeline(value), Raised):
            raise malformed_files_error(output)
        return output

    @cached_property
    def token_to_id(self) -> Pipeline:
        if self.has_only_tiktoken_rank_file:
            raise Unsupported(RANK_FILE_HAS_NO_SPECIAL_TOKENS_REASON)
        self.model.json("added_tokens.json")  # raises a clear error if the file is unreadable
        return self.operation(Files.token_id)

    @property
    def has_only_tiktoken_rank_file(self) -> bool:
        """Whether the tokenizer is a tiktoken rank file, and no other file lists its special tokens."""
        lists_special_tokens = (
            self.has_tokenizer_json
            or self.model.file("tekken.json")
            or self.model.setting(ADDED_TOKENS_IN_TOKENIZER_CONFIG)
        )
        return not self.is_gguf and rank_file(self.model) is not None and not lists_special_tokens

    @property
    def read_token_id_setting(self) -> Pipeline:
        """Maps a place to the id or ids there. A token's text is converted to its id."""
        if self.is_gguf or not any(map(self.model.special_token_locations, ("bos", "eos", "pad", "unk"))):
            return self.setting
        return self.operation(Files.id_at).using(find=self.token_to_id.function)

    @property
    def read_token_id_settings(self) -> Pipeline:
        """Maps a list of places to one flat list of the ids there."""
        return self.operation(Files.ids).using(read=self.setting.function)

    def special_token_id(self, role: str) -> int | None:
        """The id of the tokenizer's "bos", "eos", "pad" or "unk" token."""
        places = self.model.special_token_locations(role)
        id = self.read(self.read_token_id_setting, places[0]) if places else None
        return id if type(id) is int else None

    def special_token_setting_location(self, role: str) -> str:
        """Where the "bos", "eos" or "pad" token is declared, or would be if it is missing."""
        if places := self.model.special_token_locations(role):
            return places[0]
        if self.is_gguf:
            return f"tokenizer.ggml.{'padding' if role == 'pad' else role}_token_id"
        return f"tokenizer_config.json: {role}_token"

    def config_locations_that_set(self, key: str) -> list[str]:
        """The places where generation_config.json and config.json set a key."""
        places = (
            [] if self.is_gguf else [f"generation_config.json: {key}", self.model.config_key_location(key)]
        )
        return [place for place in places if self.model.setting(place) is not None]

    def gguf_key_with_architecture_prefix(self, key: str) -> str:
        """For example "llama.block_count" for "block_count"."""
        return f"{self.model.setting('general.architecture')}.{key}"

    @cached_property
    def is_generative(self) -> bool:
        """False for embedding models and classifiers."""
        if self.is_gguf:
            pooling = self.model.setting(self.gguf_key_with_architecture_prefix("pooling_type"))
            return (
                not pooling
                and self.model.setting(self.gguf_key_with_architecture_prefix("attention.causal"))
                is not False
            )
        if self.model.file("modules.json"):  # sentence-transformers saves this with an embedding model
            return False
        if classes := self.model.config.get("architectures"):
            return bool(re.search("CausalLM|LMHead|ConditionalGeneration", str(classes)))
        return bool(self.model.generation_config or self.model.chat_template)

    @property
    def is_causal_lm(self) -> bool:
        """False for encoder-decoder models too, whose input may correctly end with EOS."""
        if self.is_gguf:
            return self.is_generative and self.model.setting("tokenizer.ggml.model") not in ("t5", "bert")
        return self.is_generative and not self.model.config.get("is_encoder_decoder")

    @cached_property
    def stop_id_setting_locations(self) -> list[str]:
        """The settings that decide which ids stop generation. Empty if no config has one."""
        if self.is_gguf:
            return [f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom")]
        if self.model.generation_config or self.model.file("generation_config.json"):
            return ["generation_config.json: eos_token_id"]
        return self.config_locations_that_set("eos_token_id")

    @cached_property
    def stop_ids(self) -> list[int]:
        places = self.stop_id_setting_locations
        ids = self.read(self.read_token_id_settings, places) if places else [self.special_token_id("eos")]
        return [id for id in ids if type(id) is int]

    @cached_property
    def ids_prepended_to_every_text(self) -> list[int]:
        """The ids that the tokenizer puts before every text: usually BOS, or none."""
        if self.has_tokenizer_json:
            return self.read(self.operation(Files.added_bos_eos), "before")
        adds_bos = self.model.setting(self.add_bos_or_eos_setting_location("bos"))
        if adds_bos is None and self.is_gguf:  # use llama.cpp's default
            kind, pre = (self.model.setting(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
            adds_bos = kind == "llama" or (pre in PRE_TOKENIZERS and PRE_TOKENIZERS[pre].adds_bos)
        bos = self.special_token_id("bos") if adds_bos else None
        return [] if bos is None else [bos]

    def add_bos_or_eos_setting_location(self, role: str) -> str:
        """The place of add_bos_token or add_eos_token."""
        return (
            f"tokenizer.ggml.add_{role}_token" if self.is_gguf else f"tokenizer_config.json: add_{role}_token"
        )

    @cached_property
    def embedding_row_count(self) -> Pipeline | None:
        """A pipeline that ignores its input and returns the number of rows in the embedding."""
        with contextlib.suppress(ModelError):  # the weights.* properties report unreadable weights
            if self.weights.rows(self.weights.embedding):
                return (
                    self.operation(Files.shape)
                    .after(replace_input_with_constant, value=self.weights.embedding)
                    .then(first_dimension)
                )
        if self.is_gguf:
            return self.operation(Files.length).after(replace_input_with_constant, value=GGUF_TOKENS_KEY)
        for place in (self.model.config_key_location("vocab_size"), "params.json: vocab_size"):
            if type(size := self.model.setting(place)) is int and size > 0:
                extra = architecture(self.model.model_type).embedding_rows_beyond_lm_head
                pipeline = self.setting.after(replace_input_with_constant, value=place)
                return pipeline.then(add_to_row_count, extra=extra) if extra else pipeline
        return None

    def added_token_ids_in(self, text: str) -> list[int]:
        """The ids of the added tokens in a text, except tokens that are only whitespace."""
        return [
            self.vocabulary.ids[token.text]
            for token in self.vocabulary.added_tokens_in(text)
            if token.text.strip()
        ]

    def is_ordinary_token(self, id: Any) -> bool:
        """Whether an id is in the main vocabulary, and does not look like a control token."""
        return (
            type(id) is int
            and id in self.vocabulary.pieces
            and not SPECIAL_TOKEN_LIKE_PATTERN.fullmatch(self.vocabulary.token_text(id))
        )

    def is_token(self, id: Any) -> bool:
        return type(id) is int and (id in self.vocabulary.pieces or id in self.vocabulary.added)

    def control_token_id_ranges(self, *candidates: Any) -> list[list[int]]:
        """The ids of added tokens as [first, last] ranges, with any `candidates` that are markers."""
        markers = [id for id in candidates if self.is_token(id) and not self.is_ordinary_token(id)]
        return ids_as_ranges(sorted({*self.vocabulary.added, *markers}))

    def describe_token(self, id: Any) -> str:
        """For messages, such as "<|eot_id|> (128009)"."""
        if not self.is_token(id):
            is_number = isinstance(id, float) or (isinstance(id, str) and id.isdecimal())
            problem = "not written as an integer" if is_number else "not in the vocabulary"
            return f"{json.dumps(id, ensure_ascii=False)} ({problem})"
        text = self.vocabulary.token_text(id)
        if self.is_ordinary_token(id):
            return f"the ordinary token {json.dumps(text, ensure_ascii=False)} ({id})"
        return f"{text} ({id})"

    def describe_tokens(self, ids: list[int]) -> str:
        return " and ".join(map(self.describe_token, ids))

    def describe_setting_location(self, place: str) -> str:
        """For messages, such as "eos_token_id in config.json"."""
        if self.model.gguf and self.is_gguf:
            return f"{place} in {self.model.gguf.path.name}"
        file, _, key = place.partition(": ")
        return f"{key} in {file}" if key else file

    def claim_label_for_folder_or_gguf(self, label: str) -> str:
        """Gives a GGUF's claim a different label from the same claim about the folder."""
        return f"{label} of the GGUF" if self.is_gguf else label
