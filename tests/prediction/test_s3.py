import fsspec
import pyarrow.parquet as pq
import pytest
from checkpoint.test_s3 import server  # noqa: F401
from harness import kill

pytestmark = [pytest.mark.service, pytest.mark.xdist_group("s3")]


@pytest.mark.usefixtures("server")
def test_a_prediction_resumes_in_a_bucket(predicting, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    calm, job = predicting(), predicting()
    job.output = "s3://test/predictions"
    calm.attempt()
    outcome = job.run(2, [kill(0, "step", skip=11)])
    assert (outcome.code, outcome.attempts) == (0, 2), job.log
    assert job.events("start")[-1]["step"] >= 80
    store = fsspec.filesystem("s3", skip_instance_cache=True)
    assert pq.read_table("test/predictions", filesystem=store).equals(calm.table)
