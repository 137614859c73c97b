"""Population-based training: after each round the worse trials continue from the better, at a new rate.

hardy run --nproc-per-node 2 examples/population.py [key=value ...]

Every trial of every round is a run of its own. Started again, the script passes through the finished
ones, makes the same choices, and resumes the one that was cut short.
"""

import random
from pathlib import Path

import torch
from digits import Digits
from omegaconf import OmegaConf

import hardy

CONFIG = Path(__file__).parents[1] / "configs/population.yaml"


class Trial(Digits):
    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), lr=self.cfg.lr, momentum=0.9)


def evolve(cfg):
    """Returns the best trial of the last round, and its result."""
    chance = random.Random(cfg.trainer.seed)
    members = [(lr, None) for lr in cfg.first_rates]
    for turn in range(cfg.rounds):
        ranking = []
        for number, (lr, parent) in enumerate(members):
            settings = {
                "run_dir": f"{cfg.trainer.run_dir}/round-{turn}/trial-{number}",
                "resume_from": parent,
                "max_epochs": (turn + 1) * cfg.epochs_per_round,
            }
            trial = Trial(OmegaConf.merge(cfg, {"lr": lr, "trainer": settings}))
            ranking.append((trial, trial.fit()))
        ranking.sort(key=lambda entry: entry[1].metrics["val/loss"])
        better = [(trial.cfg.lr, result.run_dir) for trial, result in ranking[: (len(ranking) + 1) // 2]]
        offspring = [(lr * chance.choice([0.5, 2.0]), parent) for lr, parent in better]
        members = (better + offspring)[: len(members)]
    return ranking[0]


if __name__ == "__main__":
    best, result = evolve(hardy.load_config(CONFIG))
    if best.rank == 0:
        print(f"{result.run_dir}: lr {best.cfg.lr:g}, validation accuracy {result.metrics['val/acc']:.2%}")
