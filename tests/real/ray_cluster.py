"""Plays a run on a two-node Ray cluster and kills one node in the middle. Prints what came of it.

Ray probes for its address and may report usage, so this runs only where there is nothing but loopback.
"""

import fcntl
import json
import os
import socket
import struct
import sys

import anyio

from actors import Limits, Runtime, Step, Task, Workers


def bring_loopback_up():
    assert [name for _, name in socket.if_nameindex() if name != "lo" and is_up(name)] == []
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # SIOCSIFFLAGS: up, running.


def is_up(name):
    with socket.socket() as any_socket:
        flags = fcntl.ioctl(any_socket, 0x8913, struct.pack("16s16x", name.encode()))  # SIOCGIFFLAGS
    return struct.unpack("16sH14x", flags)[1] & 1


class OnANode:
    def __init__(self, task):
        self.left = 4

    async def reset(self):
        import ray

        return ray.get_runtime_context().get_node_id()

    async def step(self, action):
        await anyio.sleep(0.05)
        self.left -= 1
        return Step(None, reward=action, terminated=not self.left)


async def main(cluster, doomed, out):
    nodes = []
    async with (
        Runtime(Limits(episodes=16)) as runtime,
        runtime.stream(
            [Task(str(number)) for number in range(100)],
            env=OnANode,
            policy=lambda turn: turn.rng.random(),
            samples=2,
            out=out,
            workers=Workers(2, ray=cluster.address),
        ) as episodes,
    ):
        async for episode in episodes:
            nodes.append(episode.initial)
            if len(nodes) == 40:
                await anyio.to_thread.run_sync(lambda: cluster.remove_node(doomed, allow_graceful=False))
    print(json.dumps({"nodes_before": len(set(nodes[:40])), "nodes_after": len(set(nodes[-40:]))}))


if __name__ == "__main__":
    bring_loopback_up()
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_health_check_initial_delay_ms": "0"}
    os.environ |= {"RAY_health_check_period_ms": "500", "RAY_health_check_failure_threshold": "3"}
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 80 * 2**20}
    cluster = Cluster(initialize_head=True, head_node_args={**small, "include_dashboard": False})
    try:
        anyio.run(main, cluster, cluster.add_node(**small), sys.argv[1])
    finally:
        cluster.shutdown()
