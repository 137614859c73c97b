"""Trains the digits on two ranks twice, once with a SIGKILL on the way, and compares the weights.

python examples/demo.py [folder [key=value ...]]
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from safetensors.numpy import load_file

HARDY = [sys.executable, "-m", "hardy"]
SCRIPT = Path(__file__).with_name("digits.py")


def status(run):
    file = run / "status.json"
    return json.loads(file.read_text()) if file.exists() else {"step": 0}


def train(run, kill):
    shutil.rmtree(run, ignore_errors=True)
    launch = ["run", "--nproc-per-node=2", str(SCRIPT), f"trainer.run_dir={run}", "trainer.accelerator=cpu"]
    job = subprocess.Popen([*HARDY, *launch, *sys.argv[2:]])
    while kill and job.poll() is None:
        if list(run.glob("checkpoints/step-*-best")):
            print("\n>>> Sending SIGKILL to rank 0\n", flush=True)
            os.kill(status(run)["owner"]["pid"], signal.SIGKILL)
            break
        time.sleep(0.05)
    if job.wait():
        sys.exit(job.returncode)
    subprocess.run([*HARDY, "export", str(run), "-o", str(run / "weights.safetensors")], check=True)
    return {name: tensor.tobytes() for name, tensor in load_file(run / "weights.safetensors").items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/demo")
    print(">>> An undisturbed run", flush=True)
    calm = train(folder / "undisturbed", kill=False)
    print("\n>>> The same run, killed on the way", flush=True)
    disturbed = train(folder / "killed", kill=True)
    final = status(folder / "killed")
    accuracy, restarts = final["metrics"]["val/acc"], final["attempt"] - 1
    verdict = "identical, bit for bit" if disturbed == calm else "DIFFERENT"
    print(f"\n>>> {restarts} restart(s), validation accuracy {accuracy:.2%}. The weights are {verdict}.")
    sys.exit(0 if disturbed == calm and accuracy >= 0.97 and restarts else 1)
