from actors import Task, run_episodes
from actors.envs.datasets.chat import ask


def says(text):
    return {"role": "assistant", "content": text}


async def scored(scorer, cases, policy=None, **options):
    """The episodes of (answer, target) or (answer, target, metadata) cases."""
    tasks = [Task(str(index), "Well?", *rest) for index, (_, *rest) in enumerate(cases)]

    async def answer(turn):
        return says(cases[int(turn.task_id)][0])

    result = await run_episodes(tasks, env=ask, policy=policy or answer, scorer=scorer, **options)
    return list(result.episodes)
