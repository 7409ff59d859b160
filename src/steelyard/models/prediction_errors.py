"""The errors for rows that a fit cannot predict. Each names the first row that its mask selects."""

from collections.abc import Iterable

from steelyard.data.table import Array, Block, Labels
from steelyard.errors import InputError
from steelyard.i18n import _, format_list


def build_unseen_level_error(
    block: Block, is_unseen: Array, column: str, labels: Labels, known_levels: Iterable[str]
) -> InputError:
    return InputError(
        _(
            "Row {row} has the category {label} in {name}, which the fit never saw, so it has no "
            "prediction. The fit knows: {known}. Leave out or merge such categories, or fit the term with a penalty "
            "such as ridge(0.01).",
            row=block.format_row(is_unseen.argmax()),
            label=labels[is_unseen].to_strings()[0],
            name=column,
            known=format_list(f"({level})" if ", " in level else level for level in known_levels),
        )
    )


def build_inestimable_error(block: Block, is_inestimable: Array, dependent_names: Iterable[str]) -> InputError:
    return InputError(
        _(
            "The fit leaves row {row} undetermined: its columns were dependent in the data that was "
            "fitted, and this row does not follow that pattern. Fit again without one of: {names}.",
            row=block.format_row(is_inestimable.argmax()),
            names=format_list(dependent_names),
        )
    )
