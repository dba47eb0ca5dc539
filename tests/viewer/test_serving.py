import threading
from contextlib import asynccontextmanager, suppress

import aiohttp
import anyio
import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors import Runtime, load_environment, run_episodes
from actors.service.auth import ApiKeys, CookieSigner
from actors.service.caps import Caps
from actors.service.catalogue import Catalogue
from actors.service.state import ServiceState
from actors.service.viewer import local_viewer
from actors.viewer import episode_views, match_socket
from tests.service.support import KEY, MatchSocket, metric, moves, playing, serving, walks
from tests.standin import stand_in
from tests.toys import Gate, one
from tests.viewer.support import mixed

pytestmark = pytest.mark.anyio


async def test_the_cookie_opens_the_viewer_and_nothing_else(tmp_path):
    await mixed(tmp_path / "first")
    async with serving(runs=tmp_path) as client:
        del client.headers["X-API-Key"]
        page = await client.get("/viewer", follow_redirects=True)
        assert 'data-mode="signed-out"' in page.text
        assert "default-src 'none'" in page.headers["content-security-policy"]
        assert (await client.get("/viewer/api/runs")).status_code == 401
        assert (await client.post("/viewer/sign-in", headers={"X-API-Key": "no"})).status_code == 401

        cookie = (await client.post("/viewer/sign-in", headers={"X-API-Key": KEY})).headers["set-cookie"]
        assert {"HttpOnly", "SameSite=strict"} <= set(cookie.split("; "))
        assert KEY not in cookie
        client.headers["Cookie"] = cookie.partition(";")[0]
        assert (await client.get("/viewer/api/runs")).json()["runs"][0]["name"] == "first"
        assert (await client.get("/viewer/api/run", params={"run": ".."})).status_code == 404
        assert (await client.get("/v1/runs")).status_code == 401
        assert (await client.post("/viewer/sign-in")).status_code == 401
        assert (await client.post("/viewer/sign-out")).status_code == 200
        assert (await client.get("/viewer/api/runs")).status_code == 401


def test_signing_out_ends_only_that_cookie_and_each_service_names_its_own():
    signer = CookieSigner()
    mine, theirs = ([(b"cookie", f"{signer.name}={signer.issue()}".encode())] for _ in range(2))
    signer.revoke(mine)
    assert (signer.accept(mine), signer.accept(theirs)) == (False, True)
    assert signer.name != CookieSigner().name


@given(st.binary(max_size=20), st.integers(0, 91))
def test_only_an_unaltered_cookie_from_the_same_signer_is_accepted(other, at):
    signer = CookieSigner()
    cookie = signer.issue()

    def accepts(text, by=signer):
        return by.accept([(b"cookie", other + f"; {by.name}={text}; a=b".encode())])

    assert accepts(cookie)
    assert not accepts(cookie, by=CookieSigner())
    assert not accepts(cookie[:at] + ("2" if cookie[at] == "1" else "1") + cookie[at + 1 :])


def test_a_cookie_expires():
    signer = CookieSigner(lifetime_seconds=-1)
    assert not signer.accept([(b"cookie", f"{signer.name}={signer.issue()}".encode())])


async def test_the_local_viewer_answers_only_to_a_loopback_name(tmp_path):
    async with Runtime() as runtime:
        state = ServiceState(
            runtime, ApiKeys([]), Catalogue(walks(), {}, {}, {}, {}, Caps()), Caps(), tmp_path
        )
        transport = httpx.ASGITransport(local_viewer(state, lambda env: env.baselines))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:1") as client:
            for host, status in {"localhost:9": 200, "site.test": 400, "localhost.site.test": 400}.items():
                assert (await client.get("/api/runs", headers={"Host": host})).status_code == status
            assert (await client.post("/api/runs", content=" " * 2**21)).status_code == 405
            assert "page" in (await client.get("/api/runs?page=-1")).json()["detail"]
            assert (await client.get("/api/menu?game=other.py")).status_code == 422
            assert (await client.get("/api/menu")).json()["tasks"] == ["0", "1", "2"]


async def test_a_races_events_are_sent_in_lock_step_and_a_failed_lane_has_no_reward():
    async def two(turn):
        await anyio.sleep(0.01)
        return 2

    async def broken(turn):
        raise RuntimeError("no")

    async with (
        serving(walks(one=one, two=two, broken=broken), on_a_socket=True) as client,
        playing(client, "broken", "one", "two") as match,
    ):
        sent = await match.until("result")
    assert [f"{each['event']} {each['data'].get('lane', '')}".strip() for each in sent] == [
        *("meta", "reset broken", "reset one", "reset two", "done broken", "step one", "step two"),
        *("step one", "done one", "step two", "done two", "result"),
    ]
    assert [each["data"]["reward"] for each in sent if each["event"] == "done"] == [None, 2, 4]
    assert sent[-1]["data"]["places"] == [["two", 1], ["one", 2], ["broken", None]]


async def test_a_person_takes_a_lane_and_an_unparsable_move_costs_no_turn():
    async with serving(on_a_socket=True) as client, playing(client, "random", "you", game="sokoban") as match:
        assert "Steps used: 0" in (await match.until("your_turn"))[-1]["data"]["briefing"]
        await match.send(move='{"actions": ["sideways"]}')
        assert "not a move" in (await match.until("move_refused"))[-1]["data"]["message"]
        await match.send(other=1)
        assert "other" in (await match.until("move_refused"))[-1]["data"]["message"]
        await match.send(move='{"actions": ["up"]}')
        sent = [each["data"] for each in await match.until("your_turn") if each["event"] == "step"]
    assert [(each["lane"], each["turn"]) for each in sent] == [("you", 1), ("random", 1)]
    assert sent[0]["step"]["action"] == ["up"]


async def test_a_task_is_the_same_in_a_match_as_in_a_run():
    result = await run_episodes(env=await load_environment("sokoban"), policy="solver", max_tasks=1)
    async with serving(on_a_socket=True) as client, playing(client, "solver", game="sokoban") as match:
        assert (await match.until("reset"))[-1]["data"]["observation"] == result.episodes[0].initial


async def test_a_person_who_never_moves_times_out_and_gets_no_reward():
    async with (
        serving(walks(), on_a_socket=True, caps={"idle_seconds": 0.01}) as client,
        playing(client, "you") as match,
    ):
        end = (await match.until("done"))[-1]["data"]
    assert (end["reward"], end["explanation"]) == (
        None,
        "TimeoutError in policy: no move was made for 0.01 s",
    )


async def test_a_match_obeys_the_caps_and_ends_when_its_page_disconnects():
    gate = Gate()

    async def held(turn):
        await gate.hold()

    async def refusal(*lanes, **settings):
        async with playing(client, *lanes, **settings) as match:
            [refused] = await match.until("refused")
        return refused["data"]["message"]

    caps = {"runs": 1, "environments": 1}
    async with serving(walks(held=held, one=one), on_a_socket=True, caps=caps) as client:
        assert "at its cap of 1 environments" in await refusal("held", "one")
        assert "no policy" in await refusal("code.py:run")
        assert KEY not in await refusal(KEY)
        assert "no environment" in await refusal("one", game="code.py")
        assert "base_url" in await refusal("one", base_url="x")
        assert "may not set" in await refusal("one", args={"a": 1})
        assert "from 0 to 2" in await refusal("one", task=3)
        assert "not served by this viewer" in await refusal("one", token="another site's guess")
        async with playing(client, "held") as match:
            await match.until("reset")
            await gate.holding(1)
            assert "at its cap of 1 runs" in await refusal("one")
        with anyio.fail_after(20):
            await client.service._state.runs.capacity.wait_until_empty()
        assert gate.inside == await metric(client, 'episodes_cap_taken{cap="environments"}') == 0


async def test_the_models_that_the_operator_listed_can_play():
    async with stand_in(moves("up")) as model:
        settings = {"providers": {"mine": model.url}, "allow": {"mine": {"model": ["small"]}}}
        async with serving(caps={"steps": 1}, on_a_socket=True, **settings) as client:
            assert "mine:small" in (await client.get("/viewer/api/menu")).json()["policies"]
            async with playing(client, "mine:small", game="sokoban") as match:
                meta, _, played, done = await match.until("done")
    assert meta["data"]["lanes"] == [{"name": "mine:small", "model": "small"}]
    step = played["data"]["step"]
    assert (step["action"], step["prompt"][0]["role"]) == (["up"], "system")
    assert done["data"]["ending"] == "max_turns"


async def test_arguments_that_nest_too_deeply_are_refused():
    args = '{"difficulty": ' + "[" * 150 + "9" * 30 + "]" * 150 + "}"
    async with serving() as client:
        reply = await client.get("/viewer/api/menu", params={"args": args})
    assert (reply.status_code, "nests more than 64 deep" in reply.text) == (422, True)


async def test_a_transcript_that_is_slow_to_format_holds_up_no_other_page(tmp_path, monkeypatch):
    began, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(episode_views, "format_entry", lambda entry: (began.set(), may_end.wait(30)))
    await mixed(tmp_path / "run", 1)
    async with serving(runs=tmp_path) as client, anyio.create_task_group() as reading:
        reading.start_soon(client.get, "/viewer/api/transcript?run=run&task=t0")
        assert await anyio.to_thread.run_sync(began.wait, 30)
        try:
            with anyio.fail_after(20):
                assert (await client.get("/viewer/api/run?run=run")).json()["count"] == 1
        finally:
            may_end.set()


@asynccontextmanager
async def in_a_browser(client, lane, **headers):
    """Like `playing`, with a browser's headers in place of the key."""
    token = (await client.get("/viewer/api/menu")).json()["token"]
    async with (
        aiohttp.ClientSession(headers=headers) as http,
        http.ws_connect(str(client.base_url.join("/viewer/api/match"))) as socket,
    ):
        with suppress(ConnectionError):  # It may have been refused already.
            await socket.send_json({"token": token, "game": "walk", "lanes": [lane], "pause": 0})
        yield MatchSocket(socket)


async def signed_in(client):
    return (await client.post("/viewer/sign-in")).headers["set-cookie"].partition(";")[0]


async def test_only_a_page_from_the_viewers_own_address_may_start_a_match():
    async with serving(walks(), on_a_socket=True) as client:
        own, cookie = str(client.base_url).rstrip("/"), await signed_in(client)
        for headers, event in (
            ({"Origin": own}, "meta"),
            ({"Origin": "https://proxy.test", "X-Forwarded-Host": "proxy.test"}, "meta"),
            ({"Origin": "https://site.test"}, "refused"),
            ({"Origin": own.rpartition(":")[0]}, "refused"),
            ({"Origin": "null"}, "refused"),
        ):
            async with in_a_browser(client, "one", Cookie=cookie, **headers) as match:
                assert len(await match.until(event)) == 1


@pytest.mark.parametrize("moves_again", [True, False])
async def test_signing_out_ends_an_open_match(monkeypatch, moves_again):
    monkeypatch.setattr(match_socket, "_SIGN_IN_CHECK_SECONDS", 600 if moves_again else 0.01)
    async with serving(walks(), on_a_socket=True) as client:
        cookie = await signed_in(client)
        async with in_a_browser(client, "you", Cookie=cookie) as match:
            await match.until("your_turn")
            await client.post("/viewer/sign-out", headers={"Cookie": cookie})
            if moves_again:
                await match.send(move="1")
            [refused] = await match.until("refused")
            assert "signed out" in refused["data"]["message"]
            with anyio.fail_after(20):
                await client.service._state.runs.capacity.wait_until_empty()
