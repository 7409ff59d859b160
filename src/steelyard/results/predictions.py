"""The result of the `predict` command."""

from typing import Any, ClassVar

from steelyard.results.result import BaseResult


class Predictions(BaseResult):
    """A table of predictions from a fit or a threshold rule, as made by the `predict` command.

    Attributes
    ----------
    model : str
        The model's text.
    unit : str or None
        The unit of the predictions.
    level : float or None
        The confidence level of the intervals. A threshold rule has none.
    n : int
        The number of predictions.
    columns : list of str
        The column names.
    rows : list of lists
        Every row, or only the first ten if the table was written to a file.
    notes : list of str
        Remarks on the intervals and the output file.

    Examples
    --------
    >>> import steelyard as sy
    >>> from pathlib import Path
    >>> sy.fit({"x": [0, 1, 2], "y": [1, 2, 2]}, "y ~ x").save("fit.json")
    >>> _ = Path("new.csv").write_text("x\\n3\\n4\\n")
    >>> _ = Path("task.toml").write_text('command = "predict"\\nfit = "fit.json"\\ndata = "new.csv"')
    >>> result = sy.run("task.toml")
    >>> result.n, "predicted" in result.columns
    (2, True)
    """

    kind = "predictions"
    _operations: ClassVar = {"describe": "steelyard.reporting.predictions:describe_predictions"}

    model: str
    unit: str | None
    level: float | None
    n: int
    columns: list[str]
    rows: list[list[Any]]
    notes: list[str]
