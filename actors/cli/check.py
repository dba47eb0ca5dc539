"""`episodes check`."""

from actors.checking import Finding, check_environment
from actors.cli.data_report import ReportPrinter
from actors.cli.options import Switch
from actors.cli.options.environment import EnvOptions, RemoteOptions
from actors.cli.options.model import resolve_policy
from actors.cli.options.sandbox import SandboxFlags
from actors.cli.process import set_up_process, stdout_to_stderr
from actors.cli.terminal import ExitCode, print_json, print_rows
from actors.engine.runtime import block_on
from actors.envs.datasets.tasks import DataTasks


def check(
    env: str,
    /,
    *,
    policy: str | None = None,
    json: Switch = False,
    loading: EnvOptions = EnvOptions(),
    remote: RemoteOptions = RemoteOptions(),
    sandboxes: SandboxFlags = SandboxFlags(),
) -> int:
    """Check that an environment keeps its contract, can be recorded and is deterministic.

    Exits with 1 if a check failed. A check that could not run is reported as skipped. Terminal tasks are
    each played by their solution, which must win, and by doing nothing, which must not.

    Parameters
    ----------
    env
        A name from `episodes list`, a data file, a glob, a file.py, a folder, a module:factory,
        github:OWNER/REPO, harbor:FOLDER, or an id after hf:, gym:, textarena:, reasoning-gym:, mcp: or
        openenv:.
    policy
        The policy to play. By default one of the environment's own, or random actions that fit its prompt.
    json
        Print the findings as JSON.
    """
    set_up_process(None)

    async def find() -> list[Finding]:
        loaded = await loading.load(env, **await remote.load_keywords(env))
        player = resolve_policy(loaded, policy) if policy else None
        findings = await check_environment(loaded, policy=player, sandbox=sandboxes.to_options())
        if isinstance(loaded.tasks, DataTasks) and isinstance(
            printer := loaded.tasks.on_report, ReportPrinter
        ):
            findings += [Finding("tasks", "failed", fault) for fault in printer.scorer_faults]
        return findings

    with stdout_to_stderr():
        findings = block_on(find)
    if json:
        print_json(findings)
    else:
        print_rows((finding.outcome, f"{finding.check}: {finding.detail}") for finding in findings)
    return ExitCode.FAILED if any(finding.outcome == "failed" for finding in findings) else ExitCode.OK
