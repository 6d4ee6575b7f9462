"""verl's rows in a table, where `prompt` and `reward_model` are nested cells written as text.

In Parquet and JSON they stay nested, and roles.py finds them by name.
"""

from collections.abc import Mapping

from abreast.data.cells import as_list
from abreast.data.columns import cell_at
from abreast.data.layouts.base import Cells, Layout, Roles
from abreast.errors import UsageError


class VerlTable(Layout):
    @staticmethod
    def matches(names: set[str]) -> bool:
        return {"prompt", "reward_model"} <= names

    def roles(self, cells: Cells) -> Roles:
        prompt, reward = cell_at(cells, "prompt"), cell_at(cells, "reward_model")
        if not (isinstance(reward, str) and reward.startswith("{") and "ground_truth" in reward):
            return {}
        fields = _objects(f"[{reward}]", "reward_model")[0]
        roles: Roles = {"answer": (fields.get("ground_truth"), ["reward_model"])}
        if fields.get("choices"):
            roles["choices"] = (fields["choices"], ["reward_model"])
        if isinstance(prompt, str) and prompt.startswith("[{"):
            roles["prompt"] = (_objects(prompt, "prompt"), ["prompt"])
        return roles


def _objects(text: str, column: str) -> list[Mapping[str, object]]:
    objects = as_list(text)
    if not all(isinstance(one, Mapping) for one in objects):
        raise UsageError(
            f"the nested cell in {column!r} is neither JSON nor a Python literal. "
            "Save the data as Parquet or JSONL"
        )
    return objects
