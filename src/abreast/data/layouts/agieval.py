"""AGIEval's layout: a `passage`, and the answer in `label` for choices or else in `answer`."""

from abreast.data.cells import as_list, as_text
from abreast.data.columns import cell_at, is_blank
from abreast.data.layouts.base import Cells, Layout, Roles, text_at


class AGIEval(Layout):
    metadata = "other"

    @staticmethod
    def matches(names: set[str]) -> bool:
        has_own = bool(names & {"passage", "answer"}) and not names & {"prompt", "messages"}
        return has_own and {"question", "options", "label"} <= names

    def roles(self, cells: Cells) -> Roles:
        roles: Roles = {}
        if passage := text_at(cells, "passage"):
            prompt = f"{passage}\n\n{text_at(cells, 'question')}"
            roles["prompt"] = (prompt, ["passage", "question"])
        if is_blank(cell_at(cells, "answer")) and not is_blank(label := cell_at(cells, "label")):
            # In JEC-QA a list has the letters that must all be chosen, and not a choice of labels.
            letters = list(map(as_text, as_list(label)))
            is_selection = all(len(letter) == 1 and letter.isupper() for letter in letters)
            roles["answer"] = ("".join(letters) if is_selection else label, ["label", "answer"])
        return roles
