"""A folder on a local disk or behind any fsspec URL, through calls that are literal and atomic."""

import os

from hardy.rundir.storage.local import Folder
from hardy.rundir.storage.remote import RemoteFolder

__all__ = ["Folder", "open_folder"]


def open_folder(location: str | os.PathLike[str]) -> "Folder":
    """The folder at a path or URL. Nothing is created until something is written."""
    text = os.fspath(location)
    scheme, separator, rest = text.partition("://")
    if not separator:
        return Folder(os.path.realpath(os.path.expanduser(text)))
    if scheme in ("file", "local"):
        return open_folder(rest)
    return RemoteFolder.at(text)
