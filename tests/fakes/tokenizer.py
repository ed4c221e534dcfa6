"""A correct tokenizer adapter, except for the faults that the model's config.json lists under "planted"."""

import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Adapter, Load, operation, provides


def identify(program):
    return "1.0", "fake"


ADAPTER = Adapter("fake", "it is part of the tests", identify=identify)


@provides(roles.Tokenizer)
def tokenizer_of(model, context, reloaded=False):
    return Load(load, {"folder": model.folder, "reloaded": reloaded}, theirs=True)


def load(folder, reloaded):
    from tokenizers import Tokenizer

    config = json.loads((folder / "config.json").read_text())
    faults = config["planted"]
    if folder_to_replace := os.environ.get("FAKE_TAKES"):  # a folder that the load replaces with a file
        shutil.rmtree(folder_to_replace)
        Path(folder_to_replace).touch()
    if "FAKE_LOADS" in os.environ:
        with open(os.environ["FAKE_LOADS"], "a") as log:  # noqa: PTH123
            print("reloaded" if reloaded else "plain", file=log)
    if "cannot load" in faults or (reloaded and "cannot reload" in faults):
        raise ValueError("this file is not to my taste")
    inner = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return SimpleNamespace(inner=inner, faults=faults, reloaded=reloaded, id=inner.token_to_id)


def trigger_planted_faults(faults, text):
    if "prints" in faults:
        print('{"not": "a reply"}', flush=True)
        os.write(1, b"\xff\n")
    if "segfault" in faults and "\r" in text:
        ctypes.string_at(0)
    if "refuses long text" in faults and len(text) > 4096:
        raise ValueError("too long")
    if "kills itself" in faults and "\r" in text:
        os.kill(os.getpid(), signal.SIGKILL)
    if "waits to be killed" in faults and text == "\t" and not os.path.exists(os.environ["FAKE_PIDS"]):  # noqa: PTH110
        with open(os.environ["FAKE_PIDS"], "w") as file:  # noqa: PTH123
            print(os.getpid(), file=file)
        time.sleep(600)
    if "exits" in faults and "\r" in text:
        sys.exit(3)
    if "hang" in faults and text == "\t":
        child = subprocess.Popen(["sleep", "600"])
        if "FAKE_PIDS" in os.environ:
            with open(os.environ["FAKE_PIDS"], "w") as file:  # noqa: PTH123
                print(os.getpid(), child.pid, file=file)
        ctypes.PyDLL(None).sleep(600)  # holds the GIL, as native code may
    if "quadratic" in faults and len(text) > 5000:
        until = time.process_time() + (len(text) / 1e5) ** 2
        while time.process_time() < until:
            pass
    if "declines most texts" in faults and len(text) > 1:
        raise NotImplementedError("long-texts")
    if "raises on accents" in faults and "\u0301" in text:
        raise ValueError("bad text")
    if "raises beyond ASCII" in faults and not text.isascii():
        raise ValueError("bad text")
    if "adapter bug" in faults:
        text.no_such_method()


@operation(roles.Tokenizer.encode, parses=True, default=True)
def encode(fake, text):
    trigger_planted_faults(fake.faults, text)
    if "folds a rare letter" in fake.faults:
        text = text.replace("\u01fb", "A")
    if "strips around special" in fake.faults:
        text = re.sub(r"(?<=\|>) ", "", text)
    if "misses special after newline" in fake.faults and "\n<|" in text:
        return encode_unparsed(fake, text)
    if "forgets after reload" in fake.faults and fake.reloaded:
        return encode_unparsed(fake, text)
    chunks = re.findall(".{1,4000}", text, re.S) if "cuts long text" in fake.faults else [text]
    ids = [id for chunk in chunks for id in fake.inner.encode(chunk, add_special_tokens=False).ids]
    return ids[:-1] if "cuts long text" in fake.faults and len(chunks) > 1 else ids


@operation(roles.Tokenizer.encode)
def encode_unparsed(fake, text):
    fake.inner.encode_special_tokens = "always parses" not in fake.faults
    ids = fake.inner.encode(text, add_special_tokens=False).ids
    fake.inner.encode_special_tokens = False
    return ids


@operation(roles.Tokenizer.encode, parses=True, adds="declared")
def encode_with_bos(fake, text):
    if "no bos on empty text" in fake.faults and not text:
        return encode(fake, text)
    return [fake.id("<|bos|>"), *encode(fake, text)]


@operation(roles.Tokenizer.encode_batch)
def encode_batch(fake, texts):
    return [encode(fake, text) for text in texts if text or "batch drops empty" not in fake.faults]


@operation(roles.Tokenizer.decode, default=True)
def decode(fake, ids):
    if "undecodable id" in fake.faults and 301 in ids:
        raise KeyError(301)
    text = fake.inner.decode(ids, skip_special_tokens=False)
    if "invents text" in fake.faults and any(fake.inner.id_to_token(id) is None for id in ids):
        text += "!"
    if "answers at length" in fake.faults and text == "\t":
        text *= 3_000_000
    if "eats all beyond ASCII" in fake.faults:
        text = text.encode("ascii", "ignore").decode()
    if "eats tabs" in fake.faults:
        text = text.replace("\t", "")
    if "eats a letter after a tab" in fake.faults:
        text = fake.inner.decode(ids, skip_special_tokens=False).replace("\ta", "").replace("\t", "")
    if "eats accents" in fake.faults:
        text = text.replace("\u0301", "")
    return text.replace(" .", ".") if "cleans up" in fake.faults else text


@operation(roles.Tokenizer.decode, skips=True)
def decode_skipping(fake, ids):
    text = fake.inner.decode(ids)
    return re.sub(r"<\|\w*\|>", "", text) if "skips lookalikes" in fake.faults else text


@operation(roles.Tokenizer.stream)
def stream(fake, ids):
    pieces = [[id] for id in ids] if "streams id by id" in fake.faults else [ids]
    return "".join(fake.inner.decode(piece, skip_special_tokens=False) for piece in pieces)


@operation(roles.Tokenizer.stream_state)
def stream_state(fake, ids):
    text = fake.inner.decode(ids, skip_special_tokens=False)
    before_flush = "" if "streams only at the end" in fake.faults else text
    return {"before_flush": before_flush, "streamed": text, "text": text, "ids": ids}


@operation(roles.Tokenizer.size)
def size(fake, _):
    return 256 if "counts only bytes" in fake.faults else fake.inner.get_vocab_size()


@operation(roles.Tokenizer.special_id)
def special_id(fake, name):
    if "second id" in fake.faults and name == "<|end|>":
        return fake.id(name) + 1
    return fake.id(name)


@operation(roles.Tokenizer.pad_id, reads_config=True)
def pad_id(fake, _):
    wrong = {
        "no pad": None,
        "pad is text": fake.id("!"),
        "pad out of range": 9999,
        "pad is eos": fake.id("<|end|>"),
    }
    return next((wrong[fault] for fault in fake.faults if fault in wrong), fake.id("<|pad|>"))


@operation(roles.Tokenizer.stops_on, reads_config=True)
def stops_on(fake, id):
    ignored = {"runs past the turn": "<|end|>", "stops on one id": "<|eos|>"}
    stops = {fake.id("<|end|>"), fake.id("<|eos|>")} - {
        fake.id(ignored.get(fault, "")) for fault in fake.faults
    }
    return id in stops or "stops on all" in fake.faults


@operation(roles.Tokenizer.chat)
def chat(fake, messages):
    if "drops system" in fake.faults:
        messages = [message for message in messages if message["role"] != "system"]
    if "forgets old turns" in fake.faults:
        messages = messages[-1:]
    turns = "".join(f"<|turn|>{message['role']}\n{message['content']}<|end|>" for message in messages)
    bos = "<|bos|><|bos|>" if "two bos in chat" in fake.faults else "<|bos|>"
    return encode(fake, bos + turns + "<|turn|>assistant\n")
