"""How an episode came out, and the cause of a loss in words that like losses share."""

import re

from actors.scorers.answers import was_cut_off
from protocol.records import NO_ANSWER, Episode, Failure

WINS = ("success", "reward 1")
_LONGEST_CAUSE = 240
_ENDPOINT = re.compile(r"(?:^|(?<=\())https?://\S+: ")
"""As a model's errors begin, also where another error quotes one in brackets."""
_URL = re.compile(r"https?://\S*[^\s.,:;)'\"]")
_QUOTED = re.compile(r"(?<!\w)'[^'\n]*'")
_VARYING = re.compile(
    r"(?P<code>\b(?i:HTTP|status|code|signal|errno)[ :=]+-?\d{1,3}\b)"
    r"|(?P<name>\b(?=[a-zA-Z\d]{4})(?![a-fA-F\d]+\b)[a-zA-Z]+(?:\d|16|32|64|256)[a-zA-Z]*(?![\w-]))"
    r"|\b[\w-]*\d[\w-]*(?:[.,]\d+)*"
)
"""A word with a digit is an id or an amount, unless it is a failure's `code`, or a `name` such as h5py."""
_EXCEPTION = re.compile(r"(?:\w+: )??([A-Z]\w{0,60}(?:Error|Exception))(?:[:,;]|$)")
"""At the start of an explanation, as from the code scorer, which a rubric puts after its name."""
_OUT_OF_TIME = re.compile(r"(?:[\w ]{1,40}: )?it (?:ran for over|had not ended after) \d")
_ENDINGS = {
    "invalid": "Too many unusable actions in a row",
    "truncated": "The environment's limit was reached",
    "max_turns": "The limit on turns was reached",
    "context_overflow": "The model's context filled up",
    "token_budget": "The episode's token budget was spent",
    "cost_budget": "The episode's cost budget was spent",
    "time_budget": "The episode's time budget was spent",
}


def outcome_of(episode: Episode) -> str:
    """The outcome as far as the episode alone tells. `RunIndex.outcome` may make `scored` more exact."""
    if episode.stop in ("error", "cancelled"):
        return episode.stop
    if episode.reward is None:
        return "unscored"
    return {True: "success", False: "no success", None: "scored"}[episode.success]


def cause_of(episode: Episode) -> str | None:
    """What went wrong. None if the episode was won, or played to its end with nothing amiss."""
    if episode.error is not None:
        return _cause_of_error(episode.error)
    if episode.success:
        return None
    if episode.stop == "cancelled":
        return "Cancelled when the run ended"
    if episode.ending not in (None, "terminated"):
        return _ENDINGS.get(episode.ending, f"The policy stopped with {episode.ending:.80}")
    if was_cut_off(episode):
        return "The reply was cut off at the token limit"
    if NO_ANSWER in (episode.explanation or ""):
        return "The scorer found no answer in the reply"
    if episode.reward is None:
        return "The scorer gave no reward"
    is_lost = episode.success is False or episode.reward == 0
    return _cause_in_code(episode.explanation or "") if is_lost else None


def _cause_in_code(explanation: str) -> str | None:
    if raised := _EXCEPTION.match(explanation):
        return f"The answer failed with {raised[1]}"
    return "The answer's code ran out of time" if _OUT_OF_TIME.match(explanation) else None


def _cause_of_error(error: Failure) -> str:
    """Leaves out the endpoint, numbers and ids, which differ between failures that have one cause."""
    first_line = _ENDPOINT.sub("", error.message.strip().partition("\n")[0][:1_000])
    general = _QUOTED.sub(lambda found: found[0] if _general(found[0]) == found[0] else "…", first_line)
    cause = f"{error.type} in {error.stage}: {_general(general)}".removesuffix(": ")
    if len(cause) <= _LONGEST_CAUSE:
        return cause
    return f"{cause[:_LONGEST_CAUSE].rpartition(' ')[0]} …"


def _general(text: str) -> str:
    return _VARYING.sub(lambda found: found["code"] or found["name"] or "…", _URL.sub("…", text))


def explanation_of(episode: Episode) -> str | None:
    """The fullest account that the record has of why the episode came out as it did."""
    if (error := episode.error) is not None:
        return f"{error.type} in {error.stage}: {error.message}"
    last = episode.steps[-1] if episode.steps else None
    if last is not None and episode.stop == "invalid":
        return "\n".join(filter(None, (last.invalid, episode.explanation)))
    reason = last.info.get("reason") if last else None
    return episode.explanation or (reason if isinstance(reason, str) else None)
