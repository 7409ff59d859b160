"""Checks that predicted and actual labels use one encoding. Otherwise every record would count as an error."""

from steelyard.data.columns import parse_numeric_label
from steelyard.data.table import Block, ColumnRequest
from steelyard.errors import InputError
from steelyard.i18n import _, format_list
from steelyard.objective.bound_objective import BoundObjective
from steelyard.scoring.classes import match_label


def check_label_encoding(actual_column: str, predicted_column: str, block: Block) -> None:
    """Reject a predicted label that differs from the actual ones in case, whitespace or type.

    Any other label that is absent from `actual_column` is valid: its class may not occur in this block.
    """
    actual = block.labels[actual_column].get_observed_levels()
    predicted = block.labels[predicted_column].get_observed_levels()
    normalized_actual = {label.strip().casefold() for label in actual}
    actual_numbers = [value for label in actual if (value := parse_numeric_label(label)) is not None]
    is_actual_numeric = len(actual_numbers) == len(actual)
    is_actual_integral = all(value.is_integer() for value in actual_numbers)
    is_predicted_text = len(predicted) > 1 and all(parse_numeric_label(label) is None for label in predicted)
    for label in sorted(predicted - actual):
        value = parse_numeric_label(label)
        if value is None:
            is_mismatch = label.strip().casefold() in normalized_actual or (is_actual_numeric and is_predicted_text)
        else:
            is_mismatch = not actual_numbers or (is_actual_integral and not value.is_integer())
        if is_mismatch:
            raise _build_mismatch_error(actual_column, predicted_column, label, actual)


def find_predicted_positive(
    positive: str, actual_column: str, predicted_column: str, bound_objective: BoundObjective
) -> str:
    """Return the label that `predicted_column` uses for the positive class."""

    def collect_labels(block: Block) -> tuple[set[str], set[str]]:
        check_label_encoding(actual_column, predicted_column, block)
        return block.labels[actual_column].get_observed_levels(), block.labels[predicted_column].get_observed_levels()

    dataset = bound_objective.open_dataset(ColumnRequest(labels=(actual_column, predicted_column)))
    actual, predicted = dataset.without_digest().map_reduce(collect_labels)
    if len(actual) > 1 and not any(match_label(label, actual) for label in predicted):
        raise _build_mismatch_error(actual_column, predicted_column, min(predicted), actual)
    return match_label(positive, predicted) or positive


def _build_mismatch_error(actual_column: str, predicted_column: str, label: str, actual: set[str]) -> InputError:
    return InputError(
        _(
            "{name} predicts the label {label}, but the labels of {column} are {labels}. Spell them alike or, for a "
            "probability, give the loss positive= and threshold=.",
            name=predicted_column,
            label=repr(label),
            column=actual_column,
            labels=format_list(sorted(actual)),
        )
    )
