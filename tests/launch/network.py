"""Test hosts in network namespaces of their own, which can be crashed and cut off."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "services" / "hosts.sh"


class Network:
    def __init__(self, folder):
        self._folder = folder
        able = os.geteuid() == 0 and all(map(shutil.which, ["ip", "unshare", "nsenter"]))
        if not able or subprocess.run(["unshare", "--net", "--pid", "--fork", "true"]).returncode:
            give_up = pytest.fail if os.environ.get("HARDY_REQUIRE_SERVICES") == "1" else pytest.skip
            give_up("Network namespaces need root and iproute2.")
        self.boot()

    def boot(self):
        """Every host that is not running."""
        self._call("up")

    def pid(self, host):
        return int((self._folder / f"{host}.host").read_text())

    def prefix(self, host):
        """Put before a command to run it on the host."""
        return ["bash", SCRIPT, "run", self._folder, host]

    def cut(self, host):
        self._call("run", host, "ip", "link", "set", "eth0", "down")

    def mend(self, host):
        self._call("run", host, "ip", "link", "set", "eth0", "up")

    def power_off(self, host):
        self.cut(host)  # Or its kernel would close its connections, which a dead one cannot.
        self._call("crash", host)

    def close(self):
        self._call("down")

    def _call(self, verb, *args):
        subprocess.run(["bash", SCRIPT, verb, self._folder, *args], check=True)
