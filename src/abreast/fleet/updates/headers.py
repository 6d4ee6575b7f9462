"""Checks of a checkpoint that need only the headers of its safetensors files."""

from safetensors import SafetensorError, safe_open

from abreast.checkpoint_files import Source
from abreast.errors import UsageError
from abreast.safetensors_format import INDEX

_MAY_BE_TIED = "lm_head.weight"  # some trainers save it beside the embedding, and some do not


def check_safetensors(source: Source) -> None:
    """Raise UsageError unless the folder's weights are whole safetensors files."""
    files = [file for file in source.weight_files() if file.name != INDEX]
    if any(file.name == INDEX for file in source.weight_files()):
        shards = set(source.read_json(INDEX).get("weight_map", {}).values())
        for shard in sorted(shards - {file.name for file in files}):
            raise UsageError(f"{source.name} lacks {shard}: wait until the checkpoint is saved")
    if not files:
        raise UsageError(f"{source.name} holds no weights")
    for file in (file for file in files if file.suffix != ".safetensors"):
        raise UsageError(f"{source.name} has {file.name}, and an update reads only safetensors")
    shapes_in(source)


def shapes_in(source: Source) -> dict[str, list[int]]:
    """Each tensor's shape, by its name. Raises UsageError for a file that is torn."""
    shapes: dict[str, list[int]] = {}
    for file in (file for file in source.weight_files() if file.suffix == ".safetensors"):
        try:
            with safe_open(file, "numpy") as tensors:
                shapes |= {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise UsageError(f"{file} is torn, or still being written: {error}") from None
    return shapes


def check_same_tensors(new: Source, old: Source) -> None:
    """Raise UsageError if the tensors' names or shapes differ.

    This is for outside engines, which may load the tensors that fit and report no error.
    """
    found, wanted = shapes_in(new), shapes_in(old)
    for name in sorted((found.keys() | wanted.keys()) - {_MAY_BE_TIED}) if wanted else ():
        if name not in found:
            raise UsageError(f"{new.name} lacks {name}, which the fleet's model has")
        if name not in wanted:
            raise UsageError(f"{new.name} has {name}, which the fleet's model has no place for")
        if found[name] != wanted[name]:
            raise UsageError(
                f"{name} of {new.name} has the shape {found[name]}, not {wanted[name]}"
            )
