"""Stand-ins for the routes that sample ids, written from the source of vLLM 0.32 and SGLang 1.0."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web

from actors import Sampled


@dataclass
class Server:
    url: str = ""
    bodies: list = field(default_factory=list)


def spans(sampled):
    return [{"version": str(sampled.version or "default"), "start": 0, "end": len(sampled.token_ids)}]


def vllm_generate(body, sampled):
    pairs = zip(sampled.token_ids, sampled.logprobs, strict=True)
    logprobs = {
        "content": [{"token_id": token, "logprob": each, "top_logprobs": []} for token, each in pairs]
    }
    choice = {"index": 0, "finish_reason": sampled.finish_reason or "stop", "token_ids": sampled.token_ids}
    return {"choices": [choice | {"logprobs": logprobs, "weight_versions": spans(sampled)}]}


def vllm_completions(body, sampled):
    choice = {"text": "", "finish_reason": sampled.finish_reason or "stop"}
    if body.get("return_token_ids"):
        choice |= {"token_ids": sampled.token_ids, "prompt_token_ids": body["prompt"]}
    top = [
        {f"token_id:{token}": each} for token, each in zip(sampled.token_ids, sampled.logprobs, strict=True)
    ]
    return {"choices": [choice | {"logprobs": {"token_logprobs": sampled.logprobs, "top_logprobs": top}}]}


SGLANG_SETTINGS = {"max_new_tokens", "stop", "stop_token_ids", "temperature", "top_p", "top_k", "min_p"}
SGLANG_SETTINGS |= {"frequency_penalty", "presence_penalty", "repetition_penalty", "sampling_seed"}


def sglang_generate(body, sampled):
    assert body["sampling_params"].keys() <= SGLANG_SETTINGS
    assert body["sampling_params"]["top_k"] != 0
    meta = {"finish_reason": {"type": sampled.finish_reason or "stop"}, "weight_versions": spans(sampled)}
    if body.get("return_logprob"):
        pairs = zip(sampled.logprobs, sampled.token_ids, strict=True)
        meta["output_token_logprobs"] = [[each, token, None] for each, token in pairs]
    return {"text": "", "output_ids": sampled.token_ids, "meta_info": meta}


ROUTES = {
    "vllm": ("/inference/v1/generate", "token_ids", vllm_generate),
    "vllm without scale-out": ("/v1/completions", "prompt", vllm_completions),
    "sglang": ("/generate", "input_ids", sglang_generate),
}


@asynccontextmanager
async def serving(kind, sample, tokenizer, prefix=""):
    """`sample` is a sampling function that gives a `Sampled`, or else a response to send as it is."""
    server, (path, prompt_field, write) = Server(), ROUTES[kind]

    async def generate(request):
        server.bodies.append(body := await request.json())
        sampled = await sample(body[prompt_field], body.get("sampling_params", body))
        if isinstance(sampled, web.Response):
            return web.Response(body=sampled.body, status=sampled.status, content_type="application/json")
        if path == "/v1/completions" and len(sampled.token_ids) > (most := body.get("max_tokens") or 16):
            sampled = Sampled(sampled.token_ids[:most], sampled.logprobs[:most], "length")
        return web.json_response(write(body, sampled))

    async def tokenize(request):
        tokens = tokenizer.encode((await request.json())["prompt"], add_special_tokens=False)
        return web.json_response({"tokens": tokens, "max_model_len": 4096})

    async def models(request):
        return web.json_response({"data": [{"id": "served", "max_model_len": 4096}]})

    async def forbidden(request):
        return web.json_response({"error": {"message": "Forbidden"}}, status=403)

    app = web.Application()
    app.router.add_post(prefix + path, generate)
    app.router.add_post(f"{prefix}/tokenize", tokenize)
    app.router.add_get(f"{prefix}/v1/models", models)
    if kind == "vllm without scale-out":
        app.router.add_post(f"{prefix}/inference/v1/generate", forbidden)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        server.url = f"http://127.0.0.1:{runner.addresses[0][1]}{prefix}/v1"
        yield server
    finally:
        await runner.cleanup()
