"""Stores whose URLs or abilities differ from S3's."""

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.utils import infer_storage_options

from hardy.rundir.storage import open_folder


class WithAccounts(MemoryFileSystem):
    """Reads its URLs as adlfs does: the account is an option, and no part of the path."""

    protocol = "accounts"

    @classmethod
    def _strip_protocol(cls, path):
        parts = infer_storage_options(path)
        return parts.get("username", "") + parts["path"]


def test_a_folders_name_is_a_url_that_opens_it_without_its_secrets():
    fsspec.register_implementation("accounts", WithAccounts, clobber=True)
    run = open_folder("accounts://box@lab.example/runs/a/?sig=hunter2")
    assert (run.path, str(run)) == ("box/runs/a", "accounts://box@lab.example/runs/a")
    assert str(run.parent / "b") == "accounts://box@lab.example/runs/b"


@pytest.mark.parametrize("url", ["memory://a/b?c", "memory:///a/b", "memory://a"])
def test_other_urls_stay_as_they_are(url):
    assert str(open_folder(url)) == url
