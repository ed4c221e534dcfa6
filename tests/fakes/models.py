"""A small byte-level tokenizer and model folder for the fake runtimes."""

import json
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SPECIAL = ["<|bos|>", "<|eos|>", "<|turn|>", "<|end|>", "<|pad|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def write_model(folder, *planted, **tokenizer_config):
    """`planted` names the faults that a fake runtime should show on this model."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=360, special_tokens=SPECIAL, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([string.__doc__, "it's 12 m,  so . é語\n\n"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 0)])

    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": "fake", "vocab_size": 364, "eos_token_id": [1, 3], "planted": planted}
    (folder / "config.json").write_text(json.dumps(config))
    defaults = {"bos_token": "<|bos|>", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | tokenizer_config))
    return folder


def small_agent_folder():
    """The `agent` profile with a few thousand tokens, on which a fake server is several times faster."""
    from llm_conformance.fixtures.resolve import resolve_model_argument
    from llm_conformance.suites.shared.server.opening import _small_model

    return _small_model(resolve_model_argument("agent")).folder.path
