"""Hydra composes the config and moves into a new timestamped folder. The same command still resumes.

hardy run --nproc-per-node 2 examples/hydra_digits.py [--multirun lr=1e-3,5e-3]
"""

import hydra
from digits import Digits


@hydra.main(config_path="../configs", config_name="hydra_digits", version_base="1.3")
def main(cfg):
    trainer = Digits(cfg)
    result = trainer.fit()
    if trainer.rank == 0:
        print(f"{result.run_dir}: validation accuracy {result.metrics['val/acc']:.2%}")


if __name__ == "__main__":
    main()
