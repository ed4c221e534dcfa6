"""Changes that leave a model healthy."""

import numpy

from folders.damage import (
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    add_vocab_and_merges_files,
    apply_all,
    edit_template,
    overwrite_rows,
    replace_tensor,
    set_values,
    tie_embeddings,
)
from folders.writer import (
    CONFIG,
    EMBEDDING,
    HEAD,
    HIDDEN_SIZE,
    LAST_RESERVED,
    PAD,
    RESERVED,
    ROWS,
    STOP,
    TEMPLATE,
    random,
)

HEALTHY_VARIANTS = {
    "unchanged": lambda model: None,
    "tied": tie_embeddings,
    "tied, with the head stored too": lambda model: [
        tie_embeddings(model),
        model.store({HEAD: model.tensors[EMBEDDING]}),
    ],
    "sharded": lambda model: model.shard(),
    "quantized by MLX": lambda model: model.quantize_as_mlx(),
    "float16": lambda model: model.save(
        {name: tensor.astype("float16") for name, tensor in model.tensors.items()}
    ),
    "spare rows": apply_all(
        tie_embeddings,
        replace_tensor(EMBEDDING, random(ROWS + 56, HIDDEN_SIZE)),
        set_values("config.json", vocab_size=ROWS + 56),
    ),
    "untrained pad and reserved rows": overwrite_rows(EMBEDDING, [PAD, RESERVED, LAST_RESERVED], 0),
    "a mask of -inf": replace_tensor("model.layers.0.masked_bias", numpy.float32([-numpy.inf])),
    "an adapter": lambda model: model.make_adapter(),
    "with vocab.json and merges.txt": add_vocab_and_merges_files,
    "template in its own file": apply_all(
        set_values(TOKENIZER_CONFIG, chat_template=...),
        lambda model: model.write("chat_template.jinja", TEMPLATE.replace("\n", "\r\n")),
    ),
    "template of a processor": apply_all(
        set_values(TOKENIZER_CONFIG, chat_template=...),
        set_values("chat_template.json", chat_template=TEMPLATE),
    ),
    "named templates": set_values(
        TOKENIZER_CONFIG,
        chat_template=[{"name": "tools", "template": "x"}, {"name": "default", "template": TEMPLATE}],
    ),
    "template marks generation": edit_template(
        "{{ m.content }}<|stop|>",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|stop|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|stop|>{% endif %}",
    ),
    "template rejects system messages": edit_template(
        "<|turn|>{{", "{{ raise_exception('') if m.role == 'system' }}<|turn|>{{"
    ),
    "tokens as objects": set_values(
        TOKENIZER_CONFIG, eos_token={"__type": "AddedToken", "content": "<|stop|>"}
    ),
    "the base model's EOS as pad": set_values(TOKENIZER_CONFIG, pad_token="<|eos|>"),
    "one stop id": set_values(GENERATION_CONFIG, eos_token_id=STOP),
    "no generation config": lambda model: model.remove(GENERATION_CONFIG),
    "nested config": lambda model: [
        model.remove("config.json"),
        model.set("config.json", text_config=CONFIG),
    ],
    "no length limit": set_values(TOKENIZER_CONFIG, model_max_length=1e30),
    "per-layer sizes and null settings": set_values("config.json", sliding_window=[8, 0], rope_scaling=None),
}
