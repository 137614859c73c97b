import fsspec
import pyarrow.parquet as pq
import pytest
from checkpoint.test_s3 import server as bucket  # noqa: F401
from checkpoint.test_sftp import server as sshd  # noqa: F401
from harness import kill

pytestmark = pytest.mark.service


def resume_and_expect(predicting, url, before=None):
    calm, job = predicting(), predicting()
    job.output = url
    calm.attempt()
    outcome = job.run(2, [kill(0, "step", skip=11)], before=before)
    assert (outcome.code, outcome.attempts) == (0, 2), job.log
    assert job.events("start")[-1]["step"] >= 80
    return calm.table


@pytest.mark.xdist_group("s3")
@pytest.mark.usefixtures("bucket")
def test_a_prediction_resumes_in_a_bucket(predicting, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    expected = resume_and_expect(predicting, "s3://test/predictions")
    store = fsspec.filesystem("s3", skip_instance_cache=True)
    assert pq.read_table("test/predictions", filesystem=store).equals(expected)


def test_a_prediction_resumes_over_sftp(predicting, sshd, tmp_path):  # noqa: F811
    login = fsspec.config.conf["sftp"]
    expected = resume_and_expect(predicting, sshd()[0], lambda: fsspec.config.conf.update(sftp=login))
    assert pq.read_table(tmp_path / "disk/run[1]").equals(expected)
