"""The record of what an automatic fit chose."""

from dataclasses import dataclass
from typing import Any, NamedTuple

Parameters = dict[str, Any]


class Member(NamedTuple):
    """One of the models that an automatic fit averages."""

    weight: float
    parameters: Parameters
    """The parameters that the fit chose. `n_estimators` is the number of rounds."""
    uses_derived_features: bool
    date_parts: list[str] | None = None
    """Under time order, the features of each date that its trees may read."""


class Validation(NamedTuple):
    """The validation method of an automatic fit, and the evidence for choosing it."""

    method: str
    """How rows were held out. docs/parameters.md lists the methods."""
    evidence: str

    def __str__(self) -> str:
        return f"{self.method}. {self.evidence}"


INDEPENDENT_ROWS = Validation("random", "No dependence between rows was found.")


@dataclass(frozen=True)
class Plan:
    """The model is the weighted sum of the members' trees."""

    members: list[Member]
    derived_features: list[str]
    validation: Validation | None
    """None if the model was loaded from a file that does not record it."""

    def __str__(self) -> str:
        lines = []
        for member in self.members:
            parameters = ", ".join(f"{name}={value!r}" for name, value in member.parameters.items())
            dates = f" with dates as {', '.join(member.date_parts)}" if member.date_parts else ""
            lines.append(f"{member.weight:.2f} x ({parameters}){dates}")
        lines.append(f"Derived features: {', '.join(self.derived_features) or 'none'}")
        if self.validation:
            lines.append(f"Validation: {self.validation}")
        return "\n".join(lines)
