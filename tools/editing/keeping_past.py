"""What a rewrite in place keeps of the corpus that it replaces, so that a run which began on that can go on.

The earlier manifest and indexes hold no text. Columns can, such as the address of a page that is being taken
down. So a text is kept only if a document that stays has it too, as it does a language or a topic.
"""

from typing import Any

import msgspec

from ...shards.format.manifest import Manifest, Shard, past_file, write_manifest
from ...shards.format.past import rewritten_forms
from ...shards.format.reader import ShardReader
from ...shards.views.extras import arrow
from ...shards.views.table import ShardTable, write_annotations


def keep_past(old: ShardReader, new: ShardReader) -> tuple[str, ...]:
    """Store the earlier forms of a corpus that is about to become `new`. Returns their fingerprints."""
    forms = {each.fingerprint: each for each in (*rewritten_forms(old.store, old.manifest), old.manifest)}
    forms.pop(new.manifest.fingerprint, None)
    for form in forms.values():
        write_manifest(old.store, _without_removed_texts(form, new), past_file(form.fingerprint))
    return tuple(forms)


def _without_removed_texts(form: Manifest, new: ShardReader) -> Manifest:
    """`form`, with null in place of each text of a column that no document of `new` has there."""
    names = [each.name for each in form.annotations if "string" in each.type or "binary" in each.type]
    for name in names:
        pa, old = arrow(), ShardReader(new.store, form)
        lost = _values(old, name)
        if any(each.name == name for each in new.manifest.annotations):
            lost = lost.filter(pa.compute.invert(pa.compute.is_in(lost, _values(new, name).cast(lost.type))))
        if len(lost):
            shards = [_blanked(ShardTable(old, number), name, lost) for number in range(len(form.shards))]
            form = msgspec.structs.replace(form, shards=shards)
    return form


def _items(column: Any) -> Any:
    """A column's values, or the items of its lists."""
    return arrow().compute.list_flatten(column) if arrow().types.is_list(column.type) else column


def _values(reader: ShardReader, name: str) -> Any:
    shards = range(len(reader.manifest.shards))
    found = [_items(ShardTable(reader, number).column(name)).unique() for number in shards]
    return arrow().chunked_array(found).unique().drop_null()


def _blanked(table: ShardTable, name: str, lost: Any) -> Shard:
    pa, manifest, column = arrow(), table.reader.manifest, table.column(name)
    is_lost = pa.compute.is_in(_items(column), lost)
    if not pa.compute.any(is_lost).as_py():
        return table.shard
    if pa.types.is_list(column.type):
        rows = pa.compute.list_parent_indices(column).filter(is_lost)
        is_lost = pa.compute.is_in(pa.array(range(len(column))), rows)
    file = next(each.file for each in manifest.annotations if each.name == name)
    columns = {each.name: table.column(each.name) for each in manifest.annotations if each.file == file}
    columns[name] = pa.compute.if_else(is_lost, None, column)
    files = list(table.shard.annotations)
    files[file] = write_annotations(table.reader.store, pa.table(columns))
    return msgspec.structs.replace(table.shard, annotations=tuple(files))
