import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from schedulers.cluster import AWKWARD_ARGUMENTS, EXAMPLES

import hardy.launch
from hardy.cli import main
from hardy.errors import Failed, Stopped, UsageError
from hardy.launch.flags import build_parser
from hardy.launch.schedulers.commands import job_environment

TEMPLATES = Path(hardy.launch.__file__).parent / "schedulers/templates"
both = pytest.mark.parametrize("scheduler", ["slurm", "sge"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A project on a machine that has bash and no scheduler."""
    folder = tmp_path / 'it\'s "my" $HOME\n#$ -h'
    (folder / "bin").mkdir(parents=True)
    (folder / "bin" / "bash").symlink_to("/bin/bash")
    (folder / "train.py").touch()
    (folder / "broken.py").write_text("def f(:\n")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("PATH", str(folder / "bin"))
    return folder


@pytest.fixture
def printed(capfdbinary):
    def script(scheduler, *arguments):
        assert main(["submit", scheduler, "--print", *arguments]) == 0
        return os.fsdecode(capfdbinary.readouterr().out)

    return script


def directives(script):
    return [line.split(" ", 1)[1] for line in script.split("\n") if line.startswith(("#SBATCH", "#$"))]


def evaluate(script, words):
    """What bash makes of these words after the part of the script that depends on the job."""
    code = script.partition("# From here on")[0] + f"printf '%s\\0' {words}"
    done = subprocess.run(["bash"], input=os.fsencode(code), cwd="/", capture_output=True, check=True)
    return os.fsdecode(done.stdout).split("\0")[:-1]


@both
def test_the_folder_and_arguments_stay_text(scheduler, printed, folder):
    typed = ["train.py", *AWKWARD_ARGUMENTS, "--option", "--print", "tab\t'\\n", "\udcff"]
    script = printed(scheduler, *typed)
    assert evaluate(script, '"$PWD" "${python[@]}" "${train[@]}"') == [str(folder), sys.executable, *typed]
    assert directives(script) == directives(printed(scheduler, "train.py"))


@both
def test_a_standby_is_asked_of_the_launcher(scheduler, printed):
    script = printed(scheduler, "--standby", "--run-option", "--no-snapshots", "train.py")
    assert evaluate(script, '"${train[@]}"') == ["--no-snapshots", "--standby", "train.py"]


@both
def test_a_container_a_module_and_launcher_flags_reach_the_command(scheduler, printed):
    container = "apptainer exec --bind '/my data' image"
    script = printed(scheduler, "--container", container, "--run-option", "--tee 3", "-m", "lab.train", "a=1")
    expected = ["apptainer", "exec", "--bind", "/my data", "image", "python3"]
    expected += ["--tee", "3", "--module", "lab.train", "a=1"]
    assert evaluate(script, '"${python[@]}" "${train[@]}"') == expected


def test_setup_lines_may_choose_another_python_than_the_submitting_one(printed):
    python = 'command -v "${python[@]}"'
    kept = printed("slurm", "--setup", "true", "train.py")
    assert evaluate(kept, f'"$({python})"') == [str(Path(sys.executable).with_name("python3"))]
    Path("bin/python3").symlink_to(sys.executable)
    changed = printed("slurm", "--setup", "PATH=bin:$PATH", "train.py")
    assert evaluate(changed, f'"$({python})"') == ["bin/python3"]


@pytest.mark.parametrize("line", ["false", "false && true", "false; true"])
def test_a_setup_line_that_fails_in_any_part_ends_the_job(printed, line):
    with pytest.raises(subprocess.CalledProcessError) as ended:
        evaluate(printed("slurm", "--setup", line, "--setup", "true", "train.py"), "")
    assert b"this set-up command failed: false" in ended.value.stderr


OPTIONS = ["--nodes=2", "--gpus-per-node=4", "--cpus-per-rank=2", "--time=25h30s", "--queue=gpu"]
OPTIONS += ["--account=lab", "--name=big", "--array=1-8%2"]


def test_options_become_slurm_directives(printed):
    script = printed("slurm", *OPTIONS, "--option", "--mem=32G", "train.py")
    assert directives(script) == [
        *("--job-name=big", "--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=8", "--gres=gpu:4"),
        *("--time=25:01:00", "--partition=gpu", "--account=lab", "--array=1-8%2", "--output=%x-%A_%a.out"),
        *("--open-mode=append", "--requeue", "--mem=32G"),
    ]
    assert evaluate(script, "$ranks_per_node") == ["4"]


def test_options_become_grid_engine_directives(printed):
    script = printed("sge", *OPTIONS, "--pe=mpi", "--option", "-l h_vmem=8G", "train.py")
    assert directives(script) == [
        *(
            "-S /bin/bash",
            "-N big",
            "-pe mpi 16",
            "-l h_rt=90030,gpu=0.5",
            "-q gpu",
            "-A lab",
            "-t 1-8",
            "-tc 2",
        ),
        *("-o $JOB_NAME-$JOB_ID.$TASK_ID.out", "-cwd -V -j y -r y -notify", "-l h_vmem=8G"),
    ]
    assert evaluate(script, "$time_limit $cpus_per_rank") == ["90030", "2"]


def test_any_script_name_gives_a_valid_job_name(printed):
    Path("01 my run.py").touch()
    assert "-N job01_my_run" in directives(printed("sge", "01 my run.py"))


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["slurm"], "Name the script"),
        (["slurm", "trian.py"], "no file 'trian.py'"),
        (["slurm", "python", "train.py"], "Leave out 'python'"),
        (["slurm", "broken.py"], "line 1"),
        (["slurm", "train.py"], "no 'scontrol' on the PATH"),
        (["sge", "train.py"], "no 'qsub' on the PATH"),
        (["slurm", "--nodes=0", "train.py"], "above 0"),
        (["slurm", "--time=30", "train.py"], "bare number means seconds"),
        (["slurm", "--time=4:00", "train.py"], "4h00m"),
        (["sge", "--time=0", "train.py"], "is zero"),
        (["slurm", "--gpus-per-node=2", "--nproc-per-node=4", "train.py"], "need 4 GPUs"),
        (["slurm", "--account=a\nreboot", "train.py"], "not a plain name"),
        (["slurm", "--option=--mem=1G\nreboot", "train.py"], "one line"),
        (["slurm", "--option=--no-requeue", "train.py"], "could not requeue"),
        (["slurm", "--option=--ntasks=8", "train.py"], "--nproc-per-node"),
        (["slurm", "--array=1..4", "train.py"], "like 1-8"),
        (["slurm", "--array=8-1", "train.py"], "Write 1-8"),
        (["sge", "--array=0-4", "train.py"], "from 1"),
        (["sge", "--nodes=2", "train.py"], "--pe NAME"),
        (["sge", "--name=1st", "train.py"], "starts with a digit"),
        (["sge", "--time=1h", "--option=-l h_rt=60", "train.py"], "Keep one"),
        (["slurm", "--setup=echo 'open", "train.py"], "not valid shell"),
        (["slurm", "--run-option=--nonsense", "train.py"], "--nonsense"),
        (["slurm", "--container=hardy.sif", "train.py"], "a whole command"),
        (["slurm", "--container=apptainer exec gone.sif", "train.py"], "no image 'gone.sif'"),
        (["slurm", "--container=apptainer exec --cleanenv image", "train.py"], "Leave --cleanenv out"),
    ],
)
def test_a_mistake_is_refused_with_advice(arguments, advice, capfd):
    with pytest.raises(SystemExit) as ended:
        main(["submit", *arguments])
    assert ended.value.code == 2
    assert advice in capfd.readouterr().err


def test_a_job_submitted_from_another_takes_over_its_settings_but_not_its_identity(monkeypatch):
    kept = {"SLURM_CONF": "/etc/x", "WANDB_PROJECT": "lab", "HARDY_PRELOAD": "timm"}
    dropped = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2", "HARDY_DEADLINE": "9", "SQUEUE_USERS": "ann"}
    for name, value in (kept | dropped).items():
        monkeypatch.setenv(name, value)
    assert {name: value for name, value in job_environment().items() if name in kept | dropped} == kept


@both
def test_the_example_is_the_generated_script_with_another_top(scheduler):
    assert (EXAMPLES / f"{scheduler}.sh").read_text().endswith((TEMPLATES / f"{scheduler}.sh").read_text())
    assert (TEMPLATES / "login.sh").read_text() in (EXAMPLES / f"{scheduler}.sh").read_text()


def test_the_kubernetes_manifest_has_valid_flags_and_fails_only_on_final_exit_codes():
    _, job = yaml.safe_load_all((EXAMPLES.parent / "docker/kubernetes.yaml").read_text())
    final = job["spec"]["podFailurePolicy"]["rules"][-1]["onExitCodes"]["values"]
    assert final == [kind.exit_code for kind in (Failed, UsageError, Stopped)]
    command = job["spec"]["template"]["spec"]["containers"][0]["command"]
    flags = build_parser().parse_args([word.replace("$(NODE_RANK)", "1") for word in command[2:]])
    assert int(flags.nnodes) == job["spec"]["completions"] == job["spec"]["parallelism"]
