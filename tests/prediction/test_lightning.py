import signal

import lightning.pytorch as pl
from harness import at, send
from prediction.tools import Points, make_model, plain_loop
from torch.utils.data import DataLoader

from hardy.integrations.lightning import LightningTrainer


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = make_model()

    def predict_step(self, batch, batch_idx):
        return at("step", (self.net(batch["x"]), [batch_idx] * len(batch["x"])))


def test_a_lightning_modules_batch_numbers_go_on_after_a_resume(predicting):
    job = predicting(
        lambda cfg: LightningTrainer(cfg, Module(), predict_dataloaders=DataLoader(Points(200), 8))
    )
    assert job.attempt(2, [send(signal.SIGTERM, 1, "step", skip=3)]).code == 75, job.log
    assert job.attempt(1, []).code == 0, job.log
    assert job.table["prediction_0"].to_pylist() == plain_loop(make_model(), 200, 8)
    assert job.table["prediction_1"].to_pylist() == [index // 8 for index in range(200)]
