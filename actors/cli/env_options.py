"""The flags that say how an environment is loaded."""

from dataclasses import dataclass
from typing import Annotated, Any

from cyclopts import Parameter

from actors.envs.arguments import parse_pairs
from actors.envs.loading import load_environment
from protocol.interfaces import Environment


@Parameter(name="*", group="Environment")
@dataclass(frozen=True, kw_only=True)
class EnvOptions:
    arg: Annotated[list[str] | None, Parameter(name=["--arg", "-a"], negative="")] = None
    """KEY=VALUE for the environment. Repeat it for more."""

    async def load(self, reference: str, **remote: Any) -> Environment:
        return await load_environment(reference, parse_pairs(self.arg or [], "-a"), **remote)
