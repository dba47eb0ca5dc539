"""Terminal tasks in Harbor's format."""

import subprocess
from dataclasses import replace

import pytest

from actors import (
    ChatPolicy,
    ConfigError,
    Workers,
    check_environment,
    isolated_env,
    load_environment,
    run_episodes,
)
from tests.agents.support import model_at
from tests.conftest import ROOT
from tests.providers import provider
from tests.sandboxes.conftest import IMAGE
from tests.sandboxes.test_episodes import calling, results_of

pytestmark = pytest.mark.anyio
EXAMPLES = ROOT / "examples" / "terminal_tasks"
CHECKS_FILE = "[ -f done ]; echo $((1 - $?)) > /logs/verifier/reward.txt"
OFFLINE = '[environment]\nnetwork_mode = "no-network"\n'


def task_folder(folder, config=OFFLINE, test=CHECKS_FILE, solution="touch done", files=None):
    given = {"task.toml": config, "instruction.md": "Make the file `done`.\n"}
    given |= {"tests/test.sh": f"#!/bin/sh\n{test}\n", "solution/solve.sh": f"#!/bin/sh\n{solution}\n"}
    for name, text in (given | (files or {})).items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, newline="")
    return f"harbor:{folder}"


async def played(reference, backend, *commands, args=None, **options):
    env = await load_environment(reference, args)
    async with provider(calling(*[("bash", {"command": each}) for each in commands])) as server:
        return await run_episodes(env=env, policy=ChatPolicy(model_at(server)), sandbox=backend, **options)


async def test_the_examples_are_won_by_their_solutions_and_not_by_doing_nothing(backend):
    findings = await check_environment(await load_environment(f"harbor:{EXAMPLES}"), sandbox=backend)
    assert [each.detail for each in findings] == ["it won 3 tasks", "it won none of 3 tasks"]


async def test_check_names_the_tasks_that_are_broken(bubblewrap, tmp_path):
    task_folder(tmp_path / "fine")
    task_folder(tmp_path / "unsolved", config="", solution="true", test=f"echo no curl; {CHECKS_FILE}")
    task_folder(tmp_path / "easy", test="echo 1 > /logs/verifier/reward.txt")
    oracle, nothing = await check_environment(await load_environment(f"harbor:{tmp_path}"))
    assert (oracle.check, oracle.outcome, nothing.check, nothing.outcome) == (
        "oracle",
        "failed",
        "nothing",
        "failed",
    )
    assert all(words in oracle.detail for words in ("task unsolved", "no curl", "--sandbox-network"))
    assert "task easy is won by doing nothing" in nothing.detail


async def test_work_is_graded_though_the_turns_ran_out(backend, tmp_path):
    [episode] = (await played(task_folder(tmp_path), backend, "touch done", max_turns=1)).episodes
    assert (episode.ending, episode.reward, episode.success) == ("max_turns", 1, True)


async def test_tests_and_solutions_are_out_of_sight_and_a_planted_reward_does_not_count(backend, tmp_path):
    looks = f"cat /tests/* /solution/* {tmp_path}/*/*.sh 2>/dev/null | wc -c"
    plants = "mkdir /tests; echo true > /tests/test.sh; echo '{\"reward\": 1}' > /logs/verifier/reward.json"
    [episode] = (await played(task_folder(tmp_path), backend, looks, plants)).episodes
    assert (results_of(episode), episode.reward) == (["0", "[No output]"], 0)


async def test_a_reward_that_is_missing_or_bad_is_a_failure(bubblewrap, tmp_path):
    tests = {
        "empty": ("touch reward.txt", "bad reward"),
        "list": ("echo [1] > reward.json", "must map names"),
        "nan": ("echo nan > reward.txt", "not a finite number"),
        "none": ("echo why", "wrote no reward; their output ends: why"),
    }
    for name, (test, _) in tests.items():
        task_folder(tmp_path / name, test=f"cd /logs/verifier; {test}")
    task_folder(tmp_path / "slow", f"{OFFLINE}[verifier]\ntimeout_sec = 0.2", test="sleep 50")
    episodes = (await played(f"harbor:{tmp_path}", bubblewrap)).episodes
    for episode, (_, problem) in zip(episodes, [*tests.values(), ("", "took over 0.2 s")], strict=True):
        assert (episode.reward, problem in episode.error.message) == (None, True), episode.error


async def test_a_model_that_wrecks_its_sandbox_still_gets_0(bubblewrap, tmp_path):
    reference = task_folder(
        tmp_path, f"{OFFLINE}storage_mb = 8\n[verifier]\ntimeout_sec = 2", test=f"sh script; {CHECKS_FILE}"
    )
    wrecks = ["rm -rf /app", "rm -rf /logs; touch /logs", "cat /dev/zero > /a; cat /dev/zero > /b"]
    assert [(await played(reference, bubblewrap, each)).episodes[0].reward for each in wrecks] == [0] * 3
    hangs = (reference, bubblewrap, "echo sleep 50 > script")
    assert "-a ungraded=zero" in (await played(*hangs)).episodes[0].error.message
    assert (await played(*hangs, args={"ungraded": "zero"})).episodes[0].reward == 0


async def test_workers_play_in_the_sandbox_too_and_isolation_is_refused(backend, tmp_path):
    reference = task_folder(tmp_path)
    [episode] = (await played(reference, backend, "touch done; hostname", workers=Workers(1))).episodes
    assert (results_of(episode), episode.reward) == (["sandbox"], 1)
    with pytest.raises(ConfigError, match="cannot be isolated too"):
        isolated_env(await load_environment(reference))


async def test_one_of_several_rewards_can_be_chosen(bubblewrap, tmp_path):
    reference = task_folder(
        tmp_path, test="""echo '{"speed": 0.5, "style": 1}' > /logs/verifier/reward.json"""
    )
    [unscored] = (await played(reference, bubblewrap)).episodes
    [chosen] = (await played(reference, bubblewrap, args={"reward": "speed"})).episodes
    assert (unscored.reward, "-a reward=NAME" in unscored.notes[0], chosen.reward) == (None, True, 0.5)


async def test_a_task_gets_the_network_or_a_variable_only_if_allowed(bubblewrap, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADE", "0.25")
    config = '[verifier.env]\nWANTED = "${GRADE}"'
    reference = task_folder(tmp_path, config, test="echo $WANTED > /logs/verifier/reward.txt")
    with pytest.raises(ConfigError, match="pass --sandbox-env GRADE"):
        await played(reference, bubblewrap)
    result = await played(reference, replace(bubblewrap, variables=["GRADE"]), "echo $WANTED$GRADE")
    assert (results_of(result.episodes[0]), result.episodes[0].reward) == (["[No output]"], 0.25)
    assert "--sandbox-network" in result.summary.warnings[0]


async def test_the_instruction_loses_its_canary_and_files_are_read_as_saved(tmp_path):
    files = {"instruction.md": "\ufeff<!-- a canary -->\r\n# CANARY too\r\n\r\n# Title\r\nSay canary."}
    config = '\ufeffversion = "1.0"\r\n[metadata]\r\nlevel = "hard"\r\n[environment]\r\nmemory = "1.5G"'
    task_folder(tmp_path / "one", config, files=files)
    env = await load_environment(f"harbor:{tmp_path}/one/task.toml")
    [task] = env.tasks
    assert (task.id, task.input, task.metadata["level"]) == ("one", "# Title\nSay canary.", "hard")
    assert env.sandbox(task).memory_mb == 1536


@pytest.mark.parametrize(
    ("config", "files", "problem"),
    [
        ("", {"environment/docker-compose.yaml": ""}, "a compose file"),
        ('[[steps]]\nname = "one"', {}, "several steps"),
        ("[environment]\ngpus = 1", {}, "GPUs"),
        ('[environment]\nos = "windows"', {}, "windows"),
        ('[environment]\nnetwork_mode = "allowlist"', {}, "allowed hosts"),
        ('[[environment.mcp_servers]]\nname = "a"', {}, "MCP servers"),
        ('[verifier]\nenvironment_mode = "separate"', {}, "a separate verifier"),
        ('[agent]\ntimeout_sec = "soon"', {}, "agent.timeout_sec"),
        ("[agent", {}, "not TOML"),
        ("", {"tests/test.sh": None}, "no tests/test.sh"),
        ("", {"tests/test.sh": "#!/bin/sh\r\n"}, "Windows line endings"),
        ("", {"instruction.md": "# canary\n"}, "is empty"),
    ],
)
async def test_what_is_not_supported_is_refused_by_name(config, files, problem, tmp_path, caplog):
    task_folder(tmp_path / "fine")
    task_folder(tmp_path / "odd", config, files=files)
    with pytest.raises(
        ConfigError, match=rf"1 of 2 tasks cannot be played: odd \(.*{problem}.*skip_unsupported"
    ):
        await load_environment(f"harbor:{tmp_path}")
    env = await load_environment(f"harbor:{tmp_path}", {"skip_unsupported": True})
    assert ([task.id for task in env.tasks], problem in caplog.text) == (["fine"], True)


async def test_an_image_is_never_ignored(bubblewrap, tmp_path):
    with pytest.raises(ConfigError, match=r"cannot run the image .*Dockerfile"):
        await played(task_folder(tmp_path, files={"environment/Dockerfile": "FROM a"}), bubblewrap)


@pytest.mark.heavy
async def test_an_image_is_built_once_and_its_users_and_folder_are_kept(podman, tmp_path):
    dockerfile = f"""FROM {IMAGE}
RUN mkdir -p /etc && printf 'root:x:0:0::/:/bin/sh\\nguest:x:7:7::/:/bin/sh\\n' > /etc/passwd
RUN mkdir -m 777 /task && cat /proc/sys/kernel/random/uuid > /task/built
WORKDIR /task
"""
    files, test = {"environment/Dockerfile": dockerfile}, f"id -u; {CHECKS_FILE}"
    task_folder(tmp_path / "builds", f'{OFFLINE}[agent]\nuser = "guest"', test=test, files=files)
    task_folder(tmp_path / "fails", files={"environment/Dockerfile": f"FROM {IMAGE}\nRUN no-such-program"})
    task_folder(tmp_path / "missing", f'{OFFLINE}docker_image = "localhost/missing:1"')
    episodes = (
        await played(f"harbor:{tmp_path}", podman, "touch done; id -u; cat built", samples=3)
    ).episodes

    [(seen, reward, output)] = {(*results_of(each), each.reward, each.explanation) for each in episodes[:3]}
    assert (seen.split()[0], reward, output) == ("7", 1, "0")
    assert {(each.error.stage, each.reward) for each in episodes[3:]} == {("sandbox", None)}
    assert "did not build" in episodes[3].error.message
    assert "podman pull localhost/missing:1" in episodes[6].error.message
    listed = ["podman", "images", "--quiet", "localhost/episode-actors"]
    assert len(subprocess.run(listed, capture_output=True).stdout.split()) == 1  # noqa: ASYNC221
