"""An agent's program for tests. Its first argument says what it does."""

import http.client
import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit


def ask(messages):
    address = urlsplit(os.environ["OPENAI_BASE_URL"])
    body = {"model": "any", "messages": messages, "user": f"a new id each time: {os.getpid()}"}
    connection = http.client.HTTPConnection(address.netloc)
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    connection.request("POST", f"{address.path}/chat/completions", json.dumps(body), headers)
    reply = json.load(connection.getresponse())
    if "error" in reply:
        sys.exit(reply["error"]["message"])
    return reply["choices"][0]["message"]


def chat(prompt, turns):
    messages = [{"role": "user", "content": prompt}]
    for _ in range(int(turns)):
        messages += [ask(messages), {"role": "user", "content": "Go on."}]
    print(messages[-2]["content"])


def spawn(folder, prompt, turns):
    """Leaves two sleepers, of which one is outside its process group, and says who they all are."""
    sleepers = [subprocess.Popen(["sleep", "100"], start_new_session=apart) for apart in (False, True)]
    for pid in (os.getpid(), os.getppid(), *(sleeper.pid for sleeper in sleepers)):
        Path(folder, str(pid)).touch()
    print("started", file=sys.stderr, flush=True)
    chat(prompt, turns)


def describe(*arguments):
    files = {name: Path(name).read_text() for name in arguments if name.endswith("prompt.txt")}
    seen = {"arguments": arguments, "files": files, "stdin": sys.stdin.read(), "cwd": str(Path.cwd())}
    print(json.dumps(seen | {"env": dict(os.environ)}))


def leak(path):
    print(ask([{"role": "user", "content": Path(path).read_text()}])["content"], Path(path).read_text())


def stubborn(prompt):
    while True:
        try:
            ask([{"role": "user", "content": prompt}])
        except SystemExit:
            continue


globals()[sys.argv[1]](*sys.argv[2:])
