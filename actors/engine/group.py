"""A group: the samples of one task, from admission until each has its one record."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import anyio

from actors.engine.account import Account
from actors.engine.crew import Crew
from actors.engine.environment import EnvironmentActor
from actors.engine.scoring import score_episode, score_group, unscored
from actors.engine.tasks import Drawn
from actors.runs.journal import Tape
from protocol.records import Episode
from protocol.site import current_site


class Member(NamedTuple):
    sample: int
    tape: Tape | None
    played: Episode | None
    """The episode, if an earlier leg played it to its end."""


class Group:
    """Calls `settle` exactly once for each sample, whether it is scored, fails or is cancelled."""

    def __init__(self, crew: Crew, drawn: Drawn, settle: Callable[[Episode], None]) -> None:
        self._crew = crew
        self._drawn = drawn
        self._settle = settle
        self._awaiting_group_score: dict[int, tuple[Episode, Account]] = {}

    async def play(self, members: list[Member]) -> None:
        try:
            if len(members) == 1:
                await self._member(members[0])
            else:
                async with anyio.create_task_group() as tasks:
                    for member in members:
                        tasks.start_soon(self._member, member)
            await self._score_together()
        finally:
            for episode, site in self._awaiting_group_score.values():
                self._finish(unscored(episode, stop="cancelled"), site)

    async def _member(self, member: Member) -> None:
        crew, task, (sample, tape, played) = self._crew, self._drawn.record, member
        if played is None and tape is not None and (on_tape := tape.played()) and on_tape.task == task:
            played = on_tape
        for call in played.model_calls() if played else ():
            call.journal = "replayed"  # Paid for by an earlier leg.
        site = Account(crew.run_id, f"{task.id}#{sample}", crew.stages.shared, tape=tape, purse=crew.purse)
        current_site.set(site)
        actor = EnvironmentActor(crew, self._drawn, sample, site)
        try:
            if played is None:
                await actor.play()
                played = actor.record()
                # Summing rewards takes no time, so only a real scorer leaves a gap that a kill can fall in.
                if played.ending and site.tape is not None and (crew.scorer or crew.group_scorer):
                    site.tape.keep_played(played)
            episode = played if played.ending is None else await score_episode(crew, played, site)
        except BaseException:
            self._finish(unscored(played or actor.record(), stop="cancelled", error=None), site)
            raise
        if crew.group_scorer is None or episode.error or episode.ending is None:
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

    def _finish(self, episode: Episode, site: Account) -> None:
        site.kept = None
        if not episode.is_unfinished:
            site.write_off_unheard()
        elif not self._crew.plan.journal:  # No resume will hear these again, so this record must count them.
            for call in (*episode.model_calls(), *site.calls):
                call.journal = None
        if site.calls or site.loose_calls or site.notes:
            calls, notes = [*episode.calls, *site.take_loose_calls()], [*episode.notes, *site.notes]
            episode = replace(episode, calls=calls, notes=notes)
        self._settle(episode)
