"""A folder on a disk, local or shared."""

import copy
import errno
import io
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from hardy.errors import UsageError

_DRAFT = re.compile(r"\.[0-9a-f]{12}\.tmp")
_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EPERM)


class Folder:
    """A local folder. Names are relative, with `/`. fsspec has no fsync, so this uses `os`."""

    is_local = True

    def __init__(self, path: str) -> None:
        self.path = path
        self._guard: Callable[[], None] = _allow

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "Folder":
        inner = copy.copy(self)
        inner.path = self._at(name)
        return inner

    def guarded(self, guard: Callable[[], None]) -> "Folder":
        """This folder, with `guard` called before every change in it or below it. It refuses by raising."""
        folder = copy.copy(self)
        folder._guard = guard
        return folder

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Folder":
        return Folder(os.path.dirname(self.path))

    def _at(self, name: str) -> str:
        return f"{self.path}/{name}" if name else self.path

    def names(self) -> list[str]:
        """The files and folders directly inside, sorted; none if this folder does not exist."""
        try:
            return sorted(os.listdir(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def stored_names(self) -> list[str]:
        """The same, less the folders that an object store goes on listing after their last file is removed."""
        return self.names()

    def size(self, name: str = "") -> int | None:
        """The size of a plain file, or None if there is none by that name."""
        try:
            info = os.stat(self._at(name))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return info.st_size if info.st_mode & 0o170000 == 0o100000 else None

    def is_link(self, name: str) -> bool:
        return os.path.islink(self._at(name))

    def open(self, name: str = "", *, read_ahead: bool = True) -> io.RawIOBase:
        return open(self._at(name), "rb", buffering=0)

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.readall()

    @contextmanager
    def create(self, name: str, *, sync: bool = True) -> Iterator[BinaryIO]:
        """Write a file that appears whole when the block ends, or not at all."""
        path = self._at(name)
        self.make_parents(name)
        draft = draft_beside(path)
        try:
            with open(draft, "wb") as file:
                yield file
                file.flush()
                if sync:
                    os.fsync(file.fileno())
            os.replace(draft, path)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft)
            raise
        if sync:
            _sync_folder(os.path.dirname(path))

    def write(self, name: str, data: bytes, *, sync: bool = True) -> None:
        with self.create(name, sync=sync) as file:
            file.write(data)

    def touch(self, name: str) -> None:
        """Create a file that only has to exist. It takes no block of a full disk, and leaves no draft."""
        self.make_parents(name)
        os.close(os.open(self._at(name), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666))
        _sync_folder(os.path.dirname(self._at(name)))

    def claim(self, name: str, data: bytes, *, sync: bool = False) -> bool:
        """Create a file unless it exists. Of several who try at once, each with other data, one gets True.

        Making a hard link is atomic on NFS and Lustre, where locks are not, and shows the file whole.
        """
        self.make_parents(name)
        draft = draft_beside(self._at(name))
        try:
            _write_file(draft, "wb", data, sync)
            try:
                os.link(draft, self._at(name))
            except FileExistsError:  # NFS says this too when it has lost its own reply.
                return self.read(name) == data
            except OSError:  # There are no hard links here.
                _write_file(self._at(name), "xb", data, sync)
        except FileExistsError:
            return False
        finally:
            with suppress(OSError):
                os.unlink(draft)
        if sync:
            _sync_folder(os.path.dirname(draft))
        return True

    def require_operations(self) -> None:
        """Refuse a disk that cannot rename a file or append to one, as a mounted bucket may not."""
        if not self.is_local:
            return
        first, second, what = draft_beside(self._at("a")), draft_beside(self._at("b")), "rename"
        self.make_parents("a")
        os.close(os.open(first, os.O_WRONLY | os.O_CREAT, 0o666))
        try:
            os.replace(first, second)
            what = "append to"
            open(second, "ab").close()
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                raise UsageError(
                    f"The file system of {self} cannot {what} a file ({error.strerror}). If it is a mounted bucket, "
                    "name the bucket itself, as in trainer.run_dir=s3://BUCKET/run. Otherwise use another disk."
                ) from None
        finally:
            for draft in (first, second):
                with suppress(OSError):
                    os.unlink(draft)

    def remove_drafts(self) -> None:
        """What killed writers have left directly inside."""
        for name in filter(_DRAFT.fullmatch, self.names()):
            self.remove(name)

    def remove(self, name: str) -> None:
        self._guard()
        with suppress(FileNotFoundError):
            os.unlink(self._at(name))

    def remove_all(self) -> None:
        self._guard()
        with suppress(FileNotFoundError):
            shutil.rmtree(self.path)

    def make_parents(self, name: str) -> None:
        """Prepare to write a file. Every write begins with this."""
        self._guard()
        folder = os.path.dirname(self._at(name))
        if not os.path.isdir(folder):
            os.makedirs(folder, exist_ok=True)
            _sync_folder(os.path.dirname(folder))


def _allow() -> None:
    pass


def draft_beside(path: str) -> str:
    return f"{os.path.dirname(path)}/.{uuid.uuid4().hex[:12]}.tmp"


def _write_file(path: str, mode: str, data: bytes, sync: bool) -> None:
    with open(path, mode) as file:
        file.write(data)
        if sync:
            file.flush()
            os.fsync(file.fileno())


def _sync_folder(path: str) -> None:
    # Some network file systems refuse to sync a folder; they make the rename durable themselves.
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
