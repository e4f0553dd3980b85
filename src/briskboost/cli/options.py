"""The command-line options that describe a data file and its columns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FileOptions:
    """How to parse a data file. Each field is the option of that name."""

    separator: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    decimal: str | None = None
    dates: str | None = None
    missing: tuple[str, ...] = ()


@dataclass(frozen=True)
class ColumnRoles:
    """The columns named by options. Each field is the option of that name."""

    target: str | None = None
    weight: str | None = None
    group: str | None = None
    keep: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()

    @property
    def non_features(self) -> list[str]:
        """The target, weight, group and ignored columns."""
        return [name for name in (self.target, self.weight, self.group, *self.ignore) if name]
