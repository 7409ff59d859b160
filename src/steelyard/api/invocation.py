"""Run a command: parse its values, check its output paths, call its function and write its outputs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from steelyard.api.commands import Command
from steelyard.api.parameters import OBJECTIVE_PARAMETERS
from steelyard.api.syntax import ValueParser
from steelyard.errors import InputError
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list
from steelyard.objective.objective import Objective
lazy from steelyard.data.writing import check_output, check_table_output
lazy from steelyard.reporting.images import check_image_suffix

_OUTPUT_PATH_KEYS = ("save", "ledger", "output", "report", "plot")


def build_objectives(arguments: Mapping[str, Any]) -> list[Objective]:
    """Build one objective for each loss in the parsed `arguments`."""
    names = [parameter.name for parameter in OBJECTIVE_PARAMETERS]
    shared = {name: arguments[name] for name in names if name in arguments}
    return [Objective(loss, **shared) for loss in shared.pop("loss", ["squared"])]


class Invocation(FrozenDataclass):
    """A command with its parsed arguments, by parameter name. Options that were not given are absent."""

    command: Command
    arguments: Mapping[str, Any]
    input_paths: tuple[str, ...]  # no output may overwrite these

    @classmethod
    def parse_values(
        cls, command: Command, values: Mapping[str, Any], resolve_path: Callable[[str], str] = str
    ) -> Self:
        values = command.prepare_values(values)
        model_outcome = values.get("actual", "") if command.accepts_model_candidates else None
        parser = ValueParser(resolve_path, has_model="model" in values, model_outcome=model_outcome)
        parsed = {name: parser.parse_value(command.parameters[name], value) for name, value in values.items()}
        arguments = {name: value for name, value in parsed.items() if value is not None}
        input_paths = [path for name, paths in parser.paths.items() if name not in _OUTPUT_PATH_KEYS for path in paths]
        return cls(command, arguments, tuple(input_paths))

    def override(self, arguments: Mapping[str, Any], input_paths: Iterable[str] = ()) -> Self:
        """Return a copy with additional or replaced `arguments`, and additional `input_paths`."""
        return replace(self, arguments={**self.arguments, **arguments}, input_paths=(*self.input_paths, *input_paths))

    def call_function(self) -> Any:
        self._check_output_paths()
        command = self.command
        excluded = {parameter.name for parameter in (*command.outputs, *OBJECTIVE_PARAMETERS)}
        keywords = dict.fromkeys(command.optional_arguments)
        keywords |= {name: value for name, value in self.arguments.items() if name not in excluded}
        if "loss" not in command.parameters:
            return command.get_function()(**keywords)
        objectives = build_objectives(self.arguments)
        if len(objectives) == 1:
            return command.get_function()(objective=objectives[0], **keywords)
        if command.call_with_objectives is None:
            raise InputError(_("This command takes one --loss, not {count}.", count=len(objectives)))
        return command.call_with_objectives(objective=objectives, **keywords)

    def _check_output_paths(self) -> None:
        """Fail before any computation, and before any output is written."""
        paths = {name: self.arguments[name] for name in _OUTPUT_PATH_KEYS if self.arguments.get(name)}
        resolved = [check_output(path, inputs=self.input_paths) for path in paths.values()]
        for name in paths.keys() & {"ledger", "output"}:
            check_table_output(paths[name])
        if "plot" in paths:
            check_image_suffix(paths["plot"])
        if len(set(resolved)) < len(resolved):
            raise InputError(
                _(
                    "Two output options have the same path: {paths}. Give each a different one.",
                    paths=format_list(f"--{name} {path}" for name, path in paths.items()),
                )
            )

    def write_outputs(self, result: Any) -> list[str]:
        """Write the requested files. Return the paths that were skipped because `result` has no answer."""
        paths = {parameter.name: self.arguments.get(parameter.name) for parameter in self.command.outputs}
        lang = self.arguments.get("lang")
        skipped_paths = []
        for name in ("ledger", "plot"):
            if paths.get(name) and not result.answered:
                skipped_paths.append(str(paths.pop(name)))
        if path := paths.get("output"):
            result.write_table(path)
        if path := paths.get("ledger"):
            if not hasattr(result, "write_ledger"):
                raise InputError(_("A result of kind {kind} has no ledger. Remove --ledger.", kind=result.kind))
            result.write_ledger(path)
        if path := paths.get("save"):
            result.save(path)
        if path := paths.get("report"):
            result.to_html(path, lang=lang)
        if path := paths.get("plot"):
            result.plot(path, lang=lang)
        return skipped_paths
