import pytest
from harness import kill
from prediction.tools import Predicting

pytestmark = pytest.mark.cuda


def test_a_prediction_on_gpus_resumes_with_the_same_bits(tmp_path):
    on_gpus = {"trainer.accelerator": "cuda", "trainer.precision": "bf16-mixed"}
    calm, job = Predicting(tmp_path / "calm", **on_gpus), Predicting(tmp_path / "job", **on_gpus)
    assert calm.attempt().code == 0, calm.log
    assert job.run(2, [kill(1, "step", skip=11)]).code == 0, job.log
    assert job.indices == list(range(200)) and job.table.equals(calm.table)
