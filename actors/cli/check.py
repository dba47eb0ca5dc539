"""`episodes check`."""

from actors.checking import Finding, check_environment
from actors.cli.options import EnvArgs, Switch, named_policy
from actors.cli.process import set_up_process, stdout_kept_clean
from actors.cli.terminal import Exit, print_json, print_rows
from actors.engine.runtime import block_on
from actors.envs.arguments import parse_pairs
from actors.envs.loading import load_environment


def check(env: str, /, *, arg: EnvArgs = None, policy: str | None = None, json: Switch = False) -> int:
    """Check that an environment keeps its contract, can be recorded and is deterministic.

    Exits with 1 if a check failed. One that could not be made is reported as skipped.

    Parameters
    ----------
    env
        A built-in name, a file.py or a module:factory.
    arg
        KEY=VALUE for the environment. Repeat it for more.
    policy
        Who plays. By default one of the environment's own, or actions made up to fit its prompt.
    json
        Print the findings as JSON.
    """
    set_up_process("off")

    async def find() -> list[Finding]:
        loaded = await load_environment(env, parse_pairs(arg or [], "-a"))
        return await check_environment(loaded, policy=named_policy(loaded, policy) if policy else None)

    with stdout_kept_clean():
        findings = block_on(find)
    if json:
        print_json(findings)
    else:
        print_rows((finding.outcome, f"{finding.check}: {finding.detail}") for finding in findings)
    return Exit.FAILED if any(finding.outcome == "failed" for finding in findings) else Exit.OK
