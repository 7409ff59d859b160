"""The base classes of all results, and the decorator for public functions."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import wraps
from typing import Any, ClassVar, Self, cast

import numpy as np
lazy import polars as pl

from steelyard.errors import InputError
from steelyard.i18n import LANGUAGES, Message, _, get_language, use_language
from steelyard.objective.losses.registry import read_loss
from steelyard.objective.losses.sample_metrics import SampleMetric
from steelyard.options import DataOptions, check_keywords
from steelyard.results.fingerprint import Fingerprint
from steelyard.results.record import Record, to_json_types
from steelyard.results.registry import register_result_class, resolve_operation
from steelyard.results.statement import ObjectiveStatement, Provenance
from steelyard.validation import check_choice, convert_argument
lazy from steelyard.data.writing import write_atomically, write_table

FORMAT_VERSION = 1


def public_api[**Parameters, Return](function: Callable[Parameters, Return]) -> Callable[Parameters, Return]:
    """Decorate a public function: check and convert its arguments, and apply `lang=` to its errors and its result.

    NumPy's floating-point warnings are suppressed, since non-finite values are checked explicitly.
    """

    positional_names = function.__code__.co_varnames[: function.__code__.co_argcount]

    @np.errstate(all="ignore")
    def call_function(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Return:
        check_keywords(function, kwargs)
        converted_args: Any = (
            *map(convert_argument, positional_names, args, strict=False),
            *args[len(positional_names) :],
        )
        converted_kwargs: Any = {name: convert_argument(name, value) for name, value in kwargs.items()}
        return function(*converted_args, **converted_kwargs)

    @wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Return:
        lang: Any = kwargs.get("lang")
        if lang is None and args and isinstance(args[0], BaseResult):
            lang = args[0].__dict__.get("_lang")  # a call on a result inherits its language
        if lang is None:
            return call_function(args, kwargs)
        check_choice("lang", lang, LANGUAGES)
        try:
            with use_language(lang):
                result = call_function(args, kwargs)
        except InputError as error:
            error.lang = lang
            raise
        if isinstance(result, BaseResult):
            result.__dict__["_lang"] = lang
        return result

    return wrapper


class BaseResult(Record):
    """The base class of every result: an immutable record that can be printed, saved and plotted.

    Attributes
    ----------
    kind : str
        The name of the result type in a saved file.

    Examples
    --------
    >>> import steelyard as sy
    >>> result = sy.score({"y": [1, 2], "p": [1, 4]}, "y", "p")
    >>> result.kind, result.value, result["value"]
    ('score', 2.0, 2.0)
    """

    kind: ClassVar[str]
    # Operation name to function reference; see `registry`. A subclass's table extends those of its bases.
    _operations: ClassVar[Mapping[str, str]] = {
        "figures": "steelyard.reporting.output:build_no_figures",
        "to_text": "steelyard.reporting.output:render_result_text",
        "to_notebook": "steelyard.reporting.output:render_result_fragment",
        "to_html": "steelyard.reporting.output:render_result_page",
        "plot": "steelyard.reporting.output:build_result_plots",
    }

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        operations: dict[str, str] = {}
        for base in reversed(cls.__mro__):
            operations.update(vars(base).get("_operations", {}))
        cls._operations = operations
        if "kind" in vars(cls):
            register_result_class(cls.kind, cls)

    @property
    def answered(self) -> bool:
        """False if the problem has no solution, which the command line reports with exit status 1."""
        return True

    @property
    def checks_passed(self) -> bool | None:
        """Whether the checks that the call stated, such as `tolerance`, passed. None if it stated none."""
        return None

    def to_dict(self) -> dict[str, Any]:
        """Convert the result to its saved form.

        Returns
        -------
        dict
            The keys `format`, `kind` and `wording`, and every field, in strict JSON types.

        Examples
        --------
        >>> import steelyard as sy
        >>> saved = sy.score({"y": [1, 2], "p": [1, 4]}, "y", "p").to_dict()
        >>> saved["format"], saved["kind"], saved["value"]
        (1, 'score', 2.0)
        """
        messages: dict[str, Message] = {}
        content = to_json_types(self, messages)
        wording = [encode_message(message) for message in messages.values()]
        return {"format": FORMAT_VERSION, "kind": self.kind, **content, "wording": wording}

    def to_json(self) -> str:
        """Serialize the result as JSON.

        Returns
        -------
        str
            The content of `to_dict`, indented.

        Examples
        --------
        >>> import json
        >>> import steelyard as sy
        >>> json.loads(sy.score({"y": [1, 2], "p": [1, 4]}, "y", "p").to_json())["value"]
        2.0
        """
        return json.dumps(self.to_dict(), ensure_ascii=False, allow_nan=False, indent=2)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result to a JSON file, atomically.

        Parameters
        ----------
        path : str or path-like
            The output file. It must not be one of the result's input files.

        Examples
        --------
        >>> import tempfile
        >>> import steelyard as sy
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     sy.score({"y": [1, 2], "p": [1, 4]}, "y", "p").save(f"{directory}/score.json")
        ...     sy.load(f"{directory}/score.json").value
        2.0
        """
        with write_atomically(path, inputs=self._input_paths) as temporary_path:
            temporary_path.write_text(self.to_json() + "\n", encoding="utf-8", errors="backslashreplace")

    def to_text(self, lang: str | None = None, width: int | None = None, verbose: bool = False) -> str:
        """Render the result as plain text, as `print` does.

        Parameters
        ----------
        lang : {"en", "zh"}, optional
            The language. The default is that of the call that made the result, or else the locale's.
        width : int, optional
            The width, in terminal columns, at which sentences wrap. Tables never wrap.
        verbose : bool, default False
            Whether to add the details, and up to 500 rows of each table.

        Returns
        -------
        str

        Examples
        --------
        >>> import steelyard as sy
        >>> sy.score({"y": [1, 2], "p": [1, 4]}, "y", "p").to_text("en").splitlines()[0]
        'These predictions of y score 2.'
        """
        return cast("str", self._dispatch("to_text", self._resolve_language(lang), width, verbose))

    @public_api
    def to_html(self, path: str | os.PathLike[str] | None = None, lang: str | None = None) -> str | None:
        """Render the report as one self-contained HTML page.

        Parameters
        ----------
        path : str or path-like, optional
            The output file.
        lang : {"en", "zh"}, optional
            The language, with the same default as in `to_text`.

        Returns
        -------
        str or None
            The page if `path` is None, and otherwise None.

        Examples
        --------
        >>> import steelyard as sy
        >>> "<svg" in sy.score({"y": [1, 2], "p": [1, 4]}, "y", "p").to_html()
        True
        """
        if path is None:
            return cast("str", self._dispatch("to_html", self._resolve_language(lang)))
        with write_atomically(path, inputs=self._input_paths) as temporary_path:
            page = self._dispatch("to_html", self._resolve_language(lang))
            temporary_path.write_text(page, encoding="utf-8", errors="replace")
        return None

    @public_api
    def plot(self, path: str | os.PathLike[str] | None = None, lang: str | None = None) -> Mapping[str, Any]:
        """Build the report's charts, and optionally save them as one image.

        Parameters
        ----------
        path : str or path-like, optional
            The output file, with the suffix `.png` or `.svg`.
        lang : {"en", "zh"}, optional
            The language, with the same default as in `to_text`.

        Returns
        -------
        Mapping of str to altair.LayerChart
            The charts by name. A notebook displays all of them.

        Examples
        --------
        >>> import steelyard as sy
        >>> list(sy.score({"y": [1, 2], "p": [1, 4]}, "y", "p").plot())
        ['data', 'residuals', 'records']
        """
        plots = self._dispatch("plot", self._resolve_language(lang))
        if path is not None:
            plots.save(path)
        return cast("Mapping[str, Any]", plots)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return cast("str", self._dispatch("to_notebook", self._resolve_language()))

    def _dispatch(self, operation: str, *args: Any, **kwargs: Any) -> Any:
        """Call the function registered for `operation`, with this result as its first argument."""
        return resolve_operation(self._operations[operation])(self, *args, **kwargs)

    def _is_consistent(self) -> bool:
        """Return whether the fields of a loaded result satisfy the invariants that its operations rely on."""
        return True

    def _describe(self) -> Any:
        """Return the `Document` specific to this kind, without the sections that all kinds share."""
        return self._dispatch("describe")

    def _build_figures(self) -> list[Any]:
        """Return the `Figure`s. Without attached data, only those that the saved fields allow."""
        return cast("list[Any]", self._dispatch("figures"))

    def _resolve_language(self, lang: str | None = None) -> str:
        """Return `lang`, or else the language of the call that made this result, or else the current language."""
        lang = lang or self.__dict__.get("_lang") or get_language()
        check_choice("lang", lang, LANGUAGES)
        return lang

    @property
    def _input_paths(self) -> tuple[str, ...]:
        """The paths of the input files, which no output may overwrite."""
        return tuple(self.__dict__.get("_paths", ()))

    def _add_input_paths(self, *paths: str) -> Self:
        """Record further input files, in place."""
        self.__dict__["_paths"] = tuple(dict.fromkeys((*self._input_paths, *paths)))
        return self


def combine_checks(results: Iterable[BaseResult]) -> bool | None:
    """Return whether all of `results` passed their checks, or None if none has a check."""
    outcomes = {result.checks_passed for result in results} - {None}
    return all(outcomes) if outcomes else None


def encode_message(value: Any) -> Any:
    """Encode a message as its template and values, so that a loaded result can be translated."""
    if not isinstance(value, Message):
        return str(value)
    return {"template": value.template, "values": {key: encode_message(item) for key, item in value.values.items()}}


class ObjectiveResult(BaseResult):
    """A result computed from a set of records under an objective."""

    objective: ObjectiveStatement
    unit: str | None
    n: int
    dropped: int
    data: Provenance
    fingerprint: Fingerprint
    reading: list[str]  # notes on what the reader skipped or interpreted in the file
    scope: str

    def _attach_source(self, source: Any, input_paths: tuple[str, ...] = ()) -> Self:
        """Attach, in place, the state that later passes over the data need. It is neither saved nor pickled."""
        self.__dict__.update(_source=source, _paths=input_paths)
        return self

    @property
    def _has_data(self) -> bool:
        return self.__dict__.get("_source") is not None

    def _get_source(self) -> Any:
        """Return the attached state, or raise `InputError` if there is none."""
        if not self._has_data:
            raise InputError(
                _("This operation needs the data, which is not saved with a result. Use sy.load(path, data).")
            )
        return self.__dict__["_source"]

    def _attach_data(self, data: Any, options: DataOptions, weights: Any = None) -> Self:
        """Attach `data` to a loaded result, after checking its digest."""
        if "attach_data" not in self._operations:
            raise InputError(
                _("A result of kind {kind} does not use data. Load it with sy.load(path).", kind=self.kind)
            )
        return cast("Self", self._dispatch("attach_data", data, options, weights))


class LedgerResult(ObjectiveResult):
    """A result whose value aggregates per-record losses, which its ledger lists."""

    _operations: ClassVar = {
        "scorer": "steelyard.scoring.ledger:get_attached_scorer",
        "ledger_frames": "steelyard.scoring.ledger:iter_ledger_frames",
    }

    @property
    def _is_exact(self) -> bool:
        """Whether the result was computed with `exact=True`."""
        return getattr(self, "exact", None) is not None

    @property
    def ledger(self) -> pl.DataFrame:
        """A table with one row per record of positive weight, computed on each access.

        The contributions sum to the value, before any square root. Under `max` the value is the largest of them.
        With `exact=True`, the columns `exact_predicted` to `exact_contribution` hold the fractions, as text.

        Examples
        --------
        >>> import steelyard as sy
        >>> sy.score({"y": [1, 2], "p": [1, 4]}, "y", "p").ledger["contribution"].to_list()
        [0.0, 2.0]
        """
        return pl.concat(list(self._iter_ledger_frames()))

    def write_ledger(self, path: str | os.PathLike[str]) -> None:
        """Stream the ledger to a file, one block at a time.

        Parameters
        ----------
        path : str or path-like
            The output file: CSV, Parquet or xlsx, according to its suffix.

        Examples
        --------
        >>> import tempfile
        >>> import steelyard as sy
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     sy.score({"y": [1, 2], "p": [1, 4]}, "y", "p").write_ledger(f"{directory}/ledger.csv")
        ...     sy.inspect(f"{directory}/ledger.csv").n
        2
        """
        write_table(self._iter_ledger_frames(), path, inputs=self._input_paths, row_count=self.n)

    def _iter_ledger_frames(self) -> Iterator[pl.DataFrame]:
        """Yield the ledger of each block."""
        if isinstance(metric := read_loss(self.objective.loss), SampleMetric):
            raise InputError(metric.describe_unavailable(_("the ledger")))
        return cast("Iterator[pl.DataFrame]", self._dispatch("ledger_frames"))
