"""A tokenizer whose bug is selected by $FICKLE, so that one script can be run with and without the bug."""

import json
import os
import signal
import sys
import time

from llm_conformance.adapters.protocol import Adapter, Load, operation, provides

ADAPTER = Adapter("fickle", "", identify=lambda program: ("1.0", ""), environ={"FICKLE_READY": "yes"})


class Panic(BaseException):
    pass


@provides("tokenizer")
def tokenizer_of(model, context):
    from llm_conformance.fixtures.assets import BuiltFolder

    folder = model.folder
    if "FICKLE_BUILT" in os.environ:
        folder = BuiltFolder(
            convert, {"source": folder}, copied_into_bundle=os.environ["FICKLE_BUILT"] == "bundled"
        )
    return Load(load, {"file": folder / "tokenizer.json"}, theirs=True)


def convert(out, source):
    (out / "tokenizer.json").write_bytes((source / "tokenizer.json").read_bytes())


def load(file):
    assert os.environ["FICKLE_READY"]
    if os.environ["FICKLE"] == "unloadable":
        raise ValueError(f"cannot load {file}")
    return {token["content"]: token["id"] for token in json.loads(file.read_bytes())["added_tokens"]}


@operation("tokenizer.special_id")
def special_id(table, name):
    bug = os.environ["FICKLE"] if "</script>" in name else ""
    if bug == "wrong":
        return name
    if bug == "once" and "worker" in sys.argv[0]:
        return -1
    if bug == "raises":
        raise KeyError(name)
    if bug == "panics":
        raise Panic(name)
    if bug == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    if bug == "exits":
        os._exit(2)
    if bug == "hangs":
        time.sleep(60)
    return table[name]
