"""Suites: the file, the table, resuming, shared limits and one budget."""

import csv
import json
import threading
from contextlib import ExitStack
from pathlib import Path
from random import Random

import anyio
import pytest
from anyio.from_thread import start_blocking_portal

from actors import ConfigError, Environment, Task, open_run, run_suite
from actors.analysis.suite_table import among_best
from actors.runs.estimates import t_quantile
from tests.cli.conftest import episodes, scratch, start
from tests.conftest import ROOT
from tests.providers import Refused, Says, provider
from tests.toys import one, walk

__all__ = ["episodes", "scratch", "start"]
TASKS = 20


def knows(body):
    """The model `mN` is right about N tasks in every five, and one."""
    number = int(body["messages"][-1]["content"].split()[-1])
    return Says(str(number if number % 5 <= int(body["model"][1:]) else -1))


@pytest.fixture
def serve():
    with start_blocking_portal() as portal, ExitStack() as servers:
        yield lambda script: servers.enter_context(portal.wrap_async_context_manager(provider(script)))


def write_suite(models, envs="abc", top="", in_env=""):
    for name in envs:
        rows = "".join(
            f"{name} {number},{number},{'odd' if number % 2 else 'even'}\n" for number in range(TASKS)
        )
        Path(f"{name}.csv").write_text(f"question,answer,kind\n{rows}")
    tables = [f'[models.{name}]\nmodel = "{name}"\nbase_url = "{url}"\n' for name, url in models.items()]
    tables += [f'[envs.{name}]\nenv = "{name}.csv"\n{in_env.format(ord(name))}\n' for name in envs]
    Path("s.toml").write_text(f'scorer = "numeric"\nprice = "1,1"\n{top}\n' + "".join(tables))


def table(text):
    timed = ("seconds_per_call", "path")
    return [{name: row[name] for name in row if name not in timed} for row in json.loads(text)["rows"]]


def test_a_suite_that_is_killed_and_run_again_has_an_undisturbed_ones_table(episodes, start, serve):
    is_halfway, may_go_on = threading.Event(), threading.Event()

    async def stalls_halfway(body):
        if sum(each.turns for each in servers) > 150 and not may_go_on.is_set():
            is_halfway.set()
            await anyio.sleep_forever()
        return knows(body)

    servers = [serve(stalls_halfway) for _ in range(5)]
    write_suite({f"m{number}": each.url for number, each in enumerate(servers)})
    killed = start("suite s.toml --out killed")
    assert is_halfway.wait(60)
    killed.kill()
    killed.wait()
    may_go_on.set()
    again, undisturbed = (episodes(f"suite s.toml --out {out} --format json") for out in ("killed", "whole"))

    assert (again.code, table(again.out)) == (0, table(undisturbed.out))
    rows = table(again.out)[:5]
    assert [(row["reward"], row["scored"]) for row in rows] == [(number / 5, TASKS) for number in range(1, 6)]
    assert (rows[0]["among_best"], rows[3]["among_best"], rows[4]["among_best"]) == (False, True, True)


def test_running_it_again_does_only_what_is_missing(episodes, serve):
    server = serve(knows)
    write_suite({"m1": server.url}, "ab")
    episodes("suite s.toml -n 5")
    write_suite({"m1": server.url, "m2": server.url}, "ab")
    assert (episodes("suite s.toml").code, episodes("suite s.toml").code, server.turns) == (0, 0, 4 * TASKS)
    assert open_run("runs/s/b/m2").summary.scored == TASKS

    Path("a.csv").write_text(Path("a.csv").read_text().replace("a 7,", "A 7,"))
    assert (episodes("suite s.toml").code, episodes("suite s.toml --reuse runs/s --out new").code) == (3, 0)
    assert server.turns == 4 * TASKS + 2


def test_one_cells_trouble_leaves_the_others_going(episodes, serve):
    write_suite({"m4": serve(knows).url, "m1": serve(Refused(401, "bad | <b>key</b>")).url}, "ab")
    Path("b.csv").unlink()
    ran = episodes("suite s.toml --format json")
    assert (ran.code, [row["status"] for row in table(ran.out)]) == (
        3,
        ["complete", "stopped", "refused", "refused"],
    )
    assert r"bad \| \<b\>key" in episodes("suite s.toml --format markdown").out


def test_one_budget_covers_every_cell_and_every_start(episodes, serve):
    server = serve(knows)
    write_suite({"m1": server.url, "m2": server.url}, top="policy_limit = 1")
    assert episodes("suite s.toml --budget-tokens 1").code == 3
    tokens = sum(open_run(run).summary.spend.input_tokens or 0 for run in Path("runs/s").glob("*/*"))
    first, _ = server.turns, episodes(f"suite s.toml --budget-tokens {tokens}")
    assert server.turns == first <= 2
    assert (episodes("suite s.toml").code, server.turns) == (0, 6 * TASKS)


def test_an_endpoints_limit_is_shared_and_another_endpoint_is_busy_meanwhile(episodes, serve):
    in_flight, other_is_done = [], threading.Event()

    async def waits_for_the_other(body):
        in_flight.append(limited.turns - len(answered))
        await anyio.to_thread.run_sync(other_is_done.wait, 60)
        answered.append(body)
        return knows(body)

    def counts(body):
        if other.turns == 3 * TASKS:
            other_is_done.set()
        return knows(body)

    answered, limited, other = [], serve(waits_for_the_other), serve(counts)
    write_suite(
        {"m1": limited.url, "m2": limited.url, "m3": other.url},
        top="max_in_flight = 2",
        in_env="max_tokens = {}",
    )
    assert (episodes("suite s.toml").code, max(in_flight)) == (0, 2)


def test_the_table_has_groups_and_four_formats(episodes, serve):
    write_suite({"m1": serve(knows).url}, "a", top='by = "kind"')
    text, markdown, comma = (
        episodes(f"suite s.toml --format {each}").out for each in ("text", "markdown", "csv")
    )
    assert text.split("\n")[0].split()[:4] == ["environment", "model", "group", "reward"]
    assert "| a | m1 | even | 0.4 | 0.168 to 0.687 | 10 | 0 |" in markdown
    rows = [(row["group"], float(row["reward"])) for row in csv.DictReader(comma.splitlines())]
    assert rows == [("", 0.4), ("even", 0.4), ("odd", 0.4), ("(mean of groups)", 0.4)]
    assert len(json.loads(Path("runs/s/suite.json").read_text())["rows"]) == 4


@pytest.mark.anyio
async def test_a_run_whose_missing_rewards_could_be_negative_gets_no_mark():
    async def gives_up(turn):
        assert int(turn.task_id) < 5
        return 1

    given = [Task(str(number), 1) for number in range(20)]
    env = Environment(factory=walk, tasks=given, scorer=lambda episode: 1 if episode.task_index < 5 else -1)
    result = await run_suite({"walk": env}, {"a": one, "b": one, "gives up": gives_up}, out="suite")
    assert ([row.among_best for row in result.rows], "not compared" in str(result)) == (
        [True, True, None],
        True,
    )


def test_the_example(episodes):
    ran = episodes("suite -n 2 --format json", ROOT / "examples" / "suite.toml")
    assert [row["among_best"] for row in table(ran.out)] == [False, True, False, True]


ENV, MODEL = '[envs.e]\nenv = "sokoban"\n', '[models.m]\npolicy = "random"\n'


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (ENV, "headed [models.NAME]"),
        (f"{ENV}[models.m]\nsamples = 2", "names nothing to play"),
        (f"{MODEL}[envs.e]\ntasks = 1", "names no environment"),
        (f"{ENV}{MODEL}temprature = 1", "m on e: there is no setting 'temprature'; did you mean temperature"),
        (f'{ENV}{MODEL}samples = "many"', "many"),
        (f"{ENV}{MODEL}budget_cost = 1", "move it to the top"),
        (f"resume = true\n{ENV}{MODEL}", "does not apply to a suite"),
        (f'{ENV}[models.gpt-4.1]\nmodel = "a"', '[models."gpt-4.1"]'),
        (f'{ENV}{MODEL}[models.M]\npolicy = "random"', "would share a folder"),
        (f"reuse = 'nowhere'\n{ENV}{MODEL}", "holds no suite"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_played(episodes, text, problem):
    Path("s.toml").write_text(text)
    ran = episodes("suite s.toml")
    assert (ran.code, problem in ran.err, Path("runs").exists()) == (2, True, False), ran.err


@pytest.mark.anyio
async def test_from_python_a_generator_is_shared_and_failing_hard_tasks_earns_no_mark():
    async def gives_up(turn):
        assert int(turn.task_id) < 5
        return 1

    env = Environment(
        factory=walk, tasks=(Task(str(number), 1) for number in range(40)), scorer=lambda episode: 1
    )
    result = await run_suite({"walk": env}, {"steady": one, "gives up": gives_up}, out="suite")
    assert [(row.reward, row.without_reward, row.among_best) for row in result.rows] == [
        (1, 0, True),
        (1, 35, False),
    ]
    with pytest.raises(ConfigError, match="pass out="):
        await run_suite({"walk": env}, {"steady": one})


@pytest.mark.parametrize(("tasks", "samples"), [(12, 1), (12, 4), (50, 1), (50, 2)])
@pytest.mark.parametrize("is_binary", [True, False])
def test_equal_models_are_told_apart_in_at_most_5_tables_in_100(is_binary, tasks, samples):
    def equal_models():
        levels = [rng.uniform(0.1, 0.9) for _ in range(tasks)]
        draw = (lambda level: float(rng.random() < level)) if is_binary else lambda level: rng.gauss(level, 1)
        return {
            model: {n: [draw(each) for _ in range(samples)] for n, each in enumerate(levels)}
            for model in "abcde"
        }

    rng, trials = Random(0), 300
    wrong = sum(not all(among_best({env: equal_models() for env in "xyz"}).values()) for _ in range(trials))
    assert wrong <= 0.05 * trials


@pytest.mark.parametrize(
    ("degrees", "tabled"), [(1, 636.619), (2, 31.599), (5, 6.869), (30, 3.646), (120, 3.373)]
)
def test_t_quantiles_at_another_level_are_those_of_the_tables(degrees, tabled):
    assert t_quantile(degrees, 0.999) == pytest.approx(tabled, abs=0.001)


def test_json_prints_the_table_as_other_commands_do(episodes, serve):
    write_suite({"m1": serve(knows).url}, "a")
    assert json.loads(episodes("suite s.toml --json").out) == json.loads(
        episodes("suite s.toml --format json").out
    )
    assert episodes("suite s.toml --json --format csv").code == 2


def test_a_changed_setting_is_refused_with_reuse_as_the_remedy(episodes, serve):
    write_suite({"m1": serve(knows).url}, "a")
    episodes("suite s.toml")
    Path("s.toml").write_text("seed = 5\n" + Path("s.toml").read_text())
    ran = episodes("suite s.toml")
    assert (ran.code, "--reuse" in ran.out) == (3, True)
