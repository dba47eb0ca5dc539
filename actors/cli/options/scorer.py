"""The flags that choose the scorer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from actors.cli.options import Repeated, Switch, groups
from actors.cli.options.model import model_for_role
from actors.hooks.calling import call_hook
from actors.hooks.wrapper import Wrapper, describe
from actors.models.dialects import Api
from actors.scorers.code import CodeScorer
from actors.scorers.judge import DEFAULT_LIMIT, Judge
from actors.scorers.matchers import MATCHERS, Matcher
from actors.scorers.rubric import Rubric
from actors.usercode.importing import import_reference, names_code
from actors.usercode.plugins import plugin_reference
from protocol.errors import ConfigError
from protocol.interfaces import Environment, Scorer
from protocol.records import Episode

RESERVED_SCORERS = (*(name for name in MATCHERS if name not in ("text", "math")), "judge")
"""The built-in scorers that a plugin cannot replace. Plugins could be called `text`, `math` or `code` before
those were built in, so such a plugin keeps its name."""

_SCORER_OF_FLAG = {"pattern": "regex", "tolerance": "numeric", "judge": "judge", "code": "code"}


@Parameter(name="*", group=groups.SCORER)
@dataclass(frozen=True, kw_only=True)
class ScorerOptions:
    scorer: Annotated[Repeated, groups.IN_MAIN] = None
    """exact, contains, text, regex, numeric, math, choice, code, judge or file.py:function. For a rubric,
    repeat it as NAME=WEIGHT."""
    pattern: str | None = None
    """For regex. Its group is compared with the target; with no group, any match passes."""
    tolerance: float | None = None
    """For numeric: the largest difference from the target that still counts as correct."""
    code_timeout: float | None = None
    """For code: CPU seconds for a row's tests, or for each case of input and output. By default 10."""
    judge_model: str | None = None
    """The model that judges, named as for --model."""
    judge_base_url: str | None = None
    """The judge's endpoint."""
    judge_api_key_env: str | None = None
    """The environment variable that holds the judge's key."""
    judge_api: Api | None = None
    """The API that the judge's endpoint speaks, as for --api."""
    judge_header: Repeated = None
    """An HTTP header for the judge's requests, as 'NAME: VALUE'. Repeat it for more."""
    judge_criteria: str | None = None
    """What the judge should accept. By default, an answer that agrees with the target. {name} is
    replaced by the row's field of that name."""
    judge_scale: str | None = None
    """Grade from LOWEST-HIGHEST, such as 1-5, in place of pass or fail. The reward runs from 0 to 1."""
    judge_param: Repeated = None
    """KEY=VALUE for the judge's requests, such as temperature=0. Repeat it for more."""
    judge_limit: int | None = None
    """The most concurrent judge calls. By default 8."""
    judge_text_only: Switch = False
    """Show the judge no image, for a model that takes none."""

    def make_scorer(self) -> Scorer | None:
        """Returns the scorer, or None without --scorer. It blocks, as it may import the user's code."""
        weighted = [_name_and_weight(each) for each in self.scorer or ()]
        self._refuse_unused_flags({name.lower() for name, _ in weighted})
        if len(weighted) <= 1:
            if weighted and not weighted[0][1] > 0:
                raise ConfigError("a single scorer's weight must be above 0; leave it out")
            return self._resolve(weighted[0][0]) if weighted else None
        parts: dict[str, tuple[Scorer, float]] = {}
        for reference, weight in weighted:
            name = reference.rpartition(":")[2] if names_code(reference) else reference.lower()
            if name in parts:
                raise ConfigError(f"--scorer gives two parts called {name}; keep or rename one")
            parts[name] = self._resolve(reference), weight
        return Rubric(parts)

    def _resolve(self, reference: str) -> Scorer:
        name = reference.lower()
        if names_code(reference):
            return ImportedScorer(reference)
        if name not in RESERVED_SCORERS and (plugin := plugin_reference("scorer", name)):
            return ImportedScorer(plugin)
        if name == "judge":
            return self._make_judge()
        if name == "code":
            return CodeScorer() if self.code_timeout is None else CodeScorer(timeout=self.code_timeout)
        for matcher in MATCHERS:
            if name == matcher:
                pattern = self.pattern if name == "regex" else None
                tolerance = self.tolerance if name == "numeric" else None
                return Matcher(matcher, pattern=pattern, tolerance=tolerance or 0)
        raise ConfigError(
            f"there is no scorer called {reference!r}; "
            f"use {', '.join(MATCHERS)}, code, judge or file.py:function"
        )

    def _make_judge(self) -> Judge:
        if self.judge_model is None:
            raise ConfigError("the judge needs a model; add --judge-model NAME --judge-base-url URL")
        model = model_for_role(
            "judge",
            self.judge_model,
            base_url=self.judge_base_url,
            api_key_env=self.judge_api_key_env,
            api=self.judge_api,
            header=self.judge_header,
            param=self.judge_param,
        )
        limit = DEFAULT_LIMIT if self.judge_limit is None else self.judge_limit
        return Judge(
            model,
            self.judge_criteria,
            scale=_parse_scale(self.judge_scale),
            limit=limit,
            text_only=self.judge_text_only,
        )

    def _refuse_unused_flags(self, names: set[str]) -> None:
        for flag in fields(self):
            owner = _SCORER_OF_FLAG.get(flag.name.partition("_")[0])
            if owner and owner not in names and getattr(self, flag.name) is not flag.default:
                raise ConfigError(f"--{flag.name.replace('_', '-')} needs its scorer; add --scorer {owner}")


def with_scorer(scorer: Scorer | None, env: Environment) -> Environment:
    """Replaces `env`'s scorer. Its group scorer is dropped, as it would overwrite `scorer`'s rewards."""
    return env if scorer is None else replace(env, scorer=scorer, group_scorer=None)


class ImportedScorer(Wrapper):
    """A user's scorer, recorded under its file's name too, as many files have a function called `score`."""

    def __init__(self, reference: str) -> None:
        _, self._scorer = import_reference(reference)
        if not callable(self._scorer) or isinstance(self._scorer, type):
            raise ConfigError(f"{reference} names no scorer; write FILE.py:FUNCTION")
        self.__name__ = Path(reference).name
        self.settings = {"scorer": describe(self._scorer)}
        super().__init__(self._scorer)

    async def __call__(self, subject: Episode | Sequence[Episode]) -> Any:
        return await call_hook(self._scorer, subject)


def _parse_scale(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (ends := re.fullmatch(r"(-?\d{1,9}) ?(?:[-\u2013:,]|\.\.|to) ?(-?\d{1,9})", text.strip())):
        raise ConfigError(f"--judge-scale takes the lowest and the highest grade, such as 1-5, not {text!r}")
    return int(ends[1]), int(ends[2])


def _name_and_weight(text: str) -> tuple[str, float]:
    name, equals, weight = text.rpartition("=")
    if not equals or names_code(weight):  # A folder's name may hold an equals sign.
        return text.strip(), 1.0
    try:
        return name.strip(), float(weight)
    except ValueError:
        raise ConfigError(f"--scorer takes NAME or NAME=WEIGHT, with a number, not {text!r}") from None
