"""Clients that read files and byte ranges from URLs: HTTP(S) through requests, and other schemes through fsspec."""

import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from email.utils import parsedate
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, cast
from urllib.parse import unquote, urlsplit

import fsspec
import requests
from fsspec.spec import AbstractBufferedFile
from urllib3.exceptions import HTTPError, ProtocolError
from urllib3.util import Retry

from basinscope.core import limits
from basinscope.core.buffers import BoundedBuffer
from basinscope.core.errors import BasinscopeError, InputError, summarize_error

RETRY_POLICY = Retry(total=4, backoff_factor=0.5, status_forcelist=(408, 429, 500, 502, 503, 504), retry_after_max=60)
_TIMEOUT_SECONDS = (30, 120)  # connect, read
_S3_CLIENT_CONFIG = {"connect_timeout": 10, "retries": {"max_attempts": 1}}  # s3fs makes five attempts itself
_STREAM_CHUNK_BYTES = 1 << 20


class RequestRejectedError(BasinscopeError):
    """The server rejected a request with a status that a retry would not change."""


class AccessDeniedError(RequestRejectedError):
    """HTTP 403, which S3 and CloudFront also return for a missing key."""


def redact_url(url: str) -> str:
    """The URL without its password and query string, for messages."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def create_client(url: str) -> RemoteClient:
    scheme = urlsplit(url).scheme
    if scheme in ("http", "https"):
        return HttpClient(url)
    return {"s3": S3Client, "hf": HubClient}.get(scheme, FsspecClient)(url)


class _RangeFile(AbstractBufferedFile):
    read_range: Callable[[range], bytes]

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self.read_range(range(start, min(end, self.size)))


class RemoteClient(ABC):
    """A file or a directory on a server. A `key` is a path below `url`, and the empty key is `url` itself.

    A missing file raises `FileNotFoundError`. Any other failure raises a `BasinscopeError` without credentials.
    """

    missing_file_hint = "Check the URL."
    _failure_hint = "Check the URL, its credentials and the network."

    def __init__(self, url: str) -> None:
        self.url = url

    @abstractmethod
    def open_file(self) -> IO[bytes]:
        """Open `url` as a seekable, read-only file."""

    @abstractmethod
    def read_version(self) -> str | None:
        """Ask the server for a value that changes with the contents of the file at `url`. None if it has none."""

    @abstractmethod
    def list_names(self, key: str) -> list[str]:
        """The names in the directory `key`."""

    @abstractmethod
    def _download(self, key: str, target: IO[bytes], byte_range: range | None = None) -> object: ...

    def read(self, key: str, max_bytes: int, size_error: Exception, byte_range: range | None = None) -> bytes:
        """The file or its `byte_range`. Raises `size_error` as soon as the download exceeds `max_bytes`."""
        buffer = BoundedBuffer(max_bytes, size_error)
        self._download(key, buffer, byte_range)
        return buffer.getvalue()

    def _open_range_file(self, size: int, readahead_bytes: int) -> IO[bytes]:
        error = self._create_error("the byte range was ignored")
        file = _RangeFile(None, "remote archive", block_size=readahead_bytes, cache_type="readahead", size=size)
        file.read_range = lambda byte_range: self.read("", len(byte_range), error, byte_range)
        return cast(IO[bytes], file)

    def _create_error(
        self, cause: str, error_type: type[BasinscopeError] = BasinscopeError, action: str = "fetch"
    ) -> BasinscopeError:
        return error_type(f"Cannot {action} {redact_url(self.url)} ({cause}). {self._failure_hint}")


class HttpClient(RemoteClient):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._session = requests.Session()
        self._session.headers["Accept-Encoding"] = "identity"

    def open_file(self) -> IO[bytes]:
        """Read by byte ranges, or from a complete download if the server ignores the Range header."""
        file = TemporaryFile()  # noqa: SIM115 (the caller owns it)
        response = self._download("", file, range(1))
        if response.status_code == HTTPStatus.PARTIAL_CONTENT:
            if (size := response.headers.get("Content-Range", "").rpartition("/")[2]).isdecimal():
                file.close()
                return self._open_range_file(int(size), readahead_bytes=4 << 10)
            self._download("", file)
        return file

    def read_version(self) -> str | None:
        headers = self._download("", None, range(1)).headers  # a signed URL is valid for GET, but not for HEAD
        if modified := headers.get("Last-Modified"):
            # Times have a resolution of one second, as have the ETags that servers derive from them.
            if (parsedate(headers.get("Date", "")) or ()) <= (parsedate(modified) or ()):
                return None
        elif "ETag" not in headers:
            return None
        return str([headers.get(name) for name in ("ETag", "Last-Modified", "Content-Range", "Content-Length")])

    def list_names(self, key: str) -> list[str]:
        """The links on the server's index page."""
        page = self.read(f"{key}/", limits.MAX_FILE_BYTES, self._create_error("its index page is too large"))
        links = re.findall(r"""href=["']([^"'?#]+)""", page.decode(errors="replace"), re.IGNORECASE)
        return sorted({unquote(link).rpartition("/")[2] for link in links} - {""})

    def _download(self, key: str, target: IO[bytes] | None, byte_range: range | None = None) -> requests.Response:
        """Replace the contents of `target`, if any, with the response body, retrying as `RETRY_POLICY` allows."""
        # The policy is applied here because an adapter neither retries a truncated body nor redacts its log lines.
        retry = RETRY_POLICY
        while True:
            raw_response = None
            try:
                with self._send_request(key, byte_range) as response:
                    if not retry.is_retry("GET", response.status_code):
                        self._check_status(response.status_code)
                        if target is not None:
                            self._copy_body(response, target, byte_range)
                        return response
                    cause, raw_response = f"HTTP {response.status_code}", response.raw
            except BasinscopeError:
                raise
            except (ValueError, requests.TooManyRedirects, requests.exceptions.SSLError) as error:
                raise self._create_error(type(error).__name__) from None
            except (requests.RequestException, HTTPError) as error:
                cause = type(error).__name__  # the exception's message contains the query string
            try:
                retry = retry.increment("GET", response=raw_response)
                retry.sleep(raw_response)
            except HTTPError:  # retries are exhausted, or Retry-After is malformed
                raise self._create_error(cause) from None

    def _send_request(self, key: str, byte_range: range | None) -> requests.Response:
        headers = {"Range": f"bytes={byte_range.start}-{byte_range.stop - 1}"} if byte_range else {}
        request = self._session.prepare_request(requests.Request("GET", self.url, headers))
        # Restore the path and the query: requests decodes escapes such as %7E, which invalidates a signed URL.
        parts = urlsplit(self.url)
        path = f"{parts.path.rstrip('/')}/{key}" if key else parts.path
        request.url = urlsplit(str(request.url))._replace(path=path, query=parts.query).geturl()
        settings = self._session.merge_environment_settings(request.url, {}, True, None, None)
        return self._session.send(request, timeout=_TIMEOUT_SECONDS, **settings)

    def _check_status(self, status: int) -> None:
        if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
            raise FileNotFoundError(redact_url(self.url))
        if status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
            error_type = AccessDeniedError if status == HTTPStatus.FORBIDDEN else RequestRejectedError
            raise self._create_error(f"HTTP {status}", error_type)

    def _copy_body(self, response: requests.Response, target: IO[bytes], byte_range: range | None) -> None:
        target.seek(0)
        target.truncate()
        for chunk in response.iter_content(_STREAM_CHUNK_BYTES):
            target.write(chunk)
        if byte_range and target.tell() < len(byte_range):
            raise ProtocolError("truncated byte range")


class FsspecClient(RemoteClient):
    _readahead_bytes = 256 << 10

    def __init__(self, url: str, **options: Any) -> None:
        super().__init__(url)
        with self._translate_errors():
            self._file_system, self._path = fsspec.url_to_fs(url, **options)

    def open_file(self) -> IO[bytes]:
        with self._translate_errors():
            return self._open_range_file(self._file_system.size(self._path), self._readahead_bytes)

    def read_version(self) -> str:
        with self._translate_errors():
            self._file_system.invalidate_cache()
            return self._file_system.ukey(self._path)  # hashes S3's ETag, or the Hub's blob id

    def exists(self) -> bool:
        """Raises if the server does not say. fsspec's own `exists` returns False on any error."""
        try:
            self.read_version()
        except FileNotFoundError:
            return False
        return True

    def list_names(self, key: str) -> list[str]:
        with self._translate_errors():
            return sorted(path.rpartition("/")[2] for path in self._file_system.ls(f"{self._path}/{key}", detail=False))

    def _download(self, key: str, target: IO[bytes], byte_range: range | None = None) -> None:
        path = f"{self._path}/{key}" if key else self._path
        with self._translate_errors():
            if byte_range is not None:
                target.write(self._read_range(path, byte_range))
            else:
                with self._file_system.open(path) as file:
                    shutil.copyfileobj(file, target)

    def _read_range(self, path: str, byte_range: range) -> bytes:
        return self._file_system.cat_file(path, start=byte_range.start, end=byte_range.stop)

    def _describe_cause(self, error: Exception) -> str:
        return type(error).__name__  # the exception's message may contain credentials

    @contextmanager
    def _translate_errors(self, action: str = "fetch") -> Iterator[None]:
        try:
            yield
        except BasinscopeError, FileNotFoundError:
            raise
        except (ImportError, ValueError) as error:
            raise InputError(f"The URL is not supported ({summarize_error(error).partition('?')[0]}).") from None
        except Exception as error:  # each fsspec implementation has its own exception types
            error_type = AccessDeniedError if isinstance(error, PermissionError) else BasinscopeError
            raise self._create_error(self._describe_cause(error), error_type, action) from None


class S3Client(FsspecClient):
    """Credentials and the endpoint come from the standard AWS configuration."""

    _failure_hint = "Check the AWS credentials and AWS_ENDPOINT_URL."

    def __init__(self, url: str) -> None:
        if find_spec("s3fs") is None:
            raise InputError('S3 needs the [s3] extra. Reinstall basinscope with it, as in: pip install ".[s3]"')
        super().__init__(url, use_listings_cache=False, config_kwargs=_S3_CLIENT_CONFIG)

    def upload(self, file: Path) -> None:
        """Replace the object atomically."""
        try:
            with self._translate_errors("upload to"):
                self._file_system.put_file(str(file), self._path)
        except FileNotFoundError:
            raise InputError(f"There is no bucket for {redact_url(self.url)}. Create it, or check its name.") from None

    def _describe_cause(self, error: Exception) -> str:
        return summarize_error(error).partition("?")[0][:120]


class HubClient(FsspecClient):
    """`hf://datasets/USER/REPO/PATH`. The token and the endpoint come from huggingface_hub's standard configuration."""

    missing_file_hint = "Check the URL. For a private repository, run `hf auth login` or set HF_TOKEN."
    _failure_hint = "Check the network, and that `hf auth login` or HF_TOKEN gives a token with access."
    _readahead_bytes = 32 << 10

    def __init__(self, url: str, *, progress: bool = False) -> None:
        super().__init__(url, skip_instance_cache=True)  # a shared instance would keep file sizes from before an upload
        self._shows_progress = progress

    def prepare_repository(self, *, public: bool) -> bool:
        """Create the repository if it is missing, and return whether it is public. Raises if it is, unless `public`."""
        with self._translate_errors("upload to"):
            api, repository, _ = self._resolve_destination()
            api.create_repo(**repository, private=not public, exist_ok=True)
            is_public = not api.repo_info(**repository).private
        if is_public and not public:
            raise InputError(
                f"The repository {repository['repo_id']} is public, and a store holds its prompts. Pass --public to "
                "publish it, or name a new or private repository."
            )
        return is_public

    def upload(self, file: Path) -> None:
        """Add or replace the file in one commit."""
        from huggingface_hub.utils import disable_progress_bars

        with self._translate_errors("upload to"), nullcontext() if self._shows_progress else disable_progress_bars():
            api, repository, uri = self._resolve_destination()
            api.upload_file(path_or_fileobj=file, path_in_repo=uri.path_in_repo, revision=uri.revision, **repository)

    def _resolve_destination(self) -> tuple[Any, dict[str, str], Any]:
        """Return an `HfApi`, the keywords that name the repository, and the parsed URL."""
        from huggingface_hub import HfApi, parse_hf_uri

        uri = parse_hf_uri(self.url)
        if uri.type not in ("dataset", "model") or not uri.path_in_repo:
            raise InputError(f"Cannot upload to {self.url}. Use a URL of the form hf://datasets/USER/REPO/run.zip.")
        api = HfApi(self._file_system.endpoint, self._file_system.token)
        return api, {"repo_id": uri.id, "repo_type": uri.type}, uri

    def _read_range(self, path: str, byte_range: range) -> bytes:
        # The default cache would read 5 MB past the range.
        return self._file_system.cat_file(path, start=byte_range.start, end=byte_range.stop, cache_type="none")

    def _describe_cause(self, error: Exception) -> str:
        status = getattr(getattr(error, "response", None), "status_code", None)
        return f"HTTP {status}" if status else super()._describe_cause(error)
