"""The flags of the simulated user."""

from dataclasses import dataclass

from cyclopts import Parameter

from actors.cli.options import Repeated, groups
from actors.cli.options.model import model_for_role
from actors.envs.simulated_user import MAX_TURNS, with_simulated_user
from actors.models.dialects import Api
from protocol.errors import ConfigError
from protocol.interfaces import Environment


@Parameter(name="*", group=groups.USER)
@dataclass(frozen=True, kw_only=True)
class UserOptions:
    user_model: str | None = None
    """A model that plays the user, named as for --model. A task's prompt is then that user's goal."""
    user_base_url: str | None = None
    """The user's endpoint."""
    user_api_key_env: str | None = None
    """The environment variable that holds the user's key."""
    user_api: Api | None = None
    """The API that the user's endpoint speaks, as for --api."""
    user_header: Repeated = None
    """An HTTP header for the user's requests, as 'NAME: VALUE'. Repeat it for more."""
    user_param: Repeated = None
    """KEY=VALUE for the user's requests, such as temperature=0. Repeat it for more."""
    user_turns: int = MAX_TURNS
    """Truncate an episode after this many replies to the user."""
    user_ending_tool: Repeated = None
    """A tool whose call ends the episode. Repeat it for more."""

    def apply(self, env: Environment) -> Environment:
        if self.user_model is None:
            if self != UserOptions():
                raise ConfigError("the --user- flags need a model to play the user; add --user-model NAME")
            return env
        model = model_for_role(
            "user",
            self.user_model,
            base_url=self.user_base_url,
            api_key_env=self.user_api_key_env,
            api=self.user_api,
            header=self.user_header,
            param=self.user_param,
        )
        return with_simulated_user(
            env, model, max_turns=self.user_turns, ending_tools=self.user_ending_tool or ()
        )
