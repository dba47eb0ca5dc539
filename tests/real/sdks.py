"""Calls a server through the official SDKs, and puts their replies in terms that all three APIs share."""

import json

import anthropic
import openai
from pydantic import BaseModel

from tests.models.games import HELLO
from tests.providers import Tokens
from tests.providers.samples import Meaning


def client_for(api, url, *, strict=True, key="key"):
    """With `strict` the SDK validates each body and event, where by default it takes anything."""
    options = {"api_key": key, "max_retries": 0, "_strict_response_validation": strict}
    if api == "messages":
        http = anthropic.DefaultAsyncHttpxClient(trust_env=False)
        return anthropic.AsyncAnthropic(base_url=url.removesuffix("/v1"), http_client=http, **options)
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(base_url=url, http_client=http, **options)


def route_of(api, client):
    """The SDK's object for this API, and the least request that it takes."""
    match api:
        case "chat":
            return client.chat.completions, {"model": "m", "messages": HELLO}
        case "responses":
            return client.responses, {"model": "m", "input": HELLO}
    return client.messages, {"model": "m", "messages": HELLO, "max_tokens": 100}


async def events(api, url, **request):
    async with client_for(api, url) as client:
        route, least = route_of(api, client)
        async with await route.create(stream=True, **least | request) as stream:
            return [event async for event in stream]


async def reply(api, url, *, stream, strict=True, key="key", **request):
    """The whole reply. If it is streamed, the SDK's own helper assembles it."""
    async with client_for(api, url, strict=strict, key=key) as client:
        route, least = route_of(api, client)
        if not stream:
            return await route.create(**least | request)
        if api == "chat":
            least["stream_options"] = {"include_usage": True}
        async with route.stream(**least | request) as assembling:
            seen = [event async for event in assembling]
            match api:
                case "chat":
                    return assembling.current_completion_snapshot
                case "responses":
                    return seen[-1].response
            return await assembling.get_final_message()


def meaning_of(api, body):
    return {"chat": chat_meaning, "responses": responses_meaning, "messages": messages_meaning}[api](body)


def chat_meaning(body):
    message, usage = body.choices[0].message, body.usage
    prompt, completion = usage.prompt_tokens_details, usage.completion_tokens_details
    tokens = Tokens(
        usage.prompt_tokens,
        usage.completion_tokens,
        cached=prompt.cached_tokens,
        cache_write=prompt.cache_write_tokens,
        reasoning=completion.reasoning_tokens,
    )
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
    return Meaning(
        message.content or "", getattr(message, "reasoning_content", ""), calls, tokens, body.model
    )


def responses_meaning(body):
    usage = body.usage
    tokens = Tokens(
        usage.input_tokens,
        usage.output_tokens,
        cached=usage.input_tokens_details.cached_tokens,
        cache_write=usage.input_tokens_details.cache_write_tokens,
        reasoning=usage.output_tokens_details.reasoning_tokens,
    )
    reasoning = "".join(part.text for item in of_type("reasoning", body.output) for part in item.summary)
    calls = [(item.name, json.loads(item.arguments)) for item in of_type("function_call", body.output)]
    return Meaning(body.output_text, reasoning, calls, tokens, body.model)


def messages_meaning(body):
    usage = body.usage
    tokens = Tokens(
        usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
        usage.output_tokens,
        cached=usage.cache_read_input_tokens,
        cache_write=usage.cache_creation_input_tokens,
        reasoning=usage.output_tokens_details.thinking_tokens,
    )
    text = "".join(block.text for block in of_type("text", body.content))
    reasoning = "".join(block.thinking for block in of_type("thinking", body.content))
    calls = [(block.name, block.input) for block in of_type("tool_use", body.content)]
    return Meaning(text, reasoning, calls, tokens, body.model)


def of_type(kind, items):
    return [item for item in items if item.type == kind]


def unknown_fields(value):
    """The names of the fields, at any depth, that the SDK's types do not have."""
    if isinstance(value, list):
        return set().union(*map(unknown_fields, value))
    if isinstance(value, BaseModel):
        known = [getattr(value, name) for name in type(value).model_fields]
        return set(value.model_extra or ()) | unknown_fields(known)
    return set()


def as_history(api, body):
    """The reply as a later request holds it, less what the SDK's helpers add for their own use."""
    added = {"parsed", "parsed_arguments", "parsed_output", "index"}

    def plain(value):
        if isinstance(value, dict):
            return {name: plain(item) for name, item in value.items() if name not in added}
        return [plain(item) for item in value] if isinstance(value, list) else value

    whole = plain(body.to_dict(exclude_none=True, warnings=False))
    match api:
        case "chat":
            return [whole["choices"][0]["message"]]
        case "responses":
            return whole["output"]
    return [{"role": "assistant", "content": whole["content"]}]
