"""Rows held by a library or in memory: hub data sets, data frames and lists."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from abreast.data.formats.base import BATCH_ROWS
from abreast.data.limits import MAX_NESTING
from abreast.errors import UsageError, one_line


def load_dataset(name: str, subset: str | None, split: str | None) -> Any:
    """One split, as a `datasets.Dataset`. The default is the only split, or else `test`.

    The subset "*" stands for all subsets, one after another.
    """
    try:
        import datasets

        if Path(name, "state.json").exists() or Path(name, "dataset_dict.json").exists():
            loaded = datasets.load_from_disk(name)
        elif subset == "*":
            subsets = datasets.get_dataset_config_names(name)
            loaded = datasets.concatenate_datasets(
                [datasets.load_dataset(name, each, split=split or "test") for each in subsets]
            )
        else:
            loaded = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # the library's errors have no common base class
        raise UsageError(
            f"{name} is not a file, and loading it as a data set failed: {one_line(error)}\n"
            "To run a task on a local copy of its data, write TASK=PATH."
        ) from None
    if not isinstance(loaded, Mapping):
        return loaded
    split = split or (next(iter(loaded)) if len(loaded) == 1 else "test")
    if split not in loaded:
        raise UsageError(f"{name} has the splits {', '.join(loaded)}; choose one with --split")
    return loaded[split]


def rereadable(objects: Any) -> Any:
    """The rows as something that can be iterated repeatedly, unlike an iterator or data frame."""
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
    """Yield plain records. A `datasets.Dataset` is read as Arrow, to keep its images' bytes."""
    if not hasattr(objects, "cache_files") or objects.format["type"] == "custom":
        yield from map(_plain, objects)
        return
    classes = {key: kind.names for key, kind in objects.features.items() if hasattr(kind, "names")}
    for batch in objects.with_format("arrow").iter(BATCH_ROWS):
        for record in batch.to_pylist():
            for key, names in classes.items():
                record[key] = names[record[key]] if record[key] not in (None, -1) else None
            yield record


def _plain(cell: Any, room: int = MAX_NESTING + 1) -> Any:
    """Convert pandas' NumPy arrays to lists, and its missing values to None."""
    if type(cell) is str or not room:  # one that is too deep is refused later, with its location
        return cell
    if isinstance(cell, Mapping):
        return {key: _plain(item, room - 1) for key, item in cell.items()}
    if isinstance(cell, list | tuple):
        return [_plain(item, room - 1) for item in cell]
    if type(cell).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(cell, "tolist") and getattr(cell, "ndim", 2) < 2:
        items = cell.tolist()
        return _plain(items, room) if isinstance(items, list) else items
    return cell
