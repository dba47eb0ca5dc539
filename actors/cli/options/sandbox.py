"""The flags that say how sandboxes are made, and what they are allowed."""

from dataclasses import dataclass

from cyclopts import Parameter

from actors.cli.options import Repeated, Switch, groups
from protocol.errors import require_count
from protocol.sandboxes import SandboxOptions


@Parameter(name="*", group=groups.SANDBOXES)
@dataclass(frozen=True, kw_only=True)
class SandboxFlags:
    sandbox: str | None = None
    """What runs the model's code: auto, bubblewrap, docker, podman, a plugin, or none, which isolates
    nothing. Naming one also puts an agent's program inside it."""
    sandbox_network: Switch = False
    """Allow the network, for pulling and building images and for the tasks that ask for it."""
    sandbox_env: Repeated = None
    """The name of a variable of yours that a task may ask for. Repeat it for more."""
    sandbox_image: str | None = None
    """The container image for a sandbox that names none."""
    sandbox_memory: int | None = None
    """Megabytes of memory for each sandbox, in place of what it asks for."""
    sandbox_disk: int | None = None
    """Megabytes that each sandbox may write, in place of what it asks for."""
    sandbox_processes: int | None = None
    """Processes and threads for each sandbox, in place of what it asks for."""

    def to_options(self) -> SandboxOptions | None:
        if self == SandboxFlags():
            return None
        for size in ("memory", "disk", "processes"):
            if (value := getattr(self, f"sandbox_{size}")) is not None:
                require_count(f"--sandbox-{size}", value, least=8)
        name = (self.sandbox or "auto").strip()
        return SandboxOptions(
            backend=name if ":" in name else name.lower(),
            network=self.sandbox_network,
            variables=self.sandbox_env or (),
            image=self.sandbox_image,
            memory_mb=self.sandbox_memory,
            disk_mb=self.sandbox_disk,
            processes=self.sandbox_processes,
        )
