"""Loaded by schemathesis. Nearly every body that it makes is refused for some field, which hides what the others do.

So each field's value is also sent alone, in a body that is otherwise sound. The server's log shows how those end.
"""

import json

import requests
import schemathesis

SAID = {"messages": [{"role": "user", "content": "a"}]}
SOUND = {
    "chat/completions": SAID | {"max_tokens": 2},
    "completions": {"prompt": "a", "max_tokens": 2},
    "responses": {"input": "a", "max_output_tokens": 2},
    "messages": SAID | {"max_tokens": 2},
    "messages/count_tokens": SAID,
    "tokenize": SAID,
    "detokenize": {"tokens": [5]},
    "embeddings": {"input": "a"},
    "classify": {"input": "a"},
    "score": {"queries": "a", "documents": "b"},
    "rerank": {"query": "a", "documents": ["b"]},
}
sent = set()
session = requests.Session()
session.trust_env = False


@schemathesis.hook
def after_call(context, case, response):
    sound = SOUND.get(case.path.removeprefix("/v1").removeprefix("/v2")[1:])
    for name, value in case.body.items() if sound and isinstance(case.body, dict) else ():
        if (mark := (case.path, body := json.dumps(sound | {name: value}, default=repr))) not in sent:
            sent.add(mark)
            session.post(response.request.url, body, headers={"Content-Type": "application/json"}, timeout=120)
