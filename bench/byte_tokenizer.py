"""A tokenizer that needs no transformers. Its tokens are bytes, and its chat template is ChatML."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

START, END = 256, 257
_SPECIAL = {START: "<|im_start|>", END: "<|im_end|>"}
_SPLIT = re.compile(r"(<\|im_start\|>|<\|im_end\|>)")


class _Added(NamedTuple):
    content: str
    special: bool = True


class ByteTokenizer:
    """The part of a transformers tokenizer's interface that `TokenModel` uses."""

    chat_template = "ChatML with tools"
    eos_token_id = END

    def __init__(self) -> None:
        self.added_tokens_decoder = {number: _Added(text) for number, text in _SPECIAL.items()}

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        numbers = {text: [number] for number, text in _SPECIAL.items()}
        return [token for part in _SPLIT.split(text) for token in numbers.get(part) or part.encode()]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        special = {number: b"" if skip_special_tokens else text.encode() for number, text in _SPECIAL.items()}
        return b"".join(special[each] if each > 255 else bytes([each]) for each in ids).decode(
            errors="replace"
        )

    def apply_chat_template(
        self, messages: list[dict[str, Any]], *, tools: Any, add_generation_prompt: bool, **_: Any
    ) -> str:
        turns = [("tools", json.dumps(tools))] if tools else []
        for message in messages:
            calls = (json.dumps(call["function"]) for call in message.get("tool_calls") or ())
            turns.append(
                (message["role"], message["content"] + "".join(f"<tool_call>{c}</tool_call>" for c in calls))
            )
        text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
        return text + "<|im_start|>assistant\n" * add_generation_prompt
