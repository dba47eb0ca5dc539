"""How an episode came out, and the cause of a loss in words that like losses share."""

import re

from actors.scorers.answers import was_cut_off
from protocol.records import NO_ANSWER, Episode, Failure

WINS = ("success", "reward 1")
_LONGEST_CAUSE = 160
_ENDPOINT = re.compile(r"^.{0,300}?(?:https?://\S+): ")
_VARYING = re.compile(
    r"(?P<status>\bHTTP \d{3}\b)"
    r"|(?<!\w)'[^'\n]*\d[^'\n]*'"  # A quoted name with a digit in it, which is most often an id.
    r"|\b[\w-]*\d[\w-]*(?:[.,]\d+)*"
)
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
    return "The scorer gave no reward" if episode.reward is None else None


def _cause_of_error(error: Failure) -> str:
    """Leaves out the endpoint, numbers and ids, which differ between failures that have one cause."""
    first_line = _ENDPOINT.sub("", error.message.strip().partition("\n")[0][:1_000])
    general = _VARYING.sub(lambda found: found["status"] or "…", first_line)
    return f"{error.type} in {error.stage}: {general}".removesuffix(": ")[:_LONGEST_CAUSE]


def explanation_of(episode: Episode) -> str | None:
    """The fullest account that the record has of why the episode came out as it did."""
    if (error := episode.error) is not None:
        return f"{error.type} in {error.stage}: {error.message}"
    last = episode.steps[-1] if episode.steps else None
    if last is not None and episode.stop == "invalid":
        return "\n".join(filter(None, (last.invalid, episode.explanation)))
    reason = last.info.get("reason") if last else None
    return episode.explanation or (reason if isinstance(reason, str) else None)
