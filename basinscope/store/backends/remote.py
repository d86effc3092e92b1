"""A store's directory on a server."""

from basinscope.core import limits
from basinscope.core.remote import AccessDeniedError, RemoteClient, RequestRejectedError
from basinscope.store.backends.files import FileBackend, create_size_error

_MANIFEST_FILE = "zarr.json"


class RemoteBackend(FileBackend):
    is_remote_directory = True

    def __init__(self, client: RemoteClient) -> None:
        self._client = client

    def read(self, key: str, limit: int) -> bytes | None:
        try:
            return self._client.read(key, limit, create_size_error(key, limit))
        except FileNotFoundError:
            return None
        except AccessDeniedError:
            # A 403 means a missing key only while the manifest is readable. Otherwise the credentials are invalid.
            if key == _MANIFEST_FILE or self.read(_MANIFEST_FILE, limits.MAX_METADATA_BYTES) is None:
                raise
            return None

    def list_names(self, directory: str) -> list[str]:
        try:
            return self._client.list_names(directory)
        except FileNotFoundError, RequestRejectedError:  # many servers and buckets allow reads but no listing
            return []
