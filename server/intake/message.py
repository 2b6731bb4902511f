"""What all of a client's messages have in common."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from worldreel.engine.errors import first_problem


def not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Integer = Annotated[int, BeforeValidator(not_bool)]
Number = Annotated[float, BeforeValidator(not_bool)]


class Message(BaseModel):
    """Unknown fields are kept, so that they can be named: HTTP refuses them, and a stream warns."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @classmethod
    def checked(cls, fields: object) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise first_problem(error) from None

    def unknown(self) -> list[str]:
        names = [name[:100] for name in self.model_extra or ()]
        for field in type(self).model_fields:
            if isinstance(inner := getattr(self, field), Message):
                names += [f"{field}.{name}" for name in inner.unknown()]
        return names[:50]
