"""Rows that are Python objects: lists, data frames and `datasets.Dataset`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from abreast.errors import UsageError

BATCH = 64  # rows decoded at once; few, because they may hold images


def rereadable(objects: Any) -> Any:
    """Iterating a data frame would give its columns, and an iterator ends after one reading."""
    if hasattr(objects, "iterrows"):  # pandas
        return objects.to_dict("records")
    if hasattr(objects, "to_dicts"):  # Polars
        return objects.to_dicts()
    if hasattr(objects, "to_pylist"):  # Arrow
        return objects.to_pylist()
    if isinstance(objects, Mapping) or not isinstance(objects, Iterable):
        raise UsageError(
            f"data must be a name, a path, a list of rows or one split of a data set, "
            f"not {type(objects).__name__}"
        )
    return list(objects) if isinstance(objects, Iterator) else objects


def read_objects(objects: Any) -> Iterator[Any]:
    """A `datasets.Dataset` is read as Arrow, so that its images stay the files that they were."""
    if not hasattr(objects, "cache_files") or objects.format["type"] == "custom":
        yield from map(_plain, objects)
        return
    classes = {key: kind.names for key, kind in objects.features.items() if hasattr(kind, "names")}
    for batch in objects.with_format("arrow").iter(BATCH):
        for record in batch.to_pylist():
            for key, names in classes.items():
                record[key] = names[record[key]] if record[key] not in (None, -1) else None
            yield record


def _plain(cell: Any) -> Any:
    """pandas holds lists as NumPy arrays, and has missing values of its own."""
    if isinstance(cell, Mapping):
        return {key: _plain(item) for key, item in cell.items()}
    if isinstance(cell, list | tuple):
        return [_plain(item) for item in cell]
    if type(cell).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(cell, "tolist") and getattr(cell, "ndim", 2) < 2:
        items = cell.tolist()
        return _plain(items) if isinstance(items, list) else items
    return cell
