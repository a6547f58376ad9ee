"""A laptop and two servers as Linux namespaces, each with its own network, PIDs and home, and no external route."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.environments import OFFLINE_PIP, create_venv
from tests.support.processes import kill_tree
from tests.support.studies import ROOT, wait_until

IP_ADDRESSES = {"laptop": "10.77.0.1", "head": "10.77.0.2", "worker": "10.77.0.3"}


@dataclass
class Machine:
    home: Path
    init_pid: int

    @property
    def command_prefix(self):
        return ["nsenter", f"--target={self.init_pid}", "--net", "--pid", "--mount", "--uts"]

    def run(self, *arguments):
        subprocess.run([*self.command_prefix, *map(str, arguments)], check=True)


@contextmanager
def _start_machine(home):
    (home / ".ssh").mkdir(parents=True)
    flags = ["--net", "--pid", "--uts", "--fork", "--kill-child", "--mount-proc"]
    # The shell stays as PID 1, to reap the daemons that exit.
    unshare = psutil.Popen(["unshare", *flags, "bash", "-c", "while :; do sleep 1000; done"])
    try:
        (init,) = wait_until(unshare.children, 60, unshare)
        wait_until(init.children, 60, unshare)
        yield Machine(home, init.pid)
    finally:
        kill_tree(unshare)


@contextmanager
def start_machines(directory):
    """Yield the machines of `IP_ADDRESSES` by name, connected by a bridge on the laptop."""
    with ExitStack() as stack:
        machines = {name: stack.enter_context(_start_machine(directory / name)) for name in IP_ADDRESSES}
        laptop = machines["laptop"]
        laptop.run("ip", "link", "add", "eth0", "type", "bridge")
        for name, machine in machines.items():
            if machine is not laptop:
                # The peer's namespace is given as a PID, which is valid only in the outer PID namespace.
                peer = ["peer", "name", "eth0", "netns", str(machine.init_pid)]
                add_veth = ["ip", "link", "add", name, "type", "veth", *peer]
                subprocess.run(["nsenter", f"--target={laptop.init_pid}", "--net", *add_veth], check=True)
                laptop.run("ip", "link", "set", name, "master", "eth0", "up")
            machine.run("hostname", name)
            # SSH reads the home directory from /etc/passwd, not from $HOME.
            accounts = re.sub(r"(?m)^root:.*", f"root:x:0:0::{machine.home}:/bin/bash", Path("/etc/passwd").read_text())
            (machine.home / "passwd").write_text(accounts)
            machine.run("mount", "--bind", machine.home / "passwd", "/etc/passwd")
            # A private file system, with paths that are short enough for Unix sockets.
            machine.run("mount", "-t", "tmpfs", "tmpfs", "/run")
            machine.run("mkdir", "/run/sshd", "/run/t")
            machine.run("ip", "address", "add", f"{IP_ADDRESSES[name]}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                machine.run("ip", "link", "set", device, "up")
            # Ray detects the node's IP address from the default route.
            machine.run("ip", "route", "add", "default", "dev", "eth0")
        yield machines


def _copy_numba_cache(source_directory):
    """Copy the simulator's compiled kernels from the checkout, so that each server need not compile them again."""
    for path in ROOT.glob("raystereo/**/__pycache__/*.nb[ci]"):
        destination = source_directory / path.relative_to(ROOT)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, destination)


def start_ssh_server(machine, client_key, environment):
    home = machine.home
    create_venv(home / "raystereo-src" / ".venv")
    _copy_numba_cache(home / "raystereo-src")
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / ".ssh/host"], check=True)
    directories = {"TMPDIR": "/run/t", "RAY_TMPDIR": "/run/t"}
    options = {
        "HostKey": home / ".ssh/host",
        "AuthorizedKeysFile": f"{client_key}.pub",
        "StrictModes": "no",
        "PidFile": "none",
        "SetEnv": " ".join(f"{name}={value}" for name, value in (environment | OFFLINE_PIP | directories).items()),
    }
    machine.run("/usr/sbin/sshd", "-f", os.devnull, *(f"-o{name}={value}" for name, value in options.items()))
