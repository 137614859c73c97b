"""A folder on an SFTP server.

fsspec makes the connections. Its own calls will not do: they write in place or through /tmp, share one connection
that is not safe in threads, and never connect again.
"""

import errno
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, cast

from hardy.errors import UsageError
from hardy.rundir.storage.local import Folder, draft_beside
from hardy.text import redact

_ANSWER_SECONDS = 60.0
_BUFFER_BYTES = 4 << 20


class _Connections:
    """Lends each caller a connection of its own. One that has failed is not lent again."""

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect
        self._idle: dict[int, list[Any]] = {}
        """By process: a fork must leave its parent's alone."""

    @contextmanager
    def borrow(self) -> Iterator[Any]:
        """paramiko's client. Whatever it raises becomes an OSError."""
        import paramiko

        idle, fs = self._idle.setdefault(os.getpid(), []), None
        try:
            fs = self._take(idle)
            yield fs.ftp
        except (FileNotFoundError, PermissionError):
            idle += [fs] if fs else []
            raise
        except BaseException as error:
            if fs:
                fs.client.close()
            if isinstance(error, paramiko.AuthenticationException) or "No authentication" in str(error):
                raise PermissionError(
                    f"The SFTP server does not accept the login: {str(error).rstrip('.')}"
                ) from error
            if isinstance(error, paramiko.SSHException | paramiko.SFTPError | EOFError | TimeoutError):
                raise ConnectionError(f"The SFTP server does not answer: {error!r}") from error
            raise
        idle.append(fs)

    def _take(self, idle: list[Any]) -> Any:
        with suppress(IndexError):
            while (fs := idle.pop()).ftp.get_channel().closed:  # Servers drop idle ones.
                fs.client.close()
            return fs
        try:
            fs = self._connect()
        except FileNotFoundError as error:  # Callers would take it for a file on the server.
            raise PermissionError(f"The SFTP login needs {error.filename}, which does not exist") from error
        fs.ftp.get_channel().settimeout(fs.ssh_kwargs["timeout"])
        return fs


class SftpFolder(Folder):
    is_local = False

    def __init__(self, connections: _Connections, origin: str, path: str) -> None:
        super().__init__(path.rstrip("/"))
        self._connections, self._origin = connections, origin

    @classmethod
    def at(cls, url: str, kind: Any) -> "SftpFolder":
        """`kind` is fsspec's class. Nothing connects yet."""
        from fsspec.config import apply_config

        scheme, _, rest = url.partition("://")
        server, _, path = rest.partition("/")
        if ":" in server.rpartition("@")[0]:  # The job script has to open the run by its public name.
            raise UsageError(f"{redact(url)} has a password in it. Use a key, or set FSSPEC_SFTP_PASSWORD.")
        try:
            options = apply_config(kind, kind._get_kwargs_from_urls(f"{scheme}://{server}/"))
            options["timeout"] = float(options.get("timeout", _ANSWER_SECONDS))
        except ValueError as error:
            raise UsageError(f"{redact(url)} is not like sftp://USER@HOST:PORT/PATH: {error}") from None
        connections = _Connections(lambda: kind(**options, skip_instance_cache=True))
        return cls(connections, f"{scheme}://{server}", f"/{path}")

    def __str__(self) -> str:
        return f"{self._origin}{self.path}"

    @property
    def parent(self) -> "Folder":
        return SftpFolder(self._connections, self._origin, self.path.rpartition("/")[0])

    def names(self) -> list[str]:
        with suppress(FileNotFoundError), self._connections.borrow() as ftp:
            return sorted(ftp.listdir(self.path or "/"))
        return []

    def size(self, name: str = "") -> int | None:
        with suppress(FileNotFoundError), self._connections.borrow() as ftp:
            info = ftp.stat(self._at(name))
            return int(info.st_size) if stat.S_ISREG(info.st_mode) else None
        return None

    def is_link(self, name: str) -> bool:
        return False

    def open(self, name: str = "", *, read_ahead: bool = True) -> io.RawIOBase:
        if (size := self.size(name)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self / name))
        reader = _Reader(self._connections, self._at(name), size)
        return cast(io.RawIOBase, io.BufferedReader(reader, _BUFFER_BYTES)) if read_ahead else reader

    def read(self, name: str) -> bytes:
        with self._connections.borrow() as ftp, ftp.open(self._at(name), "rb") as file:
            return b"".join(file.readv([(0, file.stat().st_size)]))

    @contextmanager
    def create(self, name: str, *, sync: bool = True) -> Iterator[BinaryIO]:
        with self._draft(name, lambda ftp, draft: ftp.posix_rename(draft, self._at(name))) as file:
            yield file

    @contextmanager
    def _draft(self, name: str, publish: Callable[[Any, str], None]) -> Iterator[BinaryIO]:
        self.make_parents(name)
        draft = draft_beside(self._at(name))
        try:
            with self._connections.borrow() as ftp:
                with ftp.open(draft, "wb", 0) as raw, io.BufferedWriter(_Writer(raw), _BUFFER_BYTES) as file:
                    yield file
                publish(ftp, draft)
        except BaseException as error:
            if not isinstance(error, ConnectionError):  # Then a later start removes it.
                with suppress(OSError), self._connections.borrow() as ftp:
                    ftp.remove(draft)
            raise

    def touch(self, name: str) -> None:
        self.make_parents(name)
        with self._connections.borrow() as ftp:
            ftp.open(self._at(name), "ab").close()

    def claim(self, name: str, data: bytes, *, sync: bool = False) -> bool:
        """Create a file unless it exists. SFTP's own rename, unlike the POSIX one, replaces nothing."""
        try:
            if self.size(name) is None:
                with self._draft(name, lambda ftp, draft: ftp.rename(draft, self._at(name))) as file:
                    file.write(data)
        except OSError:
            if self.size(name) is None:
                raise
        return self.read(name) == data

    def remove(self, name: str) -> None:
        self._guard()
        with suppress(FileNotFoundError), self._connections.borrow() as ftp:
            ftp.remove(self._at(name))

    def remove_all(self) -> None:
        self._guard()
        with suppress(FileNotFoundError), self._connections.borrow() as ftp:
            _remove_tree(ftp, self.path)

    def make_parents(self, name: str) -> None:
        self._guard()
        with self._connections.borrow() as ftp:
            _make_folders(ftp, self._at(name).rpartition("/")[0])


def _make_folders(ftp: Any, path: str) -> None:
    with suppress(FileNotFoundError):
        ftp.stat(path or "/")
        return
    _make_folders(ftp, path.rpartition("/")[0])
    try:
        ftp.mkdir(path)
    except PermissionError:
        raise
    except OSError:  # Another rank may have been quicker, for which SFTP has no error code.
        ftp.stat(path)


def _remove_tree(ftp: Any, path: str) -> None:
    for entry in ftp.listdir_attr(path):
        inner = f"{path}/{entry.filename}"
        with suppress(FileNotFoundError):
            _remove_tree(ftp, inner) if stat.S_ISDIR(entry.st_mode) else ftp.remove(inner)
    ftp.rmdir(path)


class _Writer(io.RawIOBase):
    def __init__(self, file: Any) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._file.tell())

    def write(self, data: Any) -> int:
        # paramiko drops the errors of pipelined writes, unless a plain one follows them.
        chunk = bytes(data[:_BUFFER_BYTES])
        for is_pipelined, part in ((True, chunk[:-1]), (False, chunk[-1:])):
            self._file.set_pipelined(is_pipelined)
            self._file.write(part)
        return len(chunk)


class _Reader(io.RawIOBase):
    """It holds no connection between reads, since a checkpoint may have a file open for each rank."""

    def __init__(self, connections: _Connections, path: str, size: int) -> None:
        self._connections, self._path, self._size, self._position = connections, path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (wanted := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        with self._connections.borrow() as ftp, ftp.open(self._path, "rb") as file:
            data = b"".join(file.readv([(self._position, wanted)]))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
