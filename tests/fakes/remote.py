"""A fake runtime that is an external server. Its only operation looks up a token's id."""

import json
import os
import urllib.request

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Adapter, Load, Url, operation, provides


def identify(url):
    return "1.0", url


ADAPTER = Adapter("remote", "", identify=identify, url=Url("--remote-url", "REMOTE_KEY"))


@provides(roles.Tokenizer)
def tokenizer_of(model, context):
    return Load(connect, {"url": context.url, "key": os.environ["REMOTE_KEY"]})


def connect(url, key):
    return url, {"Authorization": key}


@operation(roles.Tokenizer.special_id)
def special_id(server, name):
    url, headers = server
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, name.encode(), headers)) as reply:
        return json.load(reply)
