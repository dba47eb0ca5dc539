from actors import run_episodes_sync
from actors.runs.settings import recorded_arguments

PARTS = """
from actors import Environment, mix
from tests.toys import tasks, walk

both = mix({name: (Environment(factory=walk, tasks=tasks(2)), 1) for name in "ab"})
"""


def test_a_mix_that_was_played_from_python_is_loaded_again_from_its_file(episodes, tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    exec(PARTS, names := {})
    run_episodes_sync(env=names["both"], policy=lambda turn: 1, out=tmp_path / "run")
    replayed = episodes("replay", tmp_path / "run", "--env", f"{tmp_path / 'parts.py'}:both")
    assert (replayed.code, "4 identical" in replayed.out) == (0, True), replayed.err


def test_an_environment_that_is_only_named_mix_keeps_its_recorded_arguments():
    assert recorded_arguments({"env": "mix", "args": {"size": 3}}, given={}) == {"size": 3}
