"""`episodes list`."""

import inspect
from typing import Any

from actors.cli.options import Switch
from actors.cli.terminal import print_json, print_rows
from actors.envs.built_in import BUILT_IN, built_in_loader


def list_environments(*, json: Switch = False) -> None:
    """List the built-in environments, with their arguments and policies.

    Parameters
    ----------
    json
        Print the list as JSON.
    """
    entries = [_entry(name) for name in BUILT_IN]
    if json:
        print_json(entries)
        return
    rows = []
    for entry in entries:
        rows.append((entry["name"], entry["description"]))
        rows.append(("", f"arguments (-a): {', '.join(entry['arguments'])}"))
        rows.append(("", f"policies (--policy): {', '.join(entry['policies'])}"))
        if entry["model_policies"]:
            rows.append(("", f"of those, taking --model: {', '.join(entry['model_policies'])}"))
    print_rows(rows)


def _entry(name: str) -> dict[str, Any]:
    loader = built_in_loader(name)
    env = loader()
    return {
        "name": name,
        "description": (inspect.getdoc(loader) or "").partition("\n")[0],
        "arguments": list(inspect.signature(loader).parameters),
        "policies": list({**env.baselines, **env.model_policies}),
        "model_policies": list(env.model_policies),
    }
