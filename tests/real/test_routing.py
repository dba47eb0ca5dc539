from itertools import pairwise

import pytest

from actors import ChatModel, ChatPolicy, Limits, Task, run_episodes
from bench.scenarios.routing import Talk, llama_server

pytestmark = [pytest.mark.heavy, pytest.mark.anyio]


async def test_episodes_hit_their_own_servers_cache_and_outlive_the_loss_of_one():
    with llama_server() as (first, doomed), llama_server() as (second, _):
        policy = ChatPolicy(ChatModel("smollm2", base_url=[first, second], max_tokens=2))
        options = {"env": Talk, "policy": policy, "limits": Limits(episodes=2)}
        before = await run_episodes([Task("a"), Task("b")], **options)
        doomed.kill()
        doomed.wait()
        after = await run_episodes([Task("c"), Task("d")], **options)

    homes = []
    for episode in before.episodes:
        calls = list(episode.model_calls())
        homes += {call.attempts[0].endpoint for call in calls}
        for earlier, later in pairwise(calls):
            assert later.usage.cached_tokens >= earlier.usage.input_tokens
    assert sorted(homes) == sorted([first, second])
    assert after.summary.scored == 2
