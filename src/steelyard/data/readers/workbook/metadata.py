"""What a worksheet stores and calamine does not report. Each format's module scans its own files for it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

type SheetValues = list[list[Any]]  # rows of typed cell values, starting at A1


class CellRange(NamedTuple):
    """Inclusive 0-based indices."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_cell(cls, row: int, column: int) -> CellRange:
        return cls(row, column, row, column)


@dataclass
class SheetMetadata:
    hidden_rows: list[range] = field(default_factory=list)  # 0-based indices
    merged_ranges: list[CellRange] = field(default_factory=list)
    corrections: list[tuple[CellRange, Any]] = field(default_factory=list)  # these values replace calamine's
