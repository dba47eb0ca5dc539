"""`harbor:FOLDER`: terminal tasks in Harbor's format. `folders` reads them, and `playing` plays one."""

import logging
from pathlib import Path
from typing import Literal

from actors.envs.datasets.selection import Ids, parse_ids
from actors.envs.harbor.folders import CONFIG, TaskFolder, Unsupported, read_task, task_folders
from actors.envs.harbor.playing import Grading, Terminals, do_nothing
from actors.paths import expanded
from actors.runs.summary import plural
from protocol.errors import ConfigError, require_count
from protocol.interfaces import Environment, Prompt
from protocol.logs import LOADING_LOG, log

_SHOWN = 20


def load_environment(
    name: str,
    /,
    *,
    ids: Ids | None = None,
    skip_unsupported: bool = False,
    system: str | None = None,
    max_turns: int = 100,
    timeout: float = 180.0,
    reward: str = "reward",
    ungraded: Literal["fail", "zero"] = "fail",
) -> Environment:
    """Loads one task's folder, or all those under a folder. It blocks.

    `timeout` is for each of the model's commands, and `reward` names the figure of a reward.json that counts.
    `ungraded` is for an episode whose tests time out or write no reward.
    """
    require_count("max_turns", max_turns, least=1)
    root = expanded(name).absolute()
    root = root.parent if root.name == CONFIG else root
    found = task_folders(root)
    if ids is not None:
        wanted = list(parse_ids(ids))
        if missing := [each for each in wanted if each not in found]:
            raise ConfigError(f"{name} has no task called {missing[0]!r}; a task's id is its folder's name")
        found = {task_id: folder for task_id, folder in found.items() if task_id in wanted}
    tasks = _read_all(found, root, skip_unsupported=skip_unsupported)
    factory = Terminals(tasks, system, max_turns, timeout, Grading(reward, ungraded == "zero"))
    return Environment(
        factory=factory,
        tasks=[each.task for each in tasks.values()],
        sandbox=factory.sandbox_for,
        prompt=Prompt(tools=factory.toolbox.definitions()),
        baselines={"oracle": factory.oracle_policy(), "nothing": do_nothing},
        name=f"harbor:{root.resolve().name}",
    )


def _read_all(found: dict[str, Path], root: Path, *, skip_unsupported: bool) -> dict[str, TaskFolder]:
    tasks, refused = {}, []
    for task_id, folder in found.items():
        try:
            tasks[task_id] = read_task(task_id, folder, root)
        except Unsupported as reason:
            refused.append(f"{task_id} ({reason})")
    if refused:
        listed = ", ".join(refused[:_SHOWN]) + (
            f" and {len(refused) - _SHOWN} more" if refused[_SHOWN:] else ""
        )
        problem = f"{len(refused):,} of {plural(len(found), 'task')} cannot be played: {listed}"
        if not (tasks and skip_unsupported):
            raise ConfigError(problem + "; to play the others, pass -a skip_unsupported=true" * bool(tasks))
        log(logging.WARNING, "tasks_left_out", logger=LOADING_LOG, problem=problem)
    return tasks
