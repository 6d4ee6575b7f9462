"""LiveCodeBench's layout: a problem that has starter code, or else reads standard input."""

from abreast.data.layouts.base import Cells, Layout, Roles, text_at


class LiveCodeBench(Layout):
    """The tests stay in their columns as published. The code grader decodes them."""

    metadata = "question_title"

    @staticmethod
    def matches(names: set[str]) -> bool:
        return {"question_content", "public_test_cases"} <= names

    def roles(self, cells: Cells) -> Roles:
        if starter := text_at(cells, "starter_code"):
            ask = f"Complete this starter code, keeping its names:\n```python\n{starter}\n```"
        else:
            ask = "Write a Python program that reads standard input and prints the answer."
        prompt = f"{text_at(cells, 'question_content')}\n\n{ask}"
        # A few statements have "<image>" where the contest's page had a picture.
        return {"prompt": (prompt, ["question_content", "starter_code"]), "images": (None, [])}
