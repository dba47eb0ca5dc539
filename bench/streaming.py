"""A stand-in model that streams each reply in 500 chunks, shaped as vLLM's are.

They are written at once, so a client's time goes to reading chunks, and hardly any to waking for them.
"""

import orjson

from bench.standin import COMPLETION, Model, serve
from bench.workload import CHUNKS

_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def _stream() -> bytes:
    frame = {name: COMPLETION[name] for name in ("id", "created", "model")} | {
        "object": "chat.completion.chunk"
    }

    def event(delta: dict[str, str], finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return orjson.dumps(frame | {"choices": [choice]})

    events = [
        event({"role": "assistant", "content": ""}),
        *(event({"content": text}) for text in CHUNKS),
        event({}, "stop"),
        orjson.dumps(frame | {"choices": [], "usage": COMPLETION["usage"]}),
        b"[DONE]",
    ]
    chunks = [*(b"data: %b\n\n" % each for each in events), b""]
    return _HEAD + b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)


if __name__ == "__main__":
    serve(Model(0, _stream()))
