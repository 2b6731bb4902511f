"""The failures that users are told about in words."""

import errno

from pydantic import ValidationError


class InputError(ValueError):
    """A request, option or file that cannot be used. `field` names it, where one field is to blame."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field = field
        self.reason = message


class GenerationError(RuntimeError):
    """A valid request that could not be finished."""


class RankError(GenerationError):
    """A rank died, hung or raised. Its whole group is unusable."""


def is_our_trouble(error: BaseException) -> bool:
    """Whether reading failed for lack of memory or file handles, or on a bad disk. The file is not to blame then."""
    if isinstance(error, OSError) and error.errno in (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EIO):
        return True
    return isinstance(error, MemoryError)


def first_problem(error: ValidationError) -> InputError:
    """One of pydantic's complaints, as an error that names its field."""
    problem = error.errors(include_input=False)[0]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return InputError(cause.reason, cause.field)  # raising the same one would tie it and `error` in a cycle
    return InputError(problem["msg"], ".".join(map(str, problem["loc"]))[:200] or None)
