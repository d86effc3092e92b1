"""`pack`: writes a store, or part of it, as one zip or HDF5 file."""

import os
import signal
import tempfile
import threading
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import pandas as pd

from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import DamagedStoreError, InputError
from basinscope.core.layers import LayerChoice, Site, format_layers
from basinscope.core.outputs import check_output_paths, open_output
from basinscope.core.progress import track_progress
from basinscope.core.remote import HubClient, S3Client
from basinscope.core.result import Result
from basinscope.prompts.selection import RowCondition, select_rows
from basinscope.store.backends.container import Container
from basinscope.store.backends.files import ZipBackend
from basinscope.store.backends.zarr_container import ZarrContainer
from basinscope.store.codes import are_codes_current, describe_unusable_codes
from basinscope.store.locations import ARCHIVE_SUFFIXES, HDF5_SUFFIXES
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.writing.copying import copy_store


@document_parameters
def pack(
    store: StoreLike,
    out: str | os.PathLike[str],
    *,
    layer: LayerChoice = "all",
    tokens: str | Sequence[str] | None = None,
    site: Site | Sequence[Site] | None = None,
    where: RowCondition | None = None,
    public: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Write a store, or part of it, as one file, with the codes, directions and results that are valid for that part.

    Parameters
    ----------
    out
        A local path, an `s3://` URL or `hf://datasets/USER/REPO/NAME`, which ends in `.zip` or `.h5`.
    layer
        The layers to include. `"all"` includes `embed`.
    tokens
        The token choices to include, one or a list. None includes all of them.
    site
        The sites to include, one or a list. None includes all of them.
    public
        For an `hf://` URL, create a public repository, or allow an existing one. Otherwise it must be private.
    overwrite
        Replace an existing file.

    Returns
    -------
    Result
        No rows. The summary has the keys `out`, `prompts`, `layers`, `token_choices`, `sites`, `codes`, `results`,
        `bytes` and `notes`. For an `hf://` URL, `public` is the repository's visibility.

    Examples
    --------
    >>> basinscope.pack("run.zarr", "stories.zip", layer=8, where="group=story")
    """
    reader, path = open_store(store), Path(out).expanduser()
    check_output_paths({"OUT": out}, [reader])
    client = _create_upload_client(str(out), progress)
    if ("://" in str(out) and not client) or path.suffix.lower() not in ARCHIVE_SUFFIXES:
        raise InputError(
            f"Cannot pack to {out}. Pass a local path, or an s3:// or hf:// URL, that ends in .zip or .h5."
        )
    if public and not isinstance(client, HubClient):
        raise InputError("--public applies only to an hf:// URL. Leave it out.")
    if path.is_dir():
        raise InputError(f"{out} exists. Choose another name.")

    def check_destination() -> None:
        if not overwrite and (client or path).exists():
            raise InputError(f"{out} exists. Choose another name, or pass --overwrite.")

    check_destination()
    keys = reader.select_activation_keys(layer, tokens, site)
    for codes in reader.manifest.codes:
        if codes.activation_key in keys and not are_codes_current(reader, codes) and not reader.allow_partial:
            raise DamagedStoreError(f"{describe_unusable_codes(codes)}, or pass --allow-partial to pack without them.")
    readable_count = min(
        *map(reader.get_readable_prompts, keys),
        *map(reader.get_readable_prompts, reader.manifest.generation_keys),
        *map(reader.get_readable_prompts, reader.manifest.measure_keys),
        len(reader),
    )
    rows = select_rows(reader.prompts.iloc[:readable_count], where)
    visibility = {"public": client.prepare_repository(public=public)} if isinstance(client, HubClient) else {}
    with (
        track_progress("Packing", len(rows), progress) as progress_callback,
        _open_upload(client) if client else open_output(path) as file,
    ):
        with _defer_interrupts() as raise_if_interrupted, _create_container(file, path.suffix) as container:

            def finish_window(row_count: int) -> None:
                raise_if_interrupted()
                progress_callback(row_count)

            copy = copy_store(reader, container, rows, keys, finish_window)
        size = file.seek(0, os.SEEK_END)
        check_destination()  # another process may have created it meanwhile
    notes = [
        f"Left out {item.kind} {item.name!r}, which was computed from other vectors or labels."
        for item in reader.catalog.list_items("direction")
        if item.key not in copy.item_keys
    ]
    if omitted_count := len(reader.results.list_files()) - len(copy.result_keys):
        notes.append(f"Left out {omitted_count:,} cached result(s) that are outdated, or of other layers or prompts.")
    if public and not visibility["public"]:
        notes.append("The repository exists and stays private. Change its visibility in its settings on the Hub.")
    summary = {
        "out": str(out),
        **visibility,
        "prompts": len(rows),
        "layers": format_layers(copy.manifest.layers),
        "token_choices": copy.manifest.token_choices,
        "sites": copy.manifest.sites,
        "codes": [codes.sae for codes in copy.manifest.codes],
        "results": len(copy.result_keys) + sum(namespace == "direction" for namespace, _ in copy.item_keys),
        "bytes": size,
        "notes": notes,
    }
    return Result("pack", pd.DataFrame(), summary)


@contextmanager
def _defer_interrupts() -> Iterator[Callable[[], None]]:
    """Postpone Ctrl-C until the yielded function is called or the block ends.

    A `KeyboardInterrupt` inside one of h5py's finalizers is printed and discarded, and the command would continue.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield lambda: None
        return
    received_signals: list[int] = []

    def raise_if_interrupted() -> None:
        if received_signals:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, lambda number, _: received_signals.append(number))
    try:
        yield raise_if_interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    raise_if_interrupted()


def _create_upload_client(out: str, progress: bool) -> S3Client | HubClient | None:
    if out.startswith("s3://"):
        return S3Client(out)
    return HubClient(out, progress=progress) if out.startswith("hf://") else None


@contextmanager
def _open_upload(client: S3Client | HubClient) -> Iterator[BinaryIO]:
    with tempfile.TemporaryDirectory() as directory:
        with (Path(directory) / "packed").open("w+b") as file:
            yield file
        client.upload(Path(directory) / "packed")


@contextmanager
def _create_container(file: BinaryIO, suffix: str) -> Iterator[Container]:
    if suffix.lower() in HDF5_SUFFIXES:
        import h5py

        from basinscope.store.backends.hdf5_container import Hdf5Container

        with h5py.File(file, "w") as hdf5_file:
            yield Hdf5Container(hdf5_file)
    else:
        with zipfile.ZipFile(file, "w") as archive:
            yield ZarrContainer(ZipBackend(archive))
