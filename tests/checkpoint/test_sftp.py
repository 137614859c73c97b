"""Row C2, with the whole run folder on a real OpenSSH server."""

import getpass
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import fsspec
import psutil
import pytest
import torch
from checkpoint.tools import require
from harness import Fault, kill
from safetensors.torch import load

from hardy.cli import main
from hardy.errors import UsageError
from hardy.retry import attempts
from hardy.rundir.storage import open_folder

pytestmark = pytest.mark.service

SSHD = "/usr/sbin/sshd"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """`server(*prefix)` starts one, and gives a URL and the process. `prefix` is a command to start it through."""
    pytest.importorskip("paramiko")
    require(os.path.exists(SSHD) and not os.geteuid(), "needs root and OpenSSH: run .ci/install-services")
    os.makedirs("/run/sshd", exist_ok=True)
    key, started = tmp_path / "key", []
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    monkeypatch.setitem(fsspec.config.conf, "sftp", {"key_filename": str(key), "look_for_keys": False})

    def start(*prefix):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        settings = [f"ListenAddress 127.0.0.1:{port}", f"HostKey {key}", f"AuthorizedKeysFile {key}.pub"]
        settings += ["StrictModes no", "PidFile none", "UsePAM yes", "Subsystem sftp internal-sftp"]
        settings += ["AuthenticationMethods publickey", "MaxStartups 100"]
        (tmp_path / "sshd_config").write_text("\n".join(settings))
        started.append(
            subprocess.Popen([*prefix, SSHD, "-D", "-f", tmp_path / "sshd_config", "-E", tmp_path / "log"])
        )
        assert any(socket.socket().connect_ex(("127.0.0.1", port)) == 0 for _ in attempts(20, delay=0.02))
        return f"sftp://{getpass.getuser()}@127.0.0.1:{port}{tmp_path}/disk/run[1]", started[-1]

    yield start
    for process in started:
        drop_connections(process.pid)
        process.kill()
        process.wait()


def drop_connections(pid):
    for child in psutil.Process(pid).children(recursive=True):
        try:
            child.send_signal(signal.SIGKILL)
        except psutil.NoSuchProcess:
            continue


def test_a_run_outlasts_a_kill_and_dropped_connections_and_the_commands_read_it(jobs, server, undisturbed):
    url, sshd = server()
    pid, login = sshd.pid, fsspec.config.conf["sftp"]

    def drop(value):
        assert psutil.Process(pid).children(), "There is no connection to drop."
        drop_connections(pid)
        return value

    job = jobs(trainer__run_dir=url, trainer__checkpoint__keep=1)
    faults = [Fault("forward", drop, rank=0, step=5), kill(0, step=9)]
    outcome = job.run(2, faults, before=lambda: fsspec.config.conf.update(sftp=login))
    assert outcome.state == undisturbed(2) and not job.events("checkpoint_failed")
    assert (job.status["state"], job.events("start")[-1]["step"]) == ("finished", 9)
    assert len((open_folder(url) / "checkpoints").names()) == 1 and f"Starting in {url} " in job.log
    assert main(["status", url]) == main(["verify", url]) == 0
    assert main(["export", url, "-o", f"{url}/weights.safetensors"]) == 0
    exported = load(open_folder(url).read("weights.safetensors"))
    torch.testing.assert_close(exported, outcome.tensors, rtol=0, atol=0)


def test_threads_share_a_folder_and_one_claim_wins(server):
    run, large = open_folder(server()[0]), os.urandom(9 << 20)
    with ThreadPoolExecutor(4) as pool:
        writing = pool.submit(run.write, "a/b/large", large)
        assert sum(pool.map(lambda number: run.claim("a/prize", b"%d" % number), range(6))) == 1
        writing.result()
    with run.open("a/b/large") as file:
        file.seek(5)
        assert file.readinto(rest := bytearray(len(large) - 5)) and rest == large[5:]
    run.write("a/empty", b"")
    assert (run.read("a/empty"), (run / "a").names()) == (b"", ["b", "empty", "prize"])
    run.remove_all()
    assert run.parent.names() == []


def test_a_full_disk_on_the_server_is_an_error_and_publishes_nothing(server, tmp_path):
    (tmp_path / "disk").mkdir()
    small_disk = 'mount -t tmpfs -o size=256k tmpfs "$0" && exec "$@"'
    run = open_folder(server("unshare", "--mount", "sh", "-c", small_disk, tmp_path / "disk")[0])
    run.write("file", b"old")
    with pytest.raises(OSError):
        run.write("file", bytes(1 << 20))
    assert (run.names(), run.read("file")) == (["file"], b"old")


def test_a_stalled_server_is_an_outage_and_a_wrong_login_is_not(server):
    url, sshd = server()
    fsspec.config.conf["sftp"]["timeout"] = 2
    (run := open_folder(url)).write("file", b"a")
    for child in psutil.Process(sshd.pid).children(recursive=True):
        child.suspend()
    with pytest.raises(ConnectionError):
        run.read("file")
    assert run.read("file") == b"a"
    with pytest.raises(PermissionError, match="does not accept the login"):
        open_folder(url.replace("//", "//no-")).names()
    with pytest.raises(UsageError, match="FSSPEC_SFTP_PASSWORD") as refusal:
        open_folder(url.replace("@", ":hunter2@"))
    assert "hunter2" not in str(refusal.value)
    fsspec.config.conf["sftp"]["key_filename"] += "-gone"
    with pytest.raises(PermissionError, match="key-gone"):
        open_folder(url).names()
