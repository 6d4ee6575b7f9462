"""`abreast tasks`."""

from abreast.cli.terminal import print_line, print_table
from abreast.data import builtin_tasks


def tasks() -> None:
    """List the tasks that come with abreast.

    Example: abreast tasks
    """
    rows = [
        (t.name, t.grader or "inferred", t.source or "", t.description) for t in builtin_tasks()
    ]
    print_table([("TASK", "GRADER", "SOURCE", "DESCRIPTION"), *sorted(rows)], indent="")
    print_line("\nTo use a local copy of a task's data: abreast eval MODEL TASK=PATH")
