"""Row C2, with the whole run folder on a real S3 server."""

import os
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
import torch
from checkpoint.tools import expose_storage, require
from harness import Fault, Job, Toy, at, hang, kill, send
from safetensors.torch import load
from sharded.tools import FSDP, HSDP, Sharded, starts

from hardy.checkpoint.catalog import Catalog
from hardy.cli import main
from hardy.errors import UsageError
from hardy.rundir.storage import open_folder
from hardy.rundir.storage.remote import RemoteFolder

pytestmark = [pytest.mark.service, pytest.mark.xdist_group("s3")]

SCRIPT = Path(__file__).parents[1] / "services/s3.sh"
SHORT = {"trainer.max_steps": 6}


def free_ports():
    """The first of four, which are also free 10000 higher. All lie below the range that the kernel hands out."""
    for first in range(18400 + os.getpid() % 500 * 4, 22000, 4):
        try:
            with ExitStack() as stack:
                for port in (first + step + jump for step in range(4) for jump in (0, 10000)):
                    stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
        except OSError:
            continue
    raise AssertionError("No free ports.")


class Server:
    def __init__(self, folder):
        self.folder, self.port = folder, free_ports()

    def run(self, verb):
        environment = os.environ | {"S3_TEST_PORT": str(self.port)}
        done = subprocess.run([SCRIPT, verb, self.folder], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return dict(word.split("=") for word in done.stdout.split() if "=" in word)

    @property
    def pid(self):
        return int((self.folder / "weed.pid").read_text())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pytest.importorskip("s3fs")
    installed = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "seaweedfs-env/bin/weed")
    require(shutil.which("weed") or installed.exists(), "needs SeaweedFS: run .ci/install-services")
    server = Server(tmp_path_factory.mktemp("s3"))
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
                patch.delenv(name, raising=False)
            for name, value in server.run("up").items():
                patch.setenv(name, value)
            yield server
    finally:
        server.run("down")


@pytest.fixture
def url(server, tmp_path):
    return f"s3://test/{tmp_path.name}/run[1]"


def uploads(url):
    run = open_folder(url)
    found = run._fs.call_s3("list_multipart_uploads", Bucket="test", Prefix=run.path.partition("/")[2])
    return found.get("Uploads", [])


def listed(url):
    listing = Catalog(open_folder(url)).list()
    return [name.step for name in listing.usable], [name.step for name in listing.unfinished]


class Heavy(Toy):
    """Its checkpoint takes two parts to upload."""

    def configure_model(self):
        self.table = torch.nn.Embedding(1 << 21, 1).requires_grad_(False)
        return super().configure_model()


def expose_uploads():
    from s3fs.core import S3File, S3FileSystem

    S3FileSystem.default_block_size, call = 5 << 20, S3File._call_s3

    def exposed(self, method, *args, **options):
        if "/step-" in self.key:
            at(
                f"{method} {options.get('PartNumber', '')}".strip(),
                step=int(self.key.partition("/step-")[2][:8]),
            )
        return call(self, method, *args, **options)

    S3File._call_s3 = exposed


@pytest.fixture(scope="module")
def heavy_result(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("calm"), Heavy, **SHORT).run(1).state


def test_a_run_lives_at_a_url_and_the_commands_read_it(jobs, url, undisturbed, capsys):
    neighbour = open_folder(url.replace("[1]", "1"))  # What the brackets would match as a glob.
    neighbour.write("checkpoints/step-00000000/manifest.json", b"mine")
    job = jobs(trainer__run_dir=url, trainer__checkpoint__keep=1)
    outcome = job.run(2, [kill(0, step=9)])
    assert outcome.state == undisturbed(2)
    assert (job.status["state"], job.events("start")[-1]["step"], listed(url)) == ("finished", 9, ([21], []))
    assert main(["verify", url]) == main(["export", url, "-o", f"{url}/weights.safetensors"]) == 0
    torch.testing.assert_close(
        load(open_folder(url).read("weights.safetensors")), outcome.tensors, rtol=0, atol=0
    )
    assert neighbour.read("checkpoints/step-00000000/manifest.json") == b"mine"


def test_a_sharded_model_is_rescued_to_a_url(jobs, url, undisturbed):
    job = jobs(Sharded, trainer__run_dir=url, **FSDP, **HSDP)
    assert job.run(4, [kill(1, step=6)]).state == undisturbed(4, trainer=Sharded, **FSDP, **HSDP)
    assert (starts(job), main(["verify", url])) == ([0, 6], 0)


def test_a_job_killed_during_an_upload_leaves_nothing_visible_and_no_orphan(jobs, url, heavy_result):
    job = jobs(Heavy, trainer__run_dir=url, **SHORT)
    assert (
        job.attempt(1, [kill(place="upload_part 2", step=4)], before=expose_uploads).code == -signal.SIGKILL
    )
    assert (listed(url), len(uploads(url))) == (([0], [4]), 1)
    assert job.run(1).state == heavy_result
    assert (listed(url), uploads(url)) == (([0, 4, 6], []), [])


def test_a_stale_listing_loses_no_step_and_passes_no_partial_save_off_as_damage(jobs, url, undisturbed):
    def hide(*words):
        def shown(names):
            return [name for name in names if not any(word in name for word in words)]

        def lag():
            names, stored = RemoteFolder.names, RemoteFolder.stored_names
            RemoteFolder.names = lambda self: shown(names(self))
            RemoteFolder.stored_names = lambda self: shown(stored(self))
            expose_storage()

        return lag

    job = jobs(trainer__run_dir=url, **SHORT)
    job.attempt(1, [send(signal.SIGTERM, step=2)])
    job.attempt(1, [kill(place="write manifest", step=4)], before=hide("step-00000003", "000001.json"))
    assert job.run(1, before=hide(".unfinished")).state == undisturbed(1, **SHORT)
    assert (job.events("start")[-1]["step"], job.status["attempt"]) == (3, 3)
    assert sum(row["step"] == 2 for row in job.trace) == 1
    assert not job.events("checkpoint_damaged")


def test_a_second_live_job_is_refused_and_one_claim_wins(jobs, url):
    first, second = jobs(trainer__run_dir=url), jobs(trainer__run_dir=url)
    attempt = first.start(1, [hang(step=0)])
    first.wait_until(lambda: first.trace)
    assert second.attempt(1).code == 1 and f"Process {attempt.pids[0]} on" in second.log
    run = open_folder(url)
    assert run.claim("prize", b"a")
    sizes = iter([None, 1])
    run.size = lambda name: next(sizes)  # As if both had looked at the same time.
    assert not run.claim("prize", b"b")


def test_a_store_that_answers_501_to_a_conditional_write_can_be_claimed(url, server, monkeypatch):
    refused = []

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if "If-None-Match" in self.headers:
                refused.append(self.path)
                status, headers, data = 501, [], b"<Error><Code>NotImplemented</Code></Error>"
            else:
                with closing(HTTPConnection("127.0.0.1", server.port)) as upstream:
                    upstream.request(self.command, self.path, body, dict(self.headers))
                    answer = upstream.getresponse()
                    status, headers, data = answer.status, answer.getheaders(), answer.read()
            self.send_response(status)
            for name, value in headers:
                if name in ("Content-Length", "ETag", "Last-Modified"):
                    self.send_header(name, value)
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_HEAD = do_PUT = forward
        protocol_version = "HTTP/1.1"  # The client waits for "100 Continue".

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{proxy.server_port}")
        run = open_folder(url)
        assert (run.claim("prize", b"a"), run.claim("prize", b"b"), len(refused)) == (True, False, 1)
        proxy.shutdown()


def test_credentials_reach_neither_the_log_nor_the_run_folder(jobs, url):
    secret = "wJalr/XUtnFEMI"
    job = jobs(trainer__run_dir=url, hub_token=secret, data=f"https://me:{secret}@localhost/x", **SHORT)
    assert job.attempt(1, env={"AWS_SECRET_ACCESS_KEY": secret}).code == 1
    assert job.attempt(1, trainer__run_dir=url.replace("//", f"//test:{secret}@")).code == 2
    assert "cannot be used" in job.log and "has credentials in it" in job.log
    assert job.run(1).code == 0
    run = open_folder(url)
    assert not [path for path in run._fs.find(run.path) if b"XUtnFEMI" in run._fs.cat_file(path)]
    assert "XUtnFEMI" not in job.log


def test_missing_credentials_or_an_unknown_scheme_are_no_outage(url, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(PermissionError, match="credentials"):
        open_folder(url).write("a", b"a")
    with pytest.raises(UsageError, match="fsspec knows no 's4://'"):
        open_folder("s4://test/run")


def test_a_stalled_server_is_given_up_on_and_all_ranks_learn_of_it(jobs, url, server):
    pid = server.pid

    def impatient():
        fsspec.config.conf["s3"] = {
            "config_kwargs": {"read_timeout": 0.5, "retries": {"total_max_attempts": 1}}
        }

    job = jobs(
        trainer__run_dir=url,
        trainer__max_steps=2,
        trainer__checkpoint={},
        trainer__faults__outage_timeout=0.5,
    )
    try:
        outcome = job.attempt(
            2, [Fault("fit end", lambda _: os.kill(pid, signal.SIGSTOP), 0)], before=impatient
        )
    finally:
        os.kill(pid, signal.SIGCONT)
    assert outcome.codes == [75, 75] and "Run it again when the storage is back" in job.log
    assert job.run(2).result["step"] == 2


def test_a_server_killed_during_an_upload_is_waited_for(jobs, url, server, heavy_result):
    job, pid = jobs(Heavy, trainer__run_dir=url, **SHORT), server.pid
    attempt = job.start(
        1, [Fault("upload_part 2", lambda _: os.kill(pid, signal.SIGKILL), step=4)], before=expose_uploads
    )
    job.wait_until(lambda: "Could not write a checkpoint, and will try again" in job.log)
    server.run("up")
    assert attempt.wait().state == heavy_result
    assert not job.events("checkpoint_failed")
    assert (listed(url), uploads(url), main(["verify", url])) == (([0, 4, 6], []), [], 0)
