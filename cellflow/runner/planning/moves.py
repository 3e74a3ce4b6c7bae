"""Recognise files that were moved within the inputs, so that their cells are not counted twice."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from cellflow.readers.paths import as_path
from cellflow.runner.planning.inputs import NamedFile
from cellflow.runner.planning.probing import ContentDigests
from cellflow.runner.planning.stored_results import Version

_ANY_FILE = ("", "")


def find_moved_files(
    unlisted: Iterable[Version], new_files: Iterable[tuple[NamedFile, str]], digests: ContentDigests
) -> Iterator[tuple[str, str]]:
    """Yield the old and the new name of each file that has moved.

    Exactly one missing file and one new file must have the signature. Small files often share a
    size and a modification time, so they must also keep their base name or their content digest.
    """
    missing = [version for version in unlisted if version.record.signature]
    signatures = {record.signature for _, record in missing}
    files_by_key = defaultdict(list)
    for file, signature in new_files:
        if signature in signatures:
            keys = _list_keys(file.name, digests[file.path])
            for key in (_ANY_FILE, *keys):
                files_by_key[signature, key].append(file)
    records_by_key = defaultdict(list)
    for partition, record in missing:
        keys = _list_keys(record.source, record.content_digest)
        for key in keys if partition.is_batch else [_ANY_FILE]:
            records_by_key[record.signature, key].append(record)
    old_names, new_names = set(), set()
    for group, (record, *others) in records_by_key.items():
        files = files_by_key.get(group, [])
        if others or len(files) != 1 or record.source in old_names or files[0].name in new_names:
            continue
        if not as_path(record.path).exists() and digests.matches_record(files[0].path, record):
            old_names.add(record.source)
            new_names.add(files[0].name)
            yield record.source, files[0].name


def _list_keys(name: str, content_digest: str) -> list[tuple[str, str]]:
    keys = {"name": PurePosixPath(name).name, "digest": content_digest}
    return [(kind, value) for kind, value in keys.items() if value]
