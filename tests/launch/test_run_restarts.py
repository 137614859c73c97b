"""What `hardy run` restarts, whom it kills, and what it says. The ranks are stand-ins."""

import os
import signal

import psutil
import pytest

TWO = ("--nproc-per-node=2", "train.py")


def test_a_killed_rank_is_restarted_only_after_the_survivor_has_saved(site):
    site.script("""
        assert not (reports / "lost").exists() and not list(reports.glob("*.json"))
        enter_fit()
        if attempt == 0:
            wait(everyone_is_in_fit) if rank == 0 else wait(lost)
            if rank == 0:
                die()
            time.sleep(1)  # A slow rescue.
            note("rescued", received=received, lost=lost())
            end(75, "Rank 0 is gone.", crashed=True, culprit=0)
        leave_fit()
    """)
    launch = site.start(*TWO).expect(0)
    [rescue] = site.notes("rescued")
    assert rescue["received"] == [] and rescue["lost"]["rank"] == 0
    assert len(site.notes("fit", attempt=1)) == 2
    assert len({note["launch"] for note in site.notes("fit")}) == 1
    assert launch.output.count("\n") == 1 and "Rank 0" in launch.output and "SIGKILL" in launch.output


def test_the_culprit_of_a_hang_is_killed(site):
    site.script("""
        enter_fit()
        if attempt == 0:
            wait(lambda: rank == 0 and everyone_is_in_fit())
            end(75, "Rank 1 hung.", crashed=True, culprit=1)
        leave_fit()
    """)
    assert site.start(*TWO).expect(0).output == "hardy run: Rank 1 hung. Restarting.\n"


def test_a_lone_rank_that_is_stopped_is_killed_and_restarted(site):
    site.script("""
        enter_fit(timeout=0.3 if attempt == 0 else 3600)
        if attempt == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        leave_fit()
    """)
    assert "sent no heartbeat" in site.start("train.py").expect(0).output
    assert site.notes("fit", attempt=1)


def test_a_suspended_job_raises_no_alarm(site):
    site.script("enter_fit(timeout=3)\nwait(lambda: told('finish'))\nleave_fit()")
    launch = site.start("train.py")
    [started] = site.await_notes(1, "fit")
    rank = psutil.Process(started["pid"])
    launch.signal(signal.SIGTSTP)
    site.until(lambda: {rank.status(), psutil.Process(launch.pid).status()} == {psutil.STATUS_STOPPED})
    with pytest.raises(psutil.TimeoutExpired):
        rank.wait(3.5)
    launch.signal(signal.SIGCONT)
    site.tell("finish")
    assert launch.expect(0).output == ""


def test_a_survivor_that_never_ends_meets_the_deadline(site):
    site.script("""
        enter_fit()
        if attempt == 0:
            wait(lambda: rank == 0 and everyone_is_in_fit())
            die()
        leave_fit()
    """)
    site.start("--shutdown-timeout=0.3", *TWO).expect(0)
    assert len(site.notes("fit", attempt=1)) == 2


@pytest.mark.parametrize("exit_code", [1, 2, 75, 130])
def test_an_end_that_a_restart_cannot_help_is_returned_and_said_once(site, exit_code):
    site.script(f"enter_fit()\nend({exit_code}, 'The reason.')")
    assert site.start(*TWO).expect(exit_code).output == "hardy run: The reason.\n"
    assert not site.notes("fit", attempt=1)


def test_an_error_before_fit_is_shown_once_with_only_the_users_frames(site):
    site.script("import no_such_module")
    output = site.start("--nproc-per-node=3", "train.py").expect(1).output
    assert output.count("No module named 'no_such_module'") == 1
    assert output.count('File "') == 1 and 'train.py", line 3' in output
    assert "Restarting" not in output


def test_the_scripts_own_exit_code_is_returned_and_its_peers_are_ended(site):
    site.script("wait(lambda: rank == 1)\nsys.exit(7)")
    assert "Rank 1" in site.start(*TWO).expect(7).output
    site.assert_nothing_is_left()


def test_a_library_that_exits_inside_fit_is_a_crash(site):
    site.script("enter_fit()\nif attempt == 0: os._exit(1)\nleave_fit()")
    assert "exited with code 1. Restarting." in site.start("train.py").expect(0).output


def test_work_after_fit_may_outlast_the_other_ranks(site):
    site.script("if rank == 0:\n    time.sleep(1)\n    note('exported')")
    site.start("--shutdown-timeout=0.1", *TWO).expect(0)
    assert site.notes("exported")


def test_deaths_before_fit_are_bounded_and_reaching_fit_renews_the_allowance(site):
    site.script("note('start')\nif attempt == 2: enter_fit()\ndie()")
    assert "4 starts in a row died outside fit()" in site.start("train.py").expect(1).output
    assert len(site.notes("start")) == 7


@pytest.mark.parametrize(
    ("limit", "starts"), [("--max-restarts=0", 1), ("--max-restarts=5", 6), ("--max-crashes-per-host=2", 2)]
)
def test_an_explicit_limit_is_honoured(site, limit, starts):
    site.script("enter_fit()\ndie()")
    assert "Not restarting" in site.start(limit, "train.py").expect(75).output
    assert len(site.notes("fit")) == starts


def test_fifty_restarts_of_two_jobs_on_one_node_leak_nothing(site):
    site.script("""
        import psutil, subprocess
        server = psutil.Process().parent()
        launcher = server.parent()
        socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))).close()
        subprocess.Popen(["sleep", "300"])  # A loader worker that does not notice its rank's death.
        enter_fit()
        note("use", job=sys.argv[1], folders=len(list(reports.parent.iterdir())),
             files=launcher.num_fds() + server.num_fds(), threads=launcher.num_threads())
        if attempt < 50:
            wait(lambda: rank == attempt % 2 and everyone_is_in_fit() or lost())
            end(75, "Lost.", crashed=True, step=attempt) if lost() else die()
        leave_fit()
    """)
    for launch in [site.start(*TWO, job) for job in "ab"]:
        assert launch.expect(0).output.count("Restarting.") == 50
    for job in "ab":
        uses = site.notes("use", job=job)
        assert len(uses) == 102
        for measure in ("folders", "files", "threads"):
            assert min(use[measure] for use in uses[-20:]) <= max(use[measure] for use in uses[:20])
    site.assert_nothing_is_left()


def test_killing_the_launcher_lets_the_ranks_save_and_leaves_nothing(site):
    site.script("train() if rank == 0 else (note('not yet in fit'), wait(lambda: False))")
    launch = site.start(*TWO)
    site.await_notes(1, "fit"), site.await_notes(1, "not yet in fit")
    launch.signal(signal.SIGKILL)
    site.assert_nothing_is_left()
    assert site.notes("saved")


def test_a_killed_fork_server_is_replaced(site):
    site.script("train()")
    launch = site.start(*TWO)
    os.kill(psutil.Process(site.await_notes(2, "fit")[0]["pid"]).ppid(), signal.SIGKILL)
    site.await_notes(2, "fit", attempt=1)
    site.tell("finish")
    launch.expect(0)
    assert len(site.notes("saved")) == 2
    site.assert_nothing_is_left()
