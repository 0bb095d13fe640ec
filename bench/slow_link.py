#!/usr/bin/env python3
"""Times decode on two MPI ranks against one process, with a delay between the ranks.

    sudo bench/slow_link.py model.gguf --delay 0.5 -- -t 1

Each rank gets a network namespace, and this program carries the packets between them, so it needs
root, iproute2 and /dev/net/tun. Options after -- go to `hexpert bench`.
"""

import argparse
import collections
import contextlib
import fcntl
import json
import os
import select
import statistics
import struct
import subprocess
import tempfile
import threading
import time
from pathlib import Path

HOSTS = ["10.9.0.1", "10.9.0.2"]
TUNSETIFF, IFF_TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)


def namespace_of(host: str) -> str:
    return f"hexpert-{os.getpid()}-{host}"


def make_host(host: str, stack: contextlib.ExitStack) -> int:
    """Gives the descriptor through which its packets pass."""
    space, device = namespace_of(host), f"hx{os.getpid()}-{host[-1]}"
    ip("netns", "add", space)
    stack.callback(ip, "netns", "delete", space)
    tunnel = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tunnel, TUNSETIFF, struct.pack("16sH", device.encode(), IFF_TUN_WITHOUT_HEADER))
    ip("link", "set", device, "netns", space)
    ip("-n", space, "address", "add", f"{host}/24", "dev", device)
    for name in (device, "lo"):
        ip("-n", space, "link", "set", name, "up")
    return tunnel


def carry(tunnels: list[int], delay: float) -> None:
    packets: collections.deque[tuple[float, int, bytes]] = collections.deque()
    with contextlib.suppress(OSError):  # which comes once the namespaces are gone
        while True:
            wait = max(packets[0][0] - time.monotonic(), 0) if packets else None
            for source in select.select(tunnels, [], [], wait)[0]:
                target = tunnels[source == tunnels[0]]
                packets.append((time.monotonic() + delay, target, os.read(source, 1 << 16)))
            while packets and packets[0][0] <= time.monotonic():
                os.write(*packets.popleft()[1:])


def mpirun(folder: Path) -> list[str]:
    """It enters the other namespace where it would use ssh."""
    agent = folder / "enter"
    agent.write_text(
        f'#!/bin/sh\nto=$1; shift; exec ip netns exec {namespace_of("$to")} sh -c "$*"\n'
    )
    agent.chmod(0o755)
    start = ["ip", "netns", "exec", namespace_of(HOSTS[0]), "mpirun", "--allow-run-as-root"]
    settings = ["--mca", "plm_rsh_agent", str(agent), "--mca", "btl", "tcp,self"]
    return [*start, *settings, "-H", ",".join(HOSTS)]


def decode_speed(command: list[str]) -> float:
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return float(json.loads(done.stdout)["decode_tok_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("options", nargs="*")
    parser.add_argument("--delay", type=float, default=0.5, help="milliseconds each way")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--program", default=Path(__file__).parents[1] / "build/hexpert")
    args = parser.parse_intermixed_args()
    bench = [os.path.abspath(args.program), "bench", os.path.abspath(args.model), "--json"]
    bench += ["-p", "0", "-n", "32", *args.options]
    with contextlib.ExitStack() as stack:
        tunnels = [make_host(host, stack) for host in HOSTS]
        threading.Thread(target=carry, args=(tunnels, args.delay / 1000), daemon=True).start()
        launcher = mpirun(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        rounds = [(decode_speed(bench), decode_speed(launcher + bench)) for _ in range(args.rounds)]
    ones, twos = zip(*rounds, strict=True)
    ratios = [two / one for one, two in rounds]
    one, two = statistics.median(ones), statistics.median(twos)
    print(f"one process {one:.1f}, two ranks {two:.1f} tokens/s")
    print(f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
