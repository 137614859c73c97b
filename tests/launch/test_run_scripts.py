"""A script under `hardy run` sees what it would see under torchrun, although it runs in a fork."""

import json
import socket
import subprocess
import sys

import pytest
import torch

from hardy import compat
from hardy.launch.flags import Program
from hardy.launch.forkserver.imports import Imports

SHOW_SELF = """
    import json, sys
    import __main__
    print(json.dumps([
        __name__, __file__, __package__, vars(__main__) is globals(), sorted(globals()), sys.argv, sys.path,
    ]))
"""


@pytest.mark.parametrize("program", [["code/train.py"], ["-m", "code_.train"], ["-m", "code_"], ["code_"]])
def test_the_script_runs_as_python_would_run_it(site, program):
    for name in ("code/train.py", "code_/train.py", "code_/__main__.py"):
        site.write(name, SHOW_SELF)
    args = [*program, "--nnodes", "a b", "--", "-m", "lr=1"]
    plain = subprocess.check_output([sys.executable, *args], cwd=site.folder, env=site.env)
    assert json.loads(site.start(*args).expect(0).output) == json.loads(plain)


def test_ranks_get_torchruns_variables_and_one_hash_seed(site):
    site.script("note('start', env=dict(os.environ), order=list(set('abcdefghijklmnop')))")
    site.start("--nproc_per_node", "2", "--virtual-local-rank", "train.py", env={"RANK": "9"}).expect(0)
    site.start("train.py", env={"PET_NPROC_PER_NODE": "3"}).expect(0)
    starts = site.notes("start")
    assert len({tuple(note["order"]) for note in starts}) == 1
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_RANK", "OMP_NUM_THREADS")
    assert sorted("".join(note["env"][name] for name in names) for note in starts) == sorted(
        ["00201", "10201", "00301", "11301", "22301"]
    )
    assert site.notes("start", rank=1, size=2)[0]["env"]["CUDA_VISIBLE_DEVICES"] == "1"


def test_the_script_ends_as_it_would_under_python(site):
    site.script("""
        import atexit, threading
        unclosed = open("unclosed", "w")
        unclosed.write("kept")
        atexit.register(note, "atexit")
        threading.Timer(0.1, note, ["thread"]).start()
    """)
    site.start("train.py").expect(0)
    assert site.notes("atexit") and site.notes("thread")
    assert (site.folder / "unclosed").read_text() == "kept"


def test_workers_of_every_start_method_find_the_scripts_classes(site):
    site.script("""
        import multiprocessing

        class Sample:
            def __init__(self, index):
                self.square = index * index

        if __name__ == "__main__":
            for method in ("fork", "forkserver", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    note("loaded", squares=[sample.square for sample in pool.map(Sample, [2, 3])])
    """)
    site.start("train.py").expect(0)
    assert len(site.notes("loaded", squares=[4, 9])) == 3
    site.assert_nothing_is_left()


def test_an_executable_is_restarted_too(site):
    launch = site.start("--no-python", "sh", "-c", "[ $TORCHELASTIC_RESTART_COUNT = 1 ] || kill -TERM $$")
    assert "killed by SIGTERM. Restarting." in launch.expect(0).output


def test_output_is_redirected_teed_and_filtered(site):
    site.script("print('out', rank)\nprint('other')\nprint('err', rank, file=sys.stderr)\nattempt or die()")
    flags, filters = ["--log-dir=logs", "--redirects=2", "--tee=1"], compat.VERSION >= (2, 10)
    flags += ["--duplicate-stdout-filters=out"] * filters
    output = site.start(*flags, "train.py").expect(0).output
    assert output.count("[default0]:out 0\n") == 2 and "err 0" not in output
    [logs] = (site.folder / "logs").iterdir()
    for attempt in ("attempt_0", "attempt_1"):
        assert (logs / attempt / "0/stderr.log").read_text() == "err 0\n"
        assert not filters or (logs / attempt / "filtered_stdout.log").read_text() == "[default0]:out 0\n"
    site.script("print('out', rank)")
    named = site.start("--tee=1", "--log-line-prefix-template=${hostname}/${rank} ", "train.py").expect(0)
    assert f"{socket.gethostname()}/0 out 0\n" in named.output
    assert (
        site.start("--nproc-per-node=2", "--local-ranks-filter=1", "train.py").expect(0).output == "out 1\n"
    )


def test_a_line_written_in_pieces_is_teed_whole(site):
    site.script("import time\nfor piece in ('a ', 'b\\nc', ' d'):\n    print(end=piece)\n    time.sleep(0.1)")
    output = site.start("--log-dir=logs", "--tee=1", "train.py").expect(0).output
    assert output == "[default0]:a b\n[default0]:c d\n"


@pytest.mark.parametrize(
    ("flag", "since"),
    [("--event-log-handler=console", 8), ("--numa-binding=node", 9), ("--duplicate-stderr-filters=x", 10)],
)
def test_a_flag_that_this_torch_cannot_honour_names_the_version_that_can(site, flag, since):
    site.script("print('ran')")
    if (2, since) > compat.VERSION:
        output = site.start(flag, "train.py").expect(2).output
        assert f"needs torch 2.{since} or later" in output and flag.partition("=")[0] in output
        assert "ran\n" not in output
    elif "numa" in flag and not torch.cuda.is_available():
        assert "cannot find the cores next to GPU 0" in site.start(flag, "train.py").expect(2).output
    else:
        assert "ran\n" in site.start(flag, "train.py").expect(0).output


COUNTED = "with open('imports', 'a') as file: file.write('x')\n"


@pytest.mark.parametrize(
    ("flags", "folder", "imports"),
    [
        (["--preload=heavy"], ".", 1),
        ([], "site-packages", 1),
        ([], ".", 2),
        (["--start-method=spawn"], "site-packages", 2),
    ],
)
def test_installed_and_named_modules_are_imported_once(site, flags, folder, imports):
    site.write(f"{folder}/heavy.py", COUNTED)
    site.script("import heavy\nattempt or die()")
    site.start(*flags, "train.py", env={"PYTHONPATH": f"{site.env['PYTHONPATH']}:{folder}"}).expect(0)
    assert len((site.folder / "imports").read_text()) == imports


@pytest.mark.parametrize(
    ("code", "why"),
    [
        (
            "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()",
            "a thread",
        ),
        ("import os\nrank = os.getenv('LOCAL_RANK', '0')", "reads LOCAL_RANK"),
        ("import os\nif 'RANK' not in dict(os.environ): os.abort()", "fresh processes"),
    ],
)
def test_a_module_that_is_unsafe_to_fork_with_is_imported_afresh(site, code, why):
    site.write("unsafe.py", f"import os\npid = os.getpid()\n{code}")
    site.script("import unsafe\nassert unsafe.pid == os.getpid()")
    assert why in site.start("--preload=unsafe", "train.py").expect(0).output


def test_a_module_that_has_started_cuda_is_not_forked_with(site):
    site.write("torch.py", "from unittest.mock import Mock\ncuda = Mock(is_initialized=lambda: True)")
    site.script("assert 'torch' not in sys.modules")
    output = site.start("train.py", env={"HARDY_PRELOAD": "torch"}).expect(0).output
    assert "it initializes CUDA. Ranks start as fresh processes" in output


def test_a_preload_that_fails_is_wrong_usage(site):
    site.script("note('start')")
    assert "No module named 'missing'" in site.start("--preload=missing", "train.py").expect(2).output
    assert not site.notes("start")


def test_variables_that_the_script_sets_are_there_when_its_libraries_load(site):
    site.write("site-packages/torch.py", "import os\nthreads = os.environ.get('OMP_NUM_THREADS')")
    site.write(
        "train.py", "import os\nos.environ['OMP_NUM_THREADS'] = '5'\nimport torch\nprint(torch.threads)"
    )
    output = (
        site.start("train.py", env={"HARDY_PRELOAD": "torch", "PYTHONPATH": "site-packages"}).expect(0).output
    )
    assert "train.py, line 2 sets variables" in output and output.endswith("\n5\n")


def test_fabric_is_preloaded_once_a_rank_has_used_it(site):
    site.write("lightning/fabric.py", f"import os\nhome = os.environ['HF_HOME']\n{COUNTED}")
    site.script("""
        def main():
            note("start", warm="lightning.fabric" in sys.modules)
            os.environ["HF_HOME"] = "here"
            import lightning.fabric
            assert lightning.fabric.home == "here"
            wait(lambda: Path("imports").read_text() == "xx")
            attempt or die()
        main()
    """)
    site.write("lightning/__init__.py", "")
    site.start("--preload=json", "train.py").expect(0)
    assert [note["warm"] for note in site.notes("start")] == [False, True]


def test_forked_ranks_do_not_share_their_unseeded_randomness(site):
    site.script("import random, numpy.random\nnote('drew', numbers=[random.random(), numpy.random.rand()])")
    site.start("--nproc-per-node=2", "train.py").expect(0)
    assert len({number for note in site.notes("drew") for number in note["numbers"]}) == 4


def test_imports_are_followed_through_the_users_own_modules(site):
    site.write(
        "train.py", "import json\nfrom own import model\nimport setup_\nimport rich\ndef f(): import xxhash"
    )
    site.write("own/__init__.py", "import yaml")
    site.write("own/model.py", "from . import layers\nfrom fsspec.core import url_to_fs")
    site.write("own/layers.py", "import psutil, missing")
    site.write("setup_.py", "import os\nif True:\n    os.environ.setdefault('HF_HOME', '/data')")
    imports = Imports.of(Program(str(site.folder / "train.py"), ()))
    assert imports.early == {"yaml": set(), "psutil": set(), "fsspec.core": {"url_to_fs"}}
    assert (imports.late, imports.setup) == (["rich"], "setup_.py, line 2")
