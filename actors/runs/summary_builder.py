"""Adding episodes up into a summary, in memory that does not grow with the run."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace

from actors.runs.estimates import ONE, ClusteredMean, Estimate, pass_all, pass_at, scaled
from actors.runs.pace import Pace
from actors.runs.prices import Price, cost_of
from actors.runs.summary import Spend, StageFailures, Status, Summary, plural
from protocol.chat import POLICY, ModelCall
from protocol.records import NO_ANSWER, NO_CALLS, NO_POLICY_CALLS, REFUSED_REQUEST, Episode
from protocol.sandboxes import NO_NETWORK

MAX_NAMES = 200  # Of scores, endings and notes: a name made up for each episode must not fill the memory.
_MANY = 0.05
"""The share of replies that were cut off, or held no answer, past which the summary warns."""
_TOO_MANY_REQUESTS = (429, 498, 503, 529)
_SAMPLING = frozenset({"temperature", "top_p"})
_FINISH_REASONS = frozenset(
    {None, "stop", "length", "tool_calls", "function_call", "content_filter", "tool_use_failed", "refusal"}
    | {"schema_enforcement_failed", "end_turn", "stop_sequence", "eos", "eos_token", "STOP", ""}
)

Accounts = dict[str, Spend]
"""By role."""


@dataclass(slots=True)
class _Group:
    """The episodes of one task so far."""

    seen: int = 0
    cancelled: bool = False
    successes: int = 0
    rewards: list[int] = field(default_factory=list)
    scores: dict[str, list[int]] = field(default_factory=dict)


class _PassRates:
    """pass@k or pass^k, as `chance` gives it for one task."""

    def __init__(self, chance: Callable[[int, int, int], float], samples: int) -> None:
        ks = sorted({2**power for power in range(samples.bit_length())} | {samples})
        self._chance, self._tasks = chance, 0
        self._means = {k: ClusteredMean() for k in ks}
        self._bounds = {k: [0, 0] for k in ks}
        """Sums over all tasks, had the samples with no reward all lost, and all won."""

    def add(self, samples: int, scored: int, successes: int) -> None:
        self._tasks += 1
        for k, bounds in self._bounds.items():
            low = high = own = scaled(self._chance(k, samples, successes))
            if scored < samples:
                high = scaled(self._chance(k, samples, successes + samples - scored))
                own = scaled(self._chance(min(k, scored), scored, successes))
            bounds[0] += low
            bounds[1] += high
            if scored:  # Leaving out a task with too few samples would leave out the hard ones.
                self._means[k].add_task(own, 1)

    def estimates(self) -> dict[int, Estimate]:
        return {k: mean.proportion() for k, mean in self._means.items() if mean.count}

    def ranges(self) -> dict[int, tuple[float, float]]:
        whole = self._tasks * ONE
        return {k: (low / whole, high / whole) for k, (low, high) in self._bounds.items()}


class _Means:
    def __init__(self, samples: int) -> None:
        self.reward = ClusteredMean()
        self.success = ClusteredMean()
        self.scores: dict[str, ClusteredMean] = defaultdict(ClusteredMean)
        self.short_of_samples = 0
        """Tasks of which some samples have a reward, but not all."""
        self.pass_at_k, self.pass_all_k = _PassRates(pass_at, samples), _PassRates(pass_all, samples)
        self._samples = samples

    def add(self, group: _Group) -> None:
        for name, values in group.scores.items():
            if name in self.scores or len(self.scores) < MAX_NAMES:
                self.scores[name].add_values(values)
        scored, samples = len(group.rewards), max(self._samples, group.seen)
        self.short_of_samples += 0 < scored < samples
        if scored:
            self.reward.add_values(group.rewards)
            self.success.add_task(group.successes * ONE, scored)
        for rates in (self.pass_at_k, self.pass_all_k):
            rates.add(samples, scored, group.successes)


class SummaryBuilder:
    """Takes episodes in any order. A task is folded into the sums once all its samples are in."""

    def __init__(self, samples: int, prices: Mapping[str, Price] | None = None) -> None:
        """`prices` are for the calls that were recorded with no cost, or with an estimate."""
        self._prices = prices or {}
        self._dropped_settings: set[str] = set()
        self._policy_replies = self._cut_off = self._no_answer = 0
        self._troubles: dict[str, tuple[int, str]] = {}
        """For each, the number of episodes that had it, and its first note."""
        self.episodes = 0
        self.complete_groups = 0
        self.counts_reuse = False
        self._spend: Accounts = {}
        self._lineages: Counter[str] = Counter()
        self._cancelled_steps = self._inherited_steps = 0
        self._samples = samples
        self._pending: dict[tuple[str, int], Accounts] = {}
        self._open_groups: dict[str, _Group] = defaultdict(_Group)
        self._means = _Means(samples)
        self._success_is_known = False
        self._stops: Counter[str] = Counter()
        self._endings: Counter[str] = Counter()
        self._notes: Counter[str] = Counter()
        self._steps = {"native": 0, "invalid": 0, "fallback": 0, "guardrail": 0}
        self._failures: dict[str, StageFailures] = {}
        self._first_invalid = ""

    @property
    def finished(self) -> int:
        return self.episodes - self._stops["cancelled"]

    def add(self, episode: Episode) -> None:
        self.episodes += 1
        if self._pending:
            self._pending.pop((episode.task_id, episode.sample), None)
        self._stops[episode.stop] += 1
        if error := episode.error:
            known = self._failures.get(error.stage) or StageFailures(0, f"{error.type}: {error.message}")
            self._failures[error.stage] = replace(known, count=known.count + 1)
        elif episode.ending and episode.stop != "cancelled":
            _count(self._endings, [episode.ending])
        _count(self._notes, episode.notes)
        troubles = (NO_CALLS, NO_POLICY_CALLS, REFUSED_REQUEST, *[NO_NETWORK] * (not episode.success))
        for trouble in troubles if episode.notes else ():
            if note := next((note for note in episode.notes if note.startswith(trouble)), None):
                count, first = self._troubles.get(trouble, (0, note))
                self._troubles[trouble] = count + 1, first
        own = episode.steps
        if episode.lineage is not None:
            self._lineages[episode.lineage.kind] += 1
            own = [step for step in own if not step.inherited]
            self._inherited_steps += len(episode.steps) - len(own)
        for step in own:
            self._steps[step.source if step.invalid is None else "invalid"] += 1
            if step.invalid and not self._first_invalid:
                self._first_invalid = step.invalid
            if step.notes:
                _count(self._notes, step.notes)
            for call in step.calls:
                if call.is_policys and call.finish_reason is not None:
                    self._policy_replies += 1
                    self._cut_off += call.finish_reason == "length"
        self._no_answer += episode.reward is not None and NO_ANSWER in (episode.explanation or "")
        self.add_spend(episode.model_calls())
        self._add_scores(episode)

    def add_pending(
        self, task_id: str, sample: int, calls: Iterable[ModelCall], *, anew: bool = False
    ) -> None:
        """Counts the calls of an episode that is to be done again, until its new record replaces them.

        Accounts of one attempt extend one another, so the longest stands. `anew` drops the earlier ones.
        """
        so_far: Accounts = {}
        self.add_spend(calls, so_far)
        known = so_far if anew else self._pending.get((task_id, sample), so_far)
        self._pending[task_id, sample] = max(so_far, known, key=lambda each: _total(each.values()).calls)

    @property
    def spend(self) -> Spend:
        """Without the calls of the episodes that are to be done again."""
        return _total(self._spend.values())

    def total_spend(self) -> Spend:
        return _total(self._spend_by_role().values())

    def _spend_by_role(self) -> Accounts:
        accounts = [self._spend, *self._pending.values()]
        roles = sorted({role for each in accounts for role in each}, key=lambda role: (role != POLICY, role))
        return {role: _total(each[role] for each in accounts if role in each) for role in roles}

    def add_spend(self, calls: Iterable[ModelCall], accounts: Accounts | None = None) -> None:
        accounts = self._spend if accounts is None else accounts
        for call in calls:
            if (spend := accounts.get(role := call.known_role)) is None:
                spend = accounts.setdefault(role if len(accounts) < MAX_NAMES else "other", Spend())
            spend.calls += 1
            spend.requests += len(call.attempts)
            for attempt in call.attempts:
                spend.seconds += attempt.seconds
                spend.refused_requests += attempt.status in _TOO_MANY_REQUESTS
            if call.held and call.journal != "replayed":
                spend.held_seconds += call.held
            if call.dropped:
                self._dropped_settings.update(_SAMPLING.intersection(call.dropped))
                _count(
                    self._notes,
                    [f"the model does not take `{name}`, so it was left out" for name in call.dropped],
                )
            spend.replayed_calls += call.journal == "replayed"
            if call.finish_reason not in _FINISH_REASONS:
                reason = f"{call.finish_reason!r:.40}"
                _count(
                    self._notes, [f"a reply ended for the unknown reason {reason}, so it may be incomplete"]
                )
            self._add_cost(call, spend)
            if call.usage is None:
                spend.calls_without_usage += 1
                continue
            for kind, tokens in vars(call.usage).items():
                if tokens is not None:
                    setattr(spend, kind, (getattr(spend, kind) or 0) + tokens)

    def _add_cost(self, call: ModelCall, spend: Spend) -> None:
        cost = cost_of(call, self._prices) if call.cost is None or call.cost_is_estimate else call.cost
        if cost is None and (cost := call.cost) is not None:
            spend.estimated_cost = (spend.estimated_cost or 0) + cost
        if cost is None:
            spend.calls_without_cost += 1
        else:
            spend.cost = (spend.cost or 0) + cost

    def summary(self, status: Status, pace: Pace | None) -> Summary:
        means = self._means
        if self._open_groups:
            means = copy.deepcopy(means)
            for group in self._open_groups.values():
                means.add(group)
        scored, failed, cancelled = means.reward.count, self._stops["error"], self._stops["cancelled"]
        judged = scored and self._success_is_known
        steps = sum(self._steps.values())
        has_range, wins = judged and scored < self.episodes, means.success.total // ONE
        return Summary(
            status=status,
            episodes=self.episodes,
            scored=scored,
            unscored=self.episodes - scored - failed - cancelled,
            failed=failed,
            cancelled=cancelled,
            reward=means.reward.estimate() if scored else None,
            success=means.success.proportion() if judged else None,
            pass_at_k=means.pass_at_k.estimates() if judged else {},
            scores={name: mean.estimate() for name, mean in sorted(means.scores.items())},
            stops=_commonest_first(self._stops),
            endings=_commonest_first(self._endings),
            failures=dict(self._failures),
            steps=steps,
            step_shares={kind: count / steps for kind, count in self._steps.items()} if steps else {},
            spend=_total((by_role := self._spend_by_role()).values()),
            spend_by_role=by_role,
            reuse=self._reuse() if self.counts_reuse else None,
            pace=pace,
            warnings=[*self._warnings(status, scored), *self._warnings_about_replies(means, bool(judged))],
            notes=dict(self._notes.most_common(3)),
            success_range=(wins / self.episodes, 1 - (scored - wins) / self.episodes) if has_range else None,
            pass_at_k_range=means.pass_at_k.ranges() if has_range else {},
            pass_all_k=means.pass_all_k.estimates() if judged else {},
            pass_all_k_range=means.pass_all_k.ranges() if has_range else {},
        )

    def _reuse(self) -> dict[str, int]:
        kept, scored = self._lineages["reuse"], self._lineages["rescore"]
        return {"taken_over": kept, "scored_again": scored, "played": self.episodes - kept - scored}

    def _add_scores(self, episode: Episode) -> None:
        group = self._open_groups[episode.task_id]
        group.seen += 1
        if episode.stop == "cancelled":
            group.cancelled = True
            self._cancelled_steps += sum(not step.inherited for step in episode.steps)
        if episode.reward is not None:
            group.rewards.append(scaled(episode.reward))
            # An unknown success counts as none, or an environment that reports only wins would score 100%.
            group.successes += bool(episode.success)
            self._success_is_known |= episode.success is not None
        for name, value in episode.scores.items():
            group.scores.setdefault(name, []).append(scaled(value))
        if group.seen == self._samples:
            self.complete_groups += bool(group.rewards) and not group.cancelled
            self._means.add(self._open_groups.pop(episode.task_id))

    def _warnings(self, status: Status, scored: int) -> Iterator[str]:
        for count, note in self._troubles.values():
            yield f"In {plural(count, 'episode')}, {note.rstrip('.')}."
        if any(self._steps.values()) and not self._steps["native"]:
            who = "model" if self.spend.calls or self._steps["fallback"] else "policy"
            yield f"The {who} never played a move of its own, so these figures say nothing of its skill."
        if self._dropped_settings:
            refused = " and ".join(f"`{name}`" for name in sorted(self._dropped_settings))
            yield f"A model refused {refused}, so it sampled with its own settings and not with yours."
        if self._inherited_steps:
            yield (
                f"These branches' rewards include {plural(self._inherited_steps, 'inherited step')}, "
                "which the steps and tokens here leave out."
            )
        if gave_up := self._stops["invalid"]:
            yield (
                f"{plural(gave_up, 'episode')} ended early for lack of a usable action, with only the "
                f"reward earned until then. One cause: {self._first_invalid}"
            )
        if self._pending and status != "running":
            yield (
                f"{plural(len(self._pending), 'episode')} that had failed or not finished in an earlier leg "
                "have not been done again, and count here only towards tokens and cost."
            )
        if scored and scored < self.episodes:
            yield f"Means cover only the {scored:,} of {self.episodes:,} episodes that have a reward."
        if status in ("enough", "interrupted", "stopped") and scored and (cut := self._stops["cancelled"]):
            finished_steps = (sum(self._steps.values()) - self._cancelled_steps) / self.finished
            yield (
                f"Short episodes finish first, so these figures lean towards them: {plural(cut, 'episode')} "
                f"had not finished after {self._cancelled_steps / cut:.1f} steps on average, and those that "
                f"did took {finished_steps:.1f}."
            )

    def _warnings_about_replies(self, means: _Means, has_success: bool) -> Iterator[str]:
        if has_success and means.short_of_samples and self._samples > 1:
            yield (
                f"Not every sample has a reward in {plural(means.short_of_samples, 'task')}. pass@k counts "
                "such a task with the samples that it has, which can understate it. pass^k can be overstated."
            )
        if self._cut_off > _MANY * self._policy_replies:
            yield (
                f"{self._cut_off:,} of {self._policy_replies:,} replies were cut off at the token limit, "
                "which lowers the scores; raise --max-tokens."
            )
        if self._no_answer > _MANY * means.reward.count:
            yield (
                f"The scorer found no answer in {self._no_answer:,} of {means.reward.count:,} episodes. They "
                "count as wrong; check that the prompt asks for the form that the scorer reads."
            )
        if out_of_time := self._endings["time_budget"]:
            yield (
                f"The time budget cut {plural(out_of_time, 'episode')} short. That time includes waiting for "
                "the model, so a slow or stalled server lowers the scores."
            )


def _total(parts: Iterable[Spend]) -> Spend:
    total = Spend()
    for spend in parts:
        for name in (part.name for part in fields(Spend)):
            if (amount := getattr(spend, name)) is not None:
                setattr(total, name, (getattr(total, name) or 0) + amount)
    return total


def _count(counter: Counter[str], names: Iterable[str]) -> None:
    for name in names:
        if name in counter or len(counter) < MAX_NAMES:
            counter[name] += 1


def _commonest_first(counter: Counter[str]) -> dict[str, int]:
    return dict(sorted(counter.items(), key=lambda item: (-item[1], item[0])))
