"""A group: the samples of one task, from admission until each has its one record."""

from collections.abc import Callable
from dataclasses import replace

import anyio

from actors.engine.crew import Crew
from actors.engine.environment import EnvironmentActor
from actors.engine.scoring import score_episode, score_group, unscored
from actors.engine.tasks import Drawn
from protocol.records import Episode
from protocol.site import Site, current_site


class Group:
    """Calls `settle` exactly once for each sample, whether it is scored, fails or is cancelled."""

    def __init__(
        self, crew: Crew, run_id: str, drawn: Drawn, settle: Callable[[Episode, Site], None]
    ) -> None:
        self._crew = crew
        self._run_id = run_id
        self._drawn = drawn
        self._settle = settle
        self._awaiting_group_score: dict[int, tuple[Episode, Site]] = {}

    async def play(self, samples: dict[int, Episode | None]) -> None:
        """`samples` gives, for each to be done, its episode if an earlier leg already played it."""
        try:
            if len(samples) == 1:
                await self._member(*samples.popitem())
            else:
                async with anyio.create_task_group() as members:
                    for sample, played in samples.items():
                        members.start_soon(self._member, sample, played)
            await self._score_together()
        finally:
            for episode, site in self._awaiting_group_score.values():
                self._finish(unscored(episode, stop="cancelled"), site)

    async def _member(self, sample: int, played: Episode | None) -> None:
        crew = self._crew
        site = Site(self._run_id, f"{self._drawn.record.id}#{sample}", crew.stages.shared)
        current_site.set(site)
        actor = EnvironmentActor(crew, self._drawn, sample, site)
        try:
            if played is None:
                await actor.play()
                played = actor.record()
            episode = played if played.ending is None else await score_episode(crew, played, site)
        except BaseException:
            self._finish(unscored(played or actor.record(), stop="cancelled", error=None), site)
            raise
        if crew.group_scorer is None or episode.error:
            self._finish(episode, site)
        else:
            self._awaiting_group_score[sample] = episode, site

    async def _score_together(self) -> None:
        if not self._awaiting_group_score or self._crew.group_scorer is None:
            return
        members = [member for _, member in sorted(self._awaiting_group_score.items())]
        episodes, sites = [episode for episode, _ in members], [site for _, site in members]
        episodes = await score_group(self._crew, self._crew.group_scorer, episodes, sites[0])
        self._awaiting_group_score.clear()
        for episode, site in zip(episodes, sites, strict=True):
            self._finish(episode, site)

    def _finish(self, episode: Episode, site: Site) -> None:
        if site.calls:
            episode = replace(episode, calls=[*episode.calls, *site.take_calls()])
        self._settle(episode, site)
