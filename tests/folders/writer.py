"""A small healthy chat model, as a folder and as a GGUF, with methods for breaking it."""

import functools
import itertools
import json

import gguf
import numpy
from safetensors.numpy import load_file, save_file

from llm_conformance.fixtures.families import KNOWN_TOKENIZERS
from llm_conformance.fixtures.formats.layers import layer_shapes
from llm_conformance.fixtures.formats.ranks import (
    LLAMA3_RANK_FILE,
    read_tiktoken_ranks,
    tokenizer_json_from_ranks,
)

ADDED_TOKENS = [
    "<|bos|>",
    "<|eos|>",
    "<|turn|>",
    "<|stop|>",
    "<|pad|>",
    "<|image|>",
    "<|reserved_0|>",
    "<|reserved_1|>",
]
ORDINARY_TOKEN_COUNT, HIDDEN_SIZE = 3000, 64
BOS, EOS, TURN, STOP, PAD, IMAGE, RESERVED, LAST_RESERVED = range(
    ORDINARY_TOKEN_COUNT, ORDINARY_TOKEN_COUNT + len(ADDED_TOKENS)
)
ROWS = LAST_RESERVED + 1
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
ADDED_TOKEN_FLAGS = {
    "single_word": False,
    "lstrip": False,
    "rstrip": False,
    "normalized": False,
    "special": True,
}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": ROWS,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": STOP,
}


@functools.cache
def _tokenizer():
    ranks = dict(itertools.islice(read_tiktoken_ranks(LLAMA3_RANK_FILE.path).items(), ORDINARY_TOKEN_COUNT))
    added = [{"id": id, "content": name, **ADDED_TOKEN_FLAGS} for id, name in enumerate(ADDED_TOKENS, BOS)]
    return json.dumps(tokenizer_json_from_ranks(ranks, KNOWN_TOKENIZERS["llama3"].pattern, added))


def random(*shape):
    return numpy.random.default_rng(sum(shape)).normal(0.1, 0.2, shape).astype("float32")


class Folder:
    def __init__(self, path):
        self.path = path
        path.mkdir(parents=True)
        (path / "tokenizer.json").write_text(_tokenizer())
        listed = {id: {"content": name, **ADDED_TOKEN_FLAGS} for id, name in enumerate(ADDED_TOKENS, BOS)}
        named = {"bos_token": "<|bos|>", "eos_token": "<|stop|>", "pad_token": "<|pad|>"}
        self.set("tokenizer_config.json", added_tokens_decoder=listed, chat_template=TEMPLATE, **named)
        self.set("config.json", **CONFIG)
        self.set("generation_config.json", bos_token_id=BOS, eos_token_id=[EOS, STOP])
        tensors = {EMBEDDING: random(ROWS, HIDDEN_SIZE), HEAD: random(ROWS + 1, HIDDEN_SIZE)[1:]}
        for layer, (name, shape) in itertools.product(range(2), layer_shapes(CONFIG).items()):
            tensors[f"model.layers.{layer}.{name}"] = random(*shape)
        self.save(tensors | {"model.norm.weight": random(HIDDEN_SIZE)})

    def json(self, name):
        return json.loads((self.path / name).read_text()) if (self.path / name).exists() else {}

    def set(self, name, /, **values):
        """A value of ... deletes its key."""
        content = {key: value for key, value in (self.json(name) | values).items() if value is not ...}
        self.write(name, json.dumps(content))

    def edit(self, name, change):
        change(content := self.json(name))
        self.write(name, json.dumps(content))

    def write(self, name, content):
        (self.path / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def remove(self, *names):
        for name in names:
            (self.path / name).unlink()

    def template(self, old, new):
        assert old in TEMPLATE
        self.set("tokenizer_config.json", chat_template=TEMPLATE.replace(old, new))

    def add_token(self, text):
        token = {"id": ROWS, "content": text, **ADDED_TOKEN_FLAGS}
        self.edit("tokenizer.json", lambda content: content["added_tokens"].append(token))

    @property
    def tensors(self):
        return load_file(self.path / "model.safetensors")

    def save(self, tensors, name="model.safetensors"):
        save_file(
            {key: numpy.array(value) for key, value in tensors.items() if value is not None}, self.path / name
        )

    def store(self, changes):
        self.save(self.tensors | changes)

    def set_rows(self, name, ids, values):
        matrix = self.tensors[name].copy()
        matrix[ids] = values(matrix) if callable(values) else values
        self.store({name: matrix})

    def before_tuning(self):
        """Changes one matrix, so that a new Folder looks like a fine-tune of this one."""
        name = "model.layers.0.self_attn.q_proj.weight"
        self.store({name: self.tensors[name] * 0.9})
        return self

    def shard(self):
        tensors, places = self.tensors, {}
        self.remove("model.safetensors")
        for number in (1, 2):
            name, keys = f"model-0000{number}-of-00002.safetensors", list(tensors)[number - 1 :: 2]
            self.save({key: tensors[key] for key in keys}, name)
            places |= dict.fromkeys(keys, name)
        self.set("model.safetensors.index.json", weight_map=places)

    def quantize_as_mlx(self):
        """Four bits, in groups of 32."""
        changes = {}
        for name in (EMBEDDING, HEAD):
            groups = self.tensors[name].reshape(ROWS, -1, 32)
            low = groups.min(axis=2, keepdims=True)
            scale = numpy.maximum((groups.max(axis=2, keepdims=True) - low) / 15, 1e-7)
            numbers = numpy.rint((groups - low) / scale).astype("uint32").reshape(ROWS, -1, 8)
            changes[name] = (numbers << numpy.arange(0, 32, 4, dtype="uint32")).sum(axis=2, dtype="uint32")
            changes[name.replace("weight", "scales")] = scale[..., 0]
            changes[name.replace("weight", "biases")] = low[..., 0].astype("float16")
        self.store(changes)
        self.set("config.json", quantization={"group_size": 32, "bits": 4})

    def make_adapter(self, b=1.0):
        self.remove("model.safetensors", "config.json", "generation_config.json")
        self.set("adapter_config.json", peft_type="LORA", r=4, base_model_name_or_path="org/base")
        module = "base_model.model.model.layers.0.self_attn.q_proj"
        matrices = {
            f"{module}.lora_A.weight": random(4, HIDDEN_SIZE),
            f"{module}.lora_B.weight": b * random(HIDDEN_SIZE, 4),
        }
        self.save(matrices, "adapter_model.safetensors")

    def convert(self, file, values=None, tensors=None, split=0, kind=gguf.GGMLQuantizationType.Q8_0):
        """Writes a GGUF. `values` and `tensors` override its metadata and tensors, and None omits one."""
        content, stored = self.json("tokenizer.json"), self.tensors
        defaults = {
            "llama.block_count": 2,
            "llama.context_length": 2048,
            "llama.feed_forward_length": 32,
            "llama.attention.layer_norm_rms_epsilon": 1e-6,
            "llama.embedding_length": HIDDEN_SIZE,
            "llama.attention.head_count": 4,
            "llama.attention.head_count_kv": 2,
            "llama.rope.freq_base": 500000.0,
            "llama.vocab_size": ROWS,
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "llama-bpe",
            "tokenizer.ggml.tokens": [*content["model"]["vocab"], *ADDED_TOKENS],
            "tokenizer.ggml.token_type": [1] * ORDINARY_TOKEN_COUNT + [3] * len(ADDED_TOKENS),
            "tokenizer.ggml.merges": content["model"]["merges"],
            "tokenizer.ggml.bos_token_id": BOS,
            "tokenizer.ggml.eos_token_id": STOP,
            "tokenizer.ggml.padding_token_id": PAD,
            "tokenizer.chat_template": TEMPLATE,
        }
        writer = gguf.GGUFWriter(file, "llama", split_max_tensors=split)
        for key, value in (defaults | (values or {})).items():
            value = value(defaults[key]) if callable(value) else value
            if value is not None:
                stored_as = (
                    gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                )
                writer.add_key_value(key, value, stored_as)
        matrices = {"token_embd.weight": stored[EMBEDDING], "output.weight": stored[HEAD]}
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
        for name, tensor in stored.items():
            if ".q_proj." in name or ".k_proj." in name:
                tensor = tensor.reshape(-1, 2, 8, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            if gguf_name := names.get_name(name, (".weight",)):
                matrices.setdefault(gguf_name, tensor)
        for name, matrix in (matrices | (tensors or {})).items():
            if name == "token_embd.weight":
                writer.add_tensor(name, gguf.quantize(matrix, kind), raw_dtype=kind)
            elif matrix is not None:
                writer.add_tensor(name, matrix)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return file
