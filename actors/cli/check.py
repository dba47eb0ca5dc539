"""`episodes check`."""

from actors.checking import Finding, check_environment
from actors.cli.env_options import EnvOptions
from actors.cli.options import Switch
from actors.cli.policy_options import named_policy
from actors.cli.process import set_up_process, stdout_kept_clean
from actors.cli.remote_options import RemoteOptions
from actors.cli.terminal import Exit, print_json, print_rows
from actors.engine.runtime import block_on


def check(
    env: str,
    /,
    *,
    policy: str | None = None,
    json: Switch = False,
    loading: EnvOptions = EnvOptions(),
    remote: RemoteOptions = RemoteOptions(),
) -> int:
    """Check that an environment keeps its contract, can be recorded and is deterministic.

    Exits with 1 if a check failed. One that could not be made is reported as skipped.

    Parameters
    ----------
    env
        A name from `episodes list`, a data file, a file.py, a folder, a module:factory, github:OWNER/REPO, or
        an id after gym:, textarena:, reasoning-gym:, mcp: or openenv:.
    policy
        Who plays. By default one of the environment's own, or actions made up to fit its prompt.
    json
        Print the findings as JSON.
    """
    set_up_process("off")

    async def find() -> list[Finding]:
        loaded = await loading.load(env, **await remote.keywords(env))
        return await check_environment(loaded, policy=named_policy(loaded, policy) if policy else None)

    with stdout_kept_clean():
        findings = block_on(find)
    if json:
        print_json(findings)
    else:
        print_rows((finding.outcome, f"{finding.check}: {finding.detail}") for finding in findings)
    return Exit.FAILED if any(finding.outcome == "failed" for finding in findings) else Exit.OK
