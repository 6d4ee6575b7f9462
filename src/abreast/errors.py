"""Every expected failure. A message names the cause and, where there is one, the remedy."""


class AbreastError(Exception):
    """The root of the tree. Commands print these without a traceback."""


class UsageError(AbreastError):
    """A setting, model name or input file is wrong. Commands exit with status 2."""


class RequestError(AbreastError):
    """One request cannot be answered as it stands, so sending it again would not help."""


class ReplicaError(AbreastError):
    """A replica did not start, or failed at its work. Another one might succeed."""


def field_problem(error: Exception) -> str:
    """A msgspec error's text, which then calls a field `name` and not `$.name`."""
    return str(error).replace("`$.", "`")


def cause_of(error: BaseException) -> str:
    """An error's text, or its type where it has none, as with a MemoryError."""
    return str(error) or type(error).__name__
