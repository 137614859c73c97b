"""A folder on an object store."""

import asyncio
import errno
import io
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from hardy.errors import Interrupted, UsageError
from hardy.rundir.storage.local import Folder
from hardy.text import redact

_BLOCK_BYTES = 16 << 20
_SLOWEST_UPLOAD = 256 << 10
"""Bytes a second."""
_HOPELESS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError")
_NOT_IMPLEMENTED = re.compile(r"not ?implemented|\b501\b", re.IGNORECASE)
_SETTLING_SECONDS = 1.0


class RemoteFolder(Folder):
    """An object store. fsspec reads brackets as globs, so only its one-file calls are used."""

    is_local = False

    def __init__(self, fs: Any, path: str, origin: str, root: str) -> None:
        """`origin` is the start of the URL, and `root` is what stands for it in fsspec's paths."""
        super().__init__(path.rstrip("/"))
        self._fs, self._origin, self._root = fs, origin, root

    @classmethod
    def at(cls, url: str, kind: Any) -> "RemoteFolder":
        """`kind` is fsspec's class."""
        # A cached instance does not survive a fork, and a cached listing never expires.
        options = kind._get_kwargs_from_urls(url) | {"skip_instance_cache": True}
        try:
            with _as_os_error():
                fs = _connect_to_s3(kind, url, options) if hasattr(kind, "call_s3") else kind(**options)
        except (TypeError, ValueError) as error:
            raise UsageError(redact(f"fsspec cannot open {url}: {error}")) from None
        except OSError as error:
            raise Interrupted(
                redact(f"{url} cannot be reached: {error}. Run it again when it is back.")
            ) from None
        fs.dircache.use_listings_cache = False
        path: str = kind._strip_protocol(url).rstrip("/")
        # fsspec's path may lack a part of the URL, such as the account in abfs://box@account/run.
        scheme, _, rest = url.rstrip("/").partition("://")
        server = rest.partition("/")[0]
        for inside in (rest.removeprefix(server), rest.removeprefix(server).partition("?")[0].rstrip("/")):
            if path.endswith(inside):
                return cls(fs, path, f"{scheme}://{server}", path.removesuffix(inside))
        return cls(fs, path, f"{scheme}://", "")

    def __str__(self) -> str:
        return redact(self._origin + self.path.removeprefix(self._root))

    @property
    def parent(self) -> "Folder":
        return RemoteFolder(self._fs, self.path.rpartition("/")[0], self._origin, self._root)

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
                self._guard()  # An upload, unlike a local draft, outlives the deletion of its folder.
                file.commit()
            except BaseException:
                with suppress(Exception):
                    file.discard()
                with suppress(AttributeError):  # Not every store's files allow it.
                    file.closed = True
                raise

    def write(self, name: str, data: bytes, *, sync: bool = True) -> None:
        self.make_parents(name)
        with _as_os_error():
            self._fs.pipe_file(self._at(name), data)

    def touch(self, name: str) -> None:
        self.write(name, b"-")  # Some stores take an empty object for a folder.

    def claim(self, name: str, data: bytes, *, sync: bool = False) -> bool:
        """Create a file unless it exists. Stores differ in how they refuse, so reading it back settles who won."""
        if self.size(name) is None:
            self.make_parents(name)
            try:
                with _as_os_error():
                    self._fs.pipe_file(self._at(name), data, mode="create")
            except OSError as error:
                if self.size(name) is None:
                    if error.errno != errno.ENOSYS and not _NOT_IMPLEMENTED.search(str(error)):
                        raise
                    # It has no conditional write. Of rivals, the last wins, and all wait to see who that is.
                    self.write(name, data)
                    time.sleep(_SETTLING_SECONDS)
        return self.read(name) == data

    def remove(self, name: str) -> None:
        self._guard()
        with suppress(FileNotFoundError), _as_os_error():
            self._fs.rm_file(self._at(name))

    def remove_all(self) -> None:
        self._guard()
        self.remove_drafts()
        with _as_os_error():
            for path in self._fs.find(self.path):
                self._fs.rm_file(path)
        with suppress(Exception):  # Only stores with real folders have one left to remove.
            if not self._is_s3:
                self._fs.rmdir(self.path)

    def make_parents(self, name: str) -> None:
        self._guard()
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
    """A file whose errors are OSErrors too: a store may also fail in the middle of one."""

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
    """Turn the exceptions of each store's client into OSError, the only one that callers know."""
    try:
        yield
    except (TimeoutError, asyncio.TimeoutError) as error:  # fsspec's has no message.
        raise TimeoutError(str(error) or "The store did not answer in time") from error
    except OSError:
        raise
    except NotImplementedError as error:
        raise PermissionError("This kind of store cannot write, list or delete files") from error
    except Exception as error:
        if type(error).__module__.partition(".")[0] in ("builtins", "hardy"):
            raise
        kind = PermissionError if type(error).__name__ in _HOPELESS else OSError
        raise kind(redact(f"{type(error).__name__}: {error}")) from error
