"""A folder on a local disk or behind an fsspec URL, through calls that are literal and atomic."""

import os
from typing import Any

from hardy.errors import UsageError
from hardy.rundir.storage.local import Folder
from hardy.rundir.storage.remote import RemoteFolder
from hardy.rundir.storage.sftp import SftpFolder
from hardy.text import redact

__all__ = ["Folder", "open_folder"]

_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_PACKAGES |= dict.fromkeys(("sftp", "ssh"), "paramiko")


def open_folder(location: str | os.PathLike[str]) -> "Folder":
    """The folder at a path or URL. Nothing is created until something is written."""
    text = os.fspath(location)
    scheme, separator, rest = text.partition("://")
    if not separator:
        return Folder(os.path.realpath(os.path.expanduser(text)))
    if scheme in ("file", "local"):
        return open_folder(rest)
    return (SftpFolder if scheme in ("sftp", "ssh") else RemoteFolder).at(text, _fsspec_class(scheme, text))


def _fsspec_class(scheme: str, url: str) -> Any:
    import fsspec

    try:
        return fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        fix = f"Run: pip install {_PACKAGES[scheme]}" if scheme in _PACKAGES else str(error)
        raise UsageError(f"{redact(url)} needs a package that is not installed. {fix}") from None
    except ValueError:
        raise UsageError(f"{redact(url)} is not a path, and fsspec knows no '{scheme}://'.") from None
