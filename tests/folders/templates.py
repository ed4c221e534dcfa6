"""Builds model folders around a given chat template."""

import json

from support import ROOT, shared

AGENT_TEMPLATE = (ROOT / "fixtures/agent_chat.jinja").read_text()
PUBLISHED_TEMPLATES = [
    *("DeepSeek-V3.1", "GLM-4.5", "GLM-4.7", "Gemma-4", "Hermes-3", "Kimi-K2", "Llama-3.1", "Llama-3.2"),
    *("Mistral-Nemo", "Qwen3-Coder", "Qwen3.5", "Qwen3", "gpt-oss"),
]


def write_template_only_model(folder, template):
    """Writes no vocabulary, since the `files` runtime does not need one to check tool prompts."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text("{}")
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def link_qwen3_with_template(folder, name):
    """Links Qwen3's files with another published template. Markers that Qwen3 lacks are ordinary text."""
    folder.mkdir(parents=True)
    for file in shared("models/Qwen/Qwen3-0.6B").iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "chat_template.jinja").symlink_to(shared(f"templates/{name}.jinja"))
    return folder
