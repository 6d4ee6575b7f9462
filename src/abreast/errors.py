"""Expected failures. An error's message names the cause and, where there is one, the remedy."""

import os


class AbreastError(Exception):
    """The base class of abreast's errors. Commands print them without a traceback.

    Example:
        try:
            replies = fleet.generate(prompts)
        except abreast.AbreastError as error:
            print(error)
    """


class UsageError(AbreastError):
    """A setting, a model's name or an input file is wrong. Commands exit with status 2.

    For example, `Fleet("model", replicas=0)` raises it.
    """


class RequestError(AbreastError):
    """One request cannot be answered, and sending it again would not help.

    For example, a prompt that is longer than the context raises it. A server answers 400.
    """


class ReplicaError(AbreastError):
    """A replica did not start, or failed while it worked. Another try might succeed.

    For example, a Fleet raises it when a request has failed on several replicas in turn.
    """


def field_problem(error: Exception) -> str:
    """The text of a msgspec validation error, with `$.name` shortened to `name`."""
    return str(error).replace("`$.", "`")


def cause_of(error: BaseException) -> str:
    """An error's text, or its type where it has none, as with a MemoryError."""
    return str(error) or type(error).__name__


def os_cause(error: OSError) -> str:
    """The system's words for an error, such as "Address already in use", without the address."""
    return os.strerror(error.errno) if error.errno and error.errno > 0 else cause_of(error)


def one_line(error: BaseException) -> str:
    """The start of another library's error, on one line, to quote in a message."""
    return " ".join(str(error).split())[:400]
