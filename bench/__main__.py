"""Runs the named scenarios, or else the default ones. Exits with 1 if a target is missed."""

import argparse
import importlib
import json
import pkgutil
import platform
import sys
from dataclasses import asdict
from pathlib import Path

from bench import scenarios
from bench.charts import draw_charts
from bench.harness import Figure


def main() -> int:
    known = [module.name for module in pkgutil.iter_modules(scenarios.__path__)]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"any of {', '.join(known)}")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every repeat's figures here")
    parser.add_argument("--charts", type=Path, metavar="FOLDER", help="draw charts here; needs matplotlib")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(known):
        parser.error(f"there is no scenario {min(unknown)!r}; choose from {', '.join(known)}")
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")

    results: dict[str, list[Figure]] = {}
    for name in options.scenarios or known:
        scenario = importlib.import_module(f"bench.scenarios.{name}")
        if getattr(scenario, "ON_REQUEST", False) and not options.scenarios:
            print(f"{name}: not run unless named")
            continue
        print(f"{name}: {(scenario.__doc__ or '').splitlines()[0]}", flush=True)
        results[name] = []
        for figure in scenario.run(options.repeats):
            print(f"  {figure}", flush=True)
            results[name].append(figure)
    figures = [figure for each in results.values() for figure in each]
    if options.charts:
        draw_charts(figures, options.charts)
    if options.json:
        machine = {"python": platform.python_version(), "platform": platform.platform()}
        rows = {
            name: [asdict(figure) | {"median": figure.median, "met": figure.met} for figure in each]
            for name, each in results.items()
        }
        options.json.write_text(json.dumps({**machine, "scenarios": rows}, indent=2) + "\n")
    return 0 if all(figure.met for figure in figures) else 1


sys.exit(main())
