"""Files, hub data sets and tasks, turned into a stream of Rows."""

from abreast.data.rows import Rows
from abreast.data.task import Task, builtin_tasks, resolve_task

__all__ = ["Rows", "Task", "builtin_tasks", "resolve_task"]
