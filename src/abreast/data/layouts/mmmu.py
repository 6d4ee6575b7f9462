"""MMMU's and MMMU-Pro's layout: `image_1` to `image_7`, at markers such as `<image 1>`."""

from abreast.data.columns import cell_at
from abreast.data.layouts.base import Cells, Layout, Roles, accepted_answers, text_at
from abreast.data.layouts.roles import find_series


class MMMU(Layout):
    metadata = "img_type|subfield"

    @staticmethod
    def matches(names: set[str]) -> bool:
        return {"question", "options", "image_1"} <= names and not names & {"image", "images"}

    def roles(self, cells: Cells) -> Roles:
        columns = find_series(cells, "images")
        asked = text_at(cells, "question") + text_at(cells, "options")
        explanation = text_at(cells, "explanation")
        images = [cells[name] for name in columns]
        for index in range(len(images)):
            marker = f"<image {index + 1}>"
            if marker in explanation and marker not in asked:
                images[index] = None  # it illustrates the solution
        roles: Roles = {"images": (images, columns)}
        if answer := text_at(cells, "answer"):
            withheld = answer == "?"  # as in the test split
            roles["answer"] = (
                None if withheld else accepted_answers(cell_at(cells, "answer")),
                ["answer"],
            )
        return roles
