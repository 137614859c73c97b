"""A folder on a local disk or behind any fsspec URL, through calls that are literal and atomic."""

import io
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from hardy.errors import UsageError
from hardy.text import redact

_BLOCK_BYTES = 16 << 20
_SLOWEST_UPLOAD = 256 << 10
"""Bytes a second."""
_DRAFT = re.compile(r"\.[0-9a-f]{12}\.tmp")
_HOPELESS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError")
_EXTRAS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}


def open_folder(location: str | os.PathLike[str]) -> "Folder":
    """Nothing is created until something is written."""
    text = os.fspath(location)
    scheme, separator, rest = text.partition("://")
    if not separator:
        return Folder(os.path.realpath(os.path.expanduser(text)))
    if scheme in ("file", "local"):
        return open_folder(rest)
    return RemoteFolder.at(text)


class Folder:
    """A local folder. Names are relative, with `/`. fsspec has no fsync, so this uses `os`."""

    is_local = True

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self._at(name))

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
        draft = _draft_beside(path)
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
        """A file that only has to exist. It takes no block of a full disk, and leaves no draft."""
        self.make_parents(name)
        os.close(os.open(self._at(name), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666))
        _sync_folder(os.path.dirname(self._at(name)))

    def claim(self, name: str, data: bytes) -> bool:
        """Create a file unless it exists. Of several who try at once, each with other data, one gets True.

        Making a hard link is atomic on NFS and Lustre, where locks are not, and shows the file whole.
        """
        self.make_parents(name)
        draft = _draft_beside(self._at(name))
        try:
            with open(draft, "wb") as file:
                file.write(data)
            try:
                os.link(draft, self._at(name))
            except FileExistsError:  # NFS says this too when it has lost its own reply.
                return self.read(name) == data
            except OSError:  # There are no hard links here.
                with open(self._at(name), "xb") as file:
                    file.write(data)
        except FileExistsError:
            return False
        finally:
            with suppress(OSError):
                os.unlink(draft)
        return True

    def remove_drafts(self) -> None:
        """What killed writers have left directly inside."""
        for name in filter(_DRAFT.fullmatch, self.names()):
            self.remove(name)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._at(name))

    def remove_all(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.path)

    def make_parents(self, name: str) -> None:
        folder = os.path.dirname(self._at(name))
        if not os.path.isdir(folder):
            os.makedirs(folder, exist_ok=True)
            _sync_folder(os.path.dirname(folder))


def _draft_beside(path: str) -> str:
    return f"{os.path.dirname(path)}/.{uuid.uuid4().hex[:12]}.tmp"


def _sync_folder(path: str) -> None:
    # Some network file systems refuse to sync a folder; they make the rename durable themselves.
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class RemoteFolder(Folder):
    """An object store. fsspec reads brackets as globs, so only its one-file calls are used."""

    is_local = False

    def __init__(self, fs: Any, path: str, scheme: str) -> None:
        super().__init__(path.rstrip("/"))
        self._fs, self._scheme = fs, scheme

    @classmethod
    def at(cls, url: str) -> "RemoteFolder":
        import fsspec

        scheme = url.partition("://")[0]
        try:
            kind = fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            fix = f"Run: pip install {_EXTRAS[scheme]}" if scheme in _EXTRAS else str(error)
            raise UsageError(f"{redact(url)} needs a package that is not installed. {fix}") from None
        except ValueError:
            raise UsageError(f"{redact(url)} is not a path, and fsspec knows no '{scheme}://'.") from None
        # A cached listing never expires, and a cached instance does not survive a fork.
        options = kind._get_kwargs_from_urls(url) | {"use_listings_cache": False, "skip_instance_cache": True}
        fs = _connect_to_s3(kind, url, options) if hasattr(kind, "call_s3") else kind(**options)
        return cls(fs, kind._strip_protocol(url), scheme)

    def __str__(self) -> str:
        return redact(f"{self._scheme}://{self.path}")

    def __truediv__(self, name: str) -> "Folder":
        return RemoteFolder(self._fs, self._at(name), self._scheme)

    @property
    def parent(self) -> "Folder":
        return RemoteFolder(self._fs, self.path.rpartition("/")[0], self._scheme)

    def names(self) -> list[str]:
        try:
            with _as_os_error():
                paths = [path.rstrip("/") for path in self._fs.ls(self.path, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted({path.rpartition("/")[2] for path in paths if path != self.path})

    def stored_names(self) -> list[str]:
        with _as_os_error():
            files = [path.partition(f"{self.path}/")[2] for path in self._fs.find(self.path)]
        return sorted({file.partition("/")[0] for file in files if file and not file.endswith("/")})

    def size(self, name: str = "") -> int | None:
        try:
            with _as_os_error():
                info = self._fs.info(self._at(name))
        except FileNotFoundError:
            return None
        return int(info["size"]) if info["type"] == "file" else None

    def is_link(self, name: str) -> bool:
        return False

    def open(self, name: str = "", *, read_ahead: bool = True) -> io.RawIOBase:
        with _as_os_error():
            block = _BLOCK_BYTES if read_ahead else 1 << 12
            return _RemoteReader(self._fs.open(self._at(name), "rb", block_size=block))

    def read(self, name: str) -> bytes:
        with _as_os_error():
            return bytes(self._fs.cat_file(self._at(name)))

    @contextmanager
    def create(self, name: str, *, sync: bool = True) -> Iterator[BinaryIO]:
        self.make_parents(name)
        with _as_os_error():
            # With autocommit, an error inside the block would publish the partial file.
            file = self._fs.open(self._at(name), "wb", autocommit=False)
            try:
                yield file
                file.close()
                file.commit()
            except BaseException:
                with suppress(Exception):
                    file.discard()
                file.closed = True
                raise

    def write(self, name: str, data: bytes, *, sync: bool = True) -> None:
        self.make_parents(name)
        with _as_os_error():
            self._fs.pipe_file(self._at(name), data)

    def touch(self, name: str) -> None:
        self.write(name, b"-")  # Some stores take an empty object for a folder.

    def claim(self, name: str, data: bytes) -> bool:
        """Stores differ in how, and whether, they refuse. Reading it back settles who won."""
        if self.size(name) is None:
            self.make_parents(name)
            try:
                with _as_os_error():
                    self._fs.pipe_file(self._at(name), data, mode="create")
            except OSError:
                if self.size(name) is None:
                    raise
        return self.read(name) == data

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), _as_os_error():
            self._fs.rm_file(self._at(name))

    def remove_all(self) -> None:
        self.remove_drafts()
        with _as_os_error():
            for path in self._fs.find(self.path):
                self._fs.rm_file(path)
        with suppress(Exception):  # Only stores with real folders have one left to remove.
            if not self._is_s3:
                self._fs.rmdir(self.path)

    def make_parents(self, name: str) -> None:
        if not self._is_s3:  # There, this would try to create the bucket.
            with _as_os_error():
                self._fs.makedirs(self._at(name).rpartition("/")[0], exist_ok=True)

    @property
    def _is_s3(self) -> bool:
        return hasattr(self._fs, "call_s3")

    def remove_drafts(self) -> None:
        """A killed upload leaves parts that no listing shows and that are billed for."""
        if self._is_s3:
            bucket, _, prefix = self.path.partition("/")
            with suppress(PermissionError, FileNotFoundError), _as_os_error():
                found = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/")
                for upload in found.get("Uploads", []):
                    if (key := upload["Key"]).rpartition("/")[0] == prefix:
                        self._fs.call_s3(
                            "abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload["UploadId"]
                        )


def _connect_to_s3(kind: Any, url: str, options: dict[str, Any]) -> Any:
    """A client whose every call ends, and soon enough for hardy's own deadline to count."""
    from fsspec.config import conf

    if re.match(r"\w+://[^/:]*:[^@]*@", url):  # The client would quote it in every error.
        raise UsageError(
            f"{redact(url)} has credentials in it, which S3 does not take from a URL. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or use a profile."
        )
    settings = {"retries": {"mode": "standard", "total_max_attempts": 3}, "read_timeout": kind.read_timeout}
    settings |= conf.get("s3", {}).get("config_kwargs", {})
    fs = kind(**options, config_kwargs=settings)
    fs.retries = 2  # These multiply with botocore's.
    pipe_file, call_s3 = fs.pipe_file, fs.call_s3

    # The read timeout starts once the body is sent, so an upload to a stalled server would never end.
    def limit(body: bytes) -> float:
        return 4 * float(settings["read_timeout"] or 60) + len(body) / _SLOWEST_UPLOAD

    fs.pipe_file = lambda path, data, **named: pipe_file(path, data, **named, timeout=limit(data))
    fs.call_s3 = lambda method, *args, **named: call_s3(
        method, *args, **named, timeout=limit(named["Body"]) if "Body" in named else None
    )
    return fs


class _RemoteReader(io.RawIOBase):
    """A store may also fail in the middle of a file."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with _as_os_error():
            return int(self._file.readinto(buffer))

    def close(self) -> None:
        self._file.close()
        super().close()


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Each store's client has its own exceptions. Callers need to know only OSError."""
    try:
        yield
    except TimeoutError as error:  # fsspec's has no message.
        raise TimeoutError(str(error) or "The store did not answer in time") from error
    except OSError:
        raise
    except Exception as error:
        if type(error).__module__.partition(".")[0] in ("builtins", "hardy"):
            raise
        kind = PermissionError if type(error).__name__ in _HOPELESS else OSError
        raise kind(redact(f"{type(error).__name__}: {error}")) from error
