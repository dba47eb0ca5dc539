"""One model's calls: sending, reading, retrying, and waiting out outages."""

import logging
import random
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import anyio
from anyio import Event, sleep

from actors.hooks.shortages import wait_for_shortage
from actors.models.client_settings import ClientSettings
from actors.models.endpoint import LONG_KEY, Endpoint
from actors.models.failures import RequestFailure, error_in, requested_wait
from actors.models.health import Health
from actors.models.limiter import EndpointLimiter
from actors.models.litellm import LiteLLM
from actors.models.rate_limits import TokenEstimator
from actors.models.replies import Incomplete, field_of, make_reply, parse_body
from actors.models.request_writer import Written
from actors.models.routing import Replica, Router
from actors.models.streams import ReplyStream
from actors.models.transport import (
    DESCRIPTOR_REMEDY,
    NoResponse,
    OutOfDescriptors,
    Response,
    Route,
    TimedOut,
    Transport,
)
from actors.runs.list_prices import has_list_price
from protocol.chat import Attempt, ModelCall, Reply
from protocol.context import (
    RuntimeResources,
    Trouble,
    call_model,
    current_episode,
    patient_episode,
    reachable_episode,
)
from protocol.errors import ContextOverflow, FatalModelError, ModelError, Shortage
from protocol.json_data import dumps
from protocol.logs import log

FIRST_BACKOFF = 0.5
LONGEST_BACKOFF = 8.0
_NEVER_ANSWERED = "it has not answered in this run, so check that the server is running, and check --base-url"
_CHECK_POLL = 0.05
_jitter = random.Random()


@dataclass(slots=True)
class _Tries:
    """One call's failures so far."""

    first_failed: float
    last_failed: float
    retries: int = 0
    has_seen_endpoint_work: bool = False

    def saw_endpoint_work(self) -> bool:
        """Returns True the first time. Earlier failures may have been an outage, so they count as one."""
        is_news, self.has_seen_endpoint_work = not self.has_seen_endpoint_work, True
        if is_news:
            self.retries = min(self.retries, 1)
        return is_news

    def start_again(self) -> None:
        self.first_failed = self.last_failed = time.monotonic()
        self.retries, self.has_seen_endpoint_work = 0, False


class Client:
    """What all calls of one model share: its endpoints' limits and health, and what they refuse."""

    def __init__(self, settings: ClientSettings, limiters: dict[Hashable, EndpointLimiter]) -> None:
        """`limiters` may hold those of other models, and gains this one's."""
        endpoints, rate_limits, timeout = settings.endpoints, settings.rate_limits, settings.timeout
        self._replicas = [
            Replica(
                endpoint,
                Route(endpoint.url, endpoint.headers, timeout, settings.ca_file, settings.silence_timeout),
                limiters.setdefault(
                    (_limited_as(endpoint), rate_limits), EndpointLimiter(rate_limits, timeout)
                ),
            )
            for endpoint in endpoints
        ]
        self._router = Router(self._replicas) if len(endpoints) > 1 else None
        self._estimator = TokenEstimator() if rate_limits.tokens_per_minute else None
        self._timeout, self._retries = timeout, settings.retries
        self._provider = endpoints[0].provider
        has_list_price(endpoints[0].model, self._provider)  # Imports the prices here, off the event loop.
        self._writer = settings.new_writer()
        self._litellm = LiteLLM(timeout) if self._provider == "litellm" else None
        secrets = {key for endpoint in endpoints for key in endpoint.secrets()}
        self._long_keys = [key.encode() for key in secrets if len(key) >= LONG_KEY]
        self._has_connected = False
        self._health = Health()
        could_be_llama_cpp = self._provider is None and all(
            replica.route.url.path == self._writer.dialect.request_path("/v1") for replica in self._replicas
        )
        self._ignores_tools: bool | None = None if could_be_llama_cpp else False
        self._asking: Event | None = None

    async def ignores_tools(self, pool: RuntimeResources) -> bool:
        """llama.cpp takes `tools` without complaint when its chat template has none, but /props admits it."""
        if self._asking is not None:
            await self._asking.wait()
        elif self._ignores_tools is None:
            self._asking = asking = Event()
            try:
                for replica in self._replicas:
                    response = await pool.get(Transport).peek(replica.route, "/props")
                    if response is not None and response.status != 503:
                        break
                if response is None:  # If it serves chat but not this, later episodes need not wait again.
                    self._ignores_tools = False if self._has_connected else None
                elif response.status != 503:  # llama.cpp answers 503 while it loads.
                    supported = field_of(parse_body(response.body), "chat_template_caps", "supports_tools")
                    self._ignores_tools = supported is False
            finally:
                self._asking = None
                asking.set()
        return bool(self._ignores_tools)

    async def ask(self, pool: RuntimeResources, path: str, body: dict[str, Any]) -> Any:
        """Posts to a route that the server may not have, once. Returns its answer, or None."""
        with suppress(NoResponse):
            response = await pool.get(Transport).post(self._replicas[0].route_to(path), dumps(body))
            return parse_body(response.body) if response.status == 200 else None
        return None

    async def call(self, pool: RuntimeResources, request: dict[str, Any], call: ModelCall) -> Reply:
        """Sends `request`, with retries, and fills in `call` as it goes."""
        transport, tries = pool.get(Transport), None
        while not isinstance(outcome := await self._send(transport, request, call), Reply):
            if outcome.kind != "retry":
                raise self._error(outcome, call)
            tries = tries or _Tries(time.monotonic(), time.monotonic())
            if await self._waited_out_outage(transport, request, call, outcome, tries):
                continue
            if self._is_exhausted(tries, outcome):
                raise self._error(outcome, call)
            await self._back_off(tries, outcome)
        return outcome

    async def _back_off(self, tries: _Tries, failure: RequestFailure) -> None:
        backoff = min(FIRST_BACKOFF * 2 ** min(tries.retries, 16), LONGEST_BACKOFF) * _jitter.uniform(0.75, 1)
        # Jitter only adds to the server's figure. Without any, refused calls would return as one wave.
        wait = failure.wait * _jitter.uniform(1, 1.1) or backoff
        log(logging.INFO, "model_retry", current_episode.get(), error=failure.message, wait=round(wait, 3))
        tries.last_failed = time.monotonic()
        await sleep(wait)
        tries.retries += 1
        if patient_episode() and self._health.has_answered_since(tries.first_failed):
            tries.saw_endpoint_work()

    def _is_exhausted(self, tries: _Tries, failure: RequestFailure) -> bool:
        return tries.retries >= self._retries or failure.wait > self._timeout

    async def _waited_out_outage(
        self,
        transport: Transport,
        request: dict[str, Any],
        call: ModelCall,
        failure: RequestFailure,
        tries: _Tries,
    ) -> bool:
        """Returns True if the failure may have been an outage, and the request is to be sent again now."""
        if (context := reachable_episode()) is not None:
            context.call_waits(call.id, True)
        if (context := patient_episode()) is None:
            return False
        cause = f"{failure.endpoint}: {failure.message}"
        context.begin_wait(call.id, Trouble("retry", call.model, cause))
        is_exhausted = self._is_exhausted(tries, failure)
        if not (is_exhausted or failure.timed_out or self._health.is_down):
            return False

        if failure.rate_limited and not self._health.has_answered_since(tries.last_failed):
            if self._health.is_check_due():  # A limit on tokens lets a tiny request through, so none is sent.
                self._health.check_failed(failure.wait)
        elif await self._is_working(transport, request["model"]):
            return failure.wait <= self._timeout and tries.saw_endpoint_work()
        if context.begin_wait(call.id, Trouble("outage", call.model, cause)):
            await self._health.wait_for_recovery_or_turn()
            tries.start_again()
            return True
        if is_exhausted:  # Every other episode would sit out the same retries, and then fail.
            raise FatalModelError(f"{cause}; {_NEVER_ANSWERED}", status=call.attempts[-1].status)
        return False

    async def _is_working(self, transport: Transport, model: str) -> bool:
        """Whether the endpoint answers other requests now. If none has shown that, it sends a tiny one."""
        health, since = self._health, time.monotonic()
        while health.is_checking and not health.is_down:  # noqa: ASYNC110 - it may be on another loop.
            await anyio.sleep(_CHECK_POLL)
        if health.has_answered_since(since) or not health.is_check_due():
            return not health.is_down

        async def check(call: ModelCall) -> Reply:
            request = self._writer.tiny_request(model)
            if isinstance(outcome := await self._send(transport, request, call, goes_first=True), Reply):
                return outcome
            if outcome.kind == "retry" and not health.has_answered_since(since):
                health.check_failed(outcome.wait)
            raise ModelError(outcome.message)

        health.is_checking = True
        try:
            with suppress(ModelError):
                await call_model(model, None, check, self._provider)
        finally:
            health.is_checking = False
        return not health.is_down

    async def _send(
        self, transport: Transport, request: dict[str, Any], call: ModelCall, *, goes_first: bool = False
    ) -> Reply | RequestFailure:
        """One try, which includes whatever uses no retry: another endpoint, or a parameter fewer."""
        router, replica, failed = self._router, self._replicas[0], list[Replica]()
        has_waited, shortages = bool(call.attempts), 0
        while True:
            tokens = self._estimator.of(request) if self._estimator else 0
            if router:
                replica = router.choose(current_episode.get(), failed, time.perf_counter())
            if not replica.limiter.try_acquire(tokens):
                has_waited = True
                if not await _wait_for(replica.limiter, tokens, call, goes_first):
                    continue
            if has_waited:
                await _ask_to_send(replica.limiter, call)
            outcome, has_waited = await self._attempt(transport, replica, request, tokens, call), False
            if isinstance(outcome, Reply):
                if router:
                    router.answered(replica, current_episode.get())
                return outcome
            if router and outcome.broken:
                router.failed(replica, outcome.message, time.perf_counter())
                failed.append(replica)
            if outcome.kind == "no_descriptor":
                call.attempts.pop()  # Nothing was sent.
                await _wait_for_descriptor(outcome.message, shortages := shortages + 1)
            elif outcome.kind != "drop" and not (router and outcome.broken and router.has_another(failed)):
                return replace(outcome, endpoint=replica.endpoint.base_url)
            if (context := reachable_episode()) is not None:  # The budget may have run out meanwhile.
                context.call_waits(call.id, bool(call.attempts))
                has_waited = True

    async def _attempt(
        self, transport: Transport, replica: Replica, request: dict[str, Any], tokens: int, call: ModelCall
    ) -> Reply | RequestFailure:
        """Sends the request once. It always releases the caller's slot in the endpoint's limiter."""
        try:
            written = self._writer.write(request, call)
            context = current_episode.get()
            body = dumps(written.body) if context is None else context.encoder.encode(written.body)
        except BaseException:
            replica.limiter.release()
            raise
        started, began = time.time(), time.monotonic()
        status = stream = None
        outcome: Reply | RequestFailure = _ABANDONED
        try:
            if self._litellm is not None:
                response = await self._litellm.post(replica.endpoint, body)
            elif "stream" in written.body:
                stream = ReplyStream(self._writer.dialect.new_assembler())
                response = await transport.post(replica.route, body, stream, written.headers)
            else:
                route = replica.route if written.path is None else replica.route_to(written.path)
                response = await transport.post(route, body, None, written.headers)
            self._has_connected, status = True, response.status
            outcome = self._read(replica.endpoint, response, written, call)
            if stream is not None and isinstance(outcome, Reply):
                call.time_to_first_token = stream.time_to_first_token
            if isinstance(outcome, Reply) or outcome.kind != "retry":
                self._health.answered(began)
        except NoResponse as lost:
            self._has_connected |= lost.connected
            # Once some calls have got through, others need only wait for those to free their connections.
            if isinstance(lost, OutOfDescriptors):
                can_wait = self._has_connected or patient_episode() is not None
                outcome = RequestFailure("no_descriptor" if can_wait else "retry", str(lost))
            else:
                timed_out = isinstance(lost, TimedOut)
                outcome = RequestFailure(
                    "retry", str(lost), overloaded=timed_out, broken=True, timed_out=timed_out
                )
        finally:
            seconds, error = time.monotonic() - began, None
            if self._estimator and status is not None:  # With no answer, what the server counted is unknown.
                used = self._estimator.used(call.usage, tokens) if isinstance(outcome, Reply) else 0
                replica.limiter.correct(used - tokens)
            if isinstance(outcome, RequestFailure):
                error = outcome.message
                replica.limiter.release(refused=outcome.overloaded)
            else:
                replica.limiter.release(answered_in=seconds)
            where = replica.endpoint.base_url if self._router else None
            call.attempts.append(Attempt(started, seconds, status, error, where))
        return outcome

    def _read(
        self, endpoint: Endpoint, response: Response, written: Written, call: ModelCall
    ) -> Reply | RequestFailure:
        content = response.body
        for key in self._long_keys:
            content = content.replace(key, b"[key]")
        body = parse_body(content)
        if (error := error_in(response.status, body)) is None:
            try:
                return self._writer.read_reply(body, call, written)
            except Incomplete as incomplete:
                return RequestFailure("retry", str(incomplete), broken=True)

        failure = self._writer.read_failure(response.status, response.headers, error, written)
        message = endpoint.scrub(failure.message)
        if failure.kind == "generation":  # The model's own mistake. Sampling again would inflate its score.
            problem = None if failure.detail else f"the server could not parse the model's output ({message})"
            call.finish_reason = "tool_use_failed"
            return make_reply(call, failure.detail, problem=problem)
        return replace(failure, message=message, wait=requested_wait(response.headers) or 0.0)

    def _error(self, failure: RequestFailure, call: ModelCall) -> ModelError:
        status, message = call.attempts[-1].status, f"{failure.endpoint}: {failure.message}"
        if failure.kind == "overflow":
            return ContextOverflow(message, status=status)
        if failure.kind == "fatal":
            return FatalModelError(f"{message.rstrip('.')}; {failure.detail}", status=status)
        if failure.kind == "fail":
            return ModelError(message, status=status)
        if not self._has_connected:  # Not an outage: every other episode would sit out the same retries.
            return FatalModelError(f"{message}; {_NEVER_ANSWERED}")
        if failure.wait > self._timeout:
            message += f" (it asks for a wait of {failure.wait:.0f} s, longer than --request-timeout)"
        return ModelError(
            f"{message}; gave up after attempt {len(call.attempts)}", status=status, retriable=True
        )


_ABANDONED = RequestFailure("fail", "the request was abandoned")


def _limited_as(endpoint: Endpoint) -> Hashable:
    """A provider limits each model and key apart. One's own server is limited as a whole."""
    return endpoint.url, endpoint.provider and (endpoint.model, frozenset(endpoint.secrets()))


async def _wait_for(limiter: EndpointLimiter, tokens: int, call: ModelCall, goes_first: bool) -> bool:
    if (context := reachable_episode()) is not None:
        context.call_waits(call.id, bool(call.attempts))
    began = time.perf_counter()
    try:
        return await limiter.acquire(tokens, goes_first=goes_first)
    finally:
        call.held += time.perf_counter() - began


async def _ask_to_send(limiter: EndpointLimiter, call: ModelCall) -> None:
    """After a wait, checks the run's budget again. If that is spent, the run will cancel this call."""
    context, may_send = reachable_episode(), False
    try:
        may_send = context is None or await context.may_send(call.id)
    finally:
        if not may_send:
            limiter.release()
    if not may_send:
        await anyio.sleep_forever()


async def _wait_for_descriptor(message: str, tries: int) -> None:
    if (context := patient_episode()) is not None:
        await wait_for_shortage(context, Shortage("file descriptors", DESCRIPTOR_REMEDY), tries)
        return
    if (context := reachable_episode()) is not None:
        context.add_note(message)
    await sleep(FIRST_BACKOFF * _jitter.random())
