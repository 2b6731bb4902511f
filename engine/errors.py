"""The failures that users are told about in words."""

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


def first_problem(error: ValidationError) -> InputError:
    """One of pydantic's complaints, as an error that names its field."""
    problem = error.errors(include_input=False)[0]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return cause
    return InputError(problem["msg"], ".".join(map(str, problem["loc"]))[:200] or None)
