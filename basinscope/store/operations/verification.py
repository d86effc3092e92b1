"""`verify`: reads a whole store, and reports each corrupt or missing part."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import pandas as pd

from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import DamagedStoreError
from basinscope.core.result import Result
from basinscope.store.array_reader import create_corruption_error, map_parallel
from basinscope.store.backends.container import MissingDataError
from basinscope.store.codes import are_codes_current, describe_unusable_codes, read_block
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.reader import StoreReader
from basinscope.store.result_files import list_result_files
from basinscope.store.schema.checksums import compute_checksum
from basinscope.store.schema.manifest import CodeSet, CommitRecord
from basinscope.store.schema.nodes import GroupSpec

_MAX_CONSECUTIVE_MISSING_COMMITS = 1_000
_REPAIR_COMMANDS = {
    "codes/": "sae encode",
    "results/": "its analysis",
    "annotations": "annotate",
    "catalog/": "the command that saved it",
}


@dataclass
class IntegrityReport:
    valid_commits: dict[int, CommitRecord] = field(default_factory=dict)
    """For each window, the entries of its commit record that match their data."""
    valid_table_paths: set[str] = field(default_factory=set)
    faults: list[dict[str, object]] = field(default_factory=list)

    @contextmanager
    def record_errors(self, part: str, window: int | None = None) -> Iterator[None]:
        try:
            yield
        except DamagedStoreError as error:
            self.faults.append({"part": part, "window": window, "problem": str(error)})


def check_integrity(store: StoreReader) -> IntegrityReport:
    manifest, report = store.manifest, IntegrityReport()
    for node in [GroupSpec(""), *manifest.get_node_specs()]:
        with report.record_errors(node.path):
            store.container.check_node(node, may_be_longer=not store.finished)
    # Chunks are read by the manifest's specification, so an array with corrupt metadata can hold valid data.
    store.skip_metadata_checks()
    for path in manifest.get_table_specs():
        with report.record_errors(path):
            store.read_table(path)
            report.valid_table_paths.add(path)
    missing_count = 0
    for window, (commit, faults) in enumerate(
        map_parallel(partial(_check_window, store), range(manifest.window_count))
    ):
        report.faults += faults
        if commit is not None:
            report.valid_commits[window] = commit
        missing_count = missing_count + 1 if commit is None else 0
        if missing_count == _MAX_CONSECUTIVE_MISSING_COMMITS:  # the store ends here, whatever size it declares
            break
    for key in manifest.array_keys if store.finished and not report.faults else ():
        with report.record_errors(key.path):
            checksums = [report.valid_commits[window][key.path][1] for window in range(manifest.window_count)]
            if compute_checksum(checksums) != store.get_array_checksum(key):
                for commit in report.valid_commits.values():
                    del commit[key.path]
                raise DamagedStoreError(f"the commits of {key.path} are not those that the manifest lists")
    return report


def _check_window(store: StoreReader, window: int) -> tuple[CommitRecord | None, list[dict[str, object]]]:
    report = IntegrityReport()
    try:
        commit = store.read_commit_record(window)
    except DamagedStoreError as error:
        is_uncommitted = isinstance(error, MissingDataError) and not store.finished
        return None, [] if is_uncommitted else [{"part": "commits", "window": window, "problem": str(error)}]
    valid_commit: CommitRecord = {}
    for key in store.manifest.array_keys:
        if store.finished or key.path in commit:
            with report.record_errors(key.path, window):
                store.read_window(key, window)
                valid_commit[key.path] = commit[key.path]
    return valid_commit, report.faults


def are_codes_valid(store: StoreReader, codes: CodeSet) -> bool:
    _check_codes(store, codes, report := IntegrityReport())
    return not report.faults


def _check_codes(store: StoreReader, codes: CodeSet, report: IntegrityReport) -> None:
    for node in codes.get_node_specs() if codes.source else []:
        with report.record_errors(node.path):
            store.container.check_node(node, may_be_longer=False)
    for index in range(len(codes.blocks)):
        with report.record_errors(codes.path):
            read_block(store.container, codes, index)


def describe_outdated(store: StoreReader) -> list[str]:
    """A note for each set of codes and each saved item that no longer matches the store."""
    unusable_codes = (codes for codes in store.manifest.codes if not are_codes_current(store, codes))
    return [
        *(f"{describe_unusable_codes(codes)}." for codes in unusable_codes),
        *store.catalog.describe_outdated_items(),
    ]


@document_parameters
def verify(store: StoreLike) -> Result:
    """Check every array and document of a store against its checksum.

    Returns
    -------
    Result
        One row per fault, with the columns `part` (its path), `window` and `problem`. In the summary, `ok` is True only
        for a finished store without faults, and `verdict` is the message that the command prints.

    Examples
    --------
    >>> basinscope.verify("run.zip").summary["ok"]
    """
    reader = open_store(store, allow_partial=True, reload=True)
    report = check_integrity(reader)
    for codes in reader.manifest.codes:
        _check_codes(reader, codes, report)
    for file in list_result_files(reader.container.files):
        with report.record_errors(f"results/{file.name}"):
            file.read_parts()
    with report.record_errors("annotations"):
        for key in reader.catalog.list_keys():
            with report.record_errors(f"catalog/{':'.join(key)}"):
                reader.catalog.verify_item(key)
    manifest = reader.manifest
    committed_count = min(map(reader.get_committed_prompts, manifest.array_keys))
    unfinished_saes = [codes.sae for codes in manifest.codes if codes.source is None]
    problem = None
    if report.faults:
        first_fault = report.faults[0]
        prefix = "".join(str(first_fault["part"]).partition("/")[:2])
        repair_command = _REPAIR_COMMANDS.get(prefix, "its capture")
        cause = f"{len(report.faults)} fault(s), first: {first_fault['problem']}"
        problem = str(create_corruption_error(reader.name, cause, repair_command))
    elif committed_count < manifest.prompts:
        problem = (
            f"{reader.name} is partial: {committed_count:,} of {manifest.prompts:,} prompts. Run its capture again."
        )
    elif unfinished_saes:
        problem = f"{reader.name} is partial: the codes of {unfinished_saes[0]} are unfinished. Run sae encode again."
    summary = {
        "verdict": problem or "Everything matches its checksum.",
        "ok": problem is None,
        "faults": len(report.faults),
        "prompts": manifest.prompts,
        "committed_prompts": committed_count,
        "windows": manifest.window_count,
        "arrays": len(manifest.array_keys) + len(manifest.get_table_specs()),
        "notes": [] if problem else describe_outdated(reader),
    }
    rows = pd.DataFrame(report.faults, columns=["part", "window", "problem"]).astype({"window": "Int64"})
    return Result("verify", rows, summary)
