import subprocess

from schedulers.cluster import EXAMPLES
from schedulers.scenarios import scenario, undisturbed_weights

SCRIPT = EXAMPLES / "torchrun.sh"


def start(cluster, host, *command):
    with open(cluster.folder / f"{host}.out", "a") as log:
        return subprocess.Popen(
            cluster.on(host, *command), cwd=cluster.folder, env=cluster.env, stdout=log, stderr=log
        )


@scenario("hosts")
def test_on_one_node_a_signal_to_the_script_saves_and_exits_75(cluster):
    cluster.switch_on("slow")
    launch = start(cluster, "login", "bash", "-c", 'echo $$ >script.pid; exec "$0" train.py', SCRIPT)
    cluster.wait_for_training()
    cluster.user("bash", "-c", 'kill -USR1 "$(<script.pid)"')
    assert launch.wait(240) == 75
    assert (cluster.status()["state"], cluster.status()["attempt"]) == ("interrupted", 1)
    assert cluster.status()["checkpoint_step"] > 0


@scenario("hosts")
def test_two_nodes_finish_with_the_weights_of_one(cluster):
    cluster.env |= {"NNODES": "2", "RDZV_ENDPOINT": "node1:29400"}
    launches = [start(cluster, host, SCRIPT, "train.py") for host in ("node1", "node2")]
    assert [launch.wait(240) for launch in launches] == [0, 0]
    assert sorted(cluster.events("start")[0]["hosts"]) == ["node1", "node2"]
    assert cluster.results()[0]["weights"] == undisturbed_weights(2)
