"""Input generators for fuzz.py, which extend those of the test suite.

Each takes a random generator, and returns a description of one input and a function that runs it. Files are
written to the working directory.
"""

import copy
import csv
import io
import json
import re
import sys
import tomllib
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np

import steelyard as sy
from steelyard.api.commands import COMMANDS
from steelyard.data.readers import jsonl
from steelyard.data.readers.text import delimited
from steelyard.expressions.constraints import read_constraints
from steelyard.expressions.parser import parse_expression
from steelyard.expressions.printer import format_expression
from steelyard.models.model import read_model
from steelyard.objective.bound_objective import BoundObjective

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import test_saved_fuzz as saved_fuzz
from data import test_fuzz as file_fuzz
from data.workbook_writers import Sheet, write_xls
from expressions import test_fuzz as expression_fuzz

# Expressions

REPEATED_FRAGMENTS = ["({})", "-{}", "{}+x", "{}**2", "2**{}", "exp({})", "{}*(x+t)", "{}:g", "not {}", "{}<1", "1/{}"]
LOSS_TEMPLATES = ["huber({})", "log(base={})", "cost({}, 1)", "quantile({})", "predicted*{}", "{}"]
MODEL_TEMPLATES = ["y = {}", "y = a*({}) + b", "y ~ {}", "y ~ x + {}", "{} ~ t", "{} = a*x"]


def generate_expression_text(rng):
    text = expression_fuzz.generate_expression(rng, rng.choice([0, 1, 1, 2, 2, 3, 5]))
    if rng.random() < 0.05:
        fragment = rng.choice(REPEATED_FRAGMENTS)
        for _ in range(rng.choice([3, 10, 30, 90, 2000])):
            text = fragment.format(text)
    return expression_fuzz.insert_typos(rng, text)


def generate_expression_input(rng):
    data = expression_fuzz.DATA
    text, units, exact = generate_expression_text(rng), expression_fuzz.generate_units(rng), rng.random() < 0.3
    model, loss = rng.choice(MODEL_TEMPLATES).format(text), rng.choice(LOSS_TEMPLATES).format(text)
    constraint = rng.choice(["{}", "{} >= 0", "a*({}) == 1", "0 <= x <= {}"]).format(text)
    unit = expression_fuzz.insert_typos(rng, rng.choice(expression_fuzz.UNITS) + rng.choice(["", f"**{text}", "/s"]))

    def check_printer():
        printed = format_expression(parse_expression(text))
        assert format_expression(parse_expression(printed)) == printed

    def parse_model():
        with np.errstate(all="ignore"):
            read_model(model, BoundObjective(data, sy.Objective(units=units), {}), None, ())

    def score(actual="y", predicted="x", by=None, units=units, **objective):
        sy.score(data, actual, predicted, sy.Objective(units=units, **objective), by=by, exact=exact).to_json()

    uses = [
        (text, check_printer),
        (model, parse_model),
        (model, lambda: sy.fit(data, model, sy.Objective(units=units), exact=exact).to_text()),
        (constraint, lambda: read_constraints([constraint], ["a", "b", "x", "t", "X[0]", "X[1]", "g[b]"])),
        (constraint, lambda: sy.fit(data, "y = a*x + b", sy.Objective(units=units), subject_to=[constraint])),
        (text, lambda: score(predicted=text)),
        (text, lambda: score(actual=text)),
        (text, lambda: score(weights=text)),
        (text, lambda: score(by=text)),
        (loss, lambda: score(loss=loss)),
        (unit, lambda: score(units={"y": unit, "x": "cm"})),
    ]
    index = rng.randrange(len(uses))
    argument, execute = uses[index]
    return {"use": index, "units": units, "exact": exact, "text": argument}, execute


# Task files

TASK_DATA = "id,x,y,g,hit,p\n" + "".join(
    f"{row},{row + 1},{row + row * 7 % 5 + 1},{'ab'[row % 2]},{row * 5 % 3 % 2},0.125\n" for row in range(8)
)
VALID_TASKS = [
    {"command": "fit", "data": "data.csv", "model": "y = a*x + b", "subject_to": ["a >= 0"], "save": "out.json"},
    {"command": "fit", "data": "data.csv", "model": "y ~ x + g", "objective": {"weights": "x", "units": {"y": "cm"}}},
    {"command": "fit", "data": "data.csv", "model": "y ~ x", "by": "g"},
    {"command": "score", "data": "data.csv", "actual": "y", "predicted": "fit.json", "ledger": "out.csv"},
    {"command": "score", "data": "data.csv", "actual": "hit", "predicted": "p", "objective": {"loss": "log"}},
    {"command": "compare", "data": "data.csv", "actual": "y", "candidates": {"A": "x", "B": "x + 2"}},
    {"command": "risk", "data": "data.csv", "actual": "y", "candidates": ["x", "x + 2"], "independent": True},
    {"command": "records-needed", "tolerance": 0.1, "variance": 1},
    {"command": "simulate", "data": "data.csv", "actual": "y", "predicted": "x", "sizes": [5], "probability": "p"},
    {"command": "predict", "fit": "fit.json", "data": "data.csv"},
    {"command": "invert", "fit": "fit.json", "data": "data.csv"},
    {"command": "verify", "fit": "fit.json", "data": "data.csv"},
    {"command": "inspect", "data": "data.csv"},
    {"command": "diff", "first": "fit.json", "second": "fit.json"},
]
TASK_VALUES = [
    *(True, False, 0, 1, 2, 3, -1, 0.5, 0.999999999, 1e308, 1e-320, 2**63, 10**400, float("inf"), float("nan")),
    *("", " ", "x", "y", "g", "id", "p", "a", "A", "cm", "absolute", "x > 3", "y ~ x", "y = a*x + b", "1/0", "２", "²"),
    *("a=1", "a=1,b=2", "x=cm", "0,1", "1,0", "1-3", "nan,inf", "a: p, b: 1-p", "wait: A=1, B=2", "g=a: 0.5, b: 0.5"),
    *("data.csv", "data.csv:x", "fit.json", "task.toml", "*.csv", "[", ".", "absent/out.csv", "out.xlsx", "out.html"),
    *("\0", "\n", "{0}", "%s", "中文", "x" * 300, "9" * 5000),
]
TOML_TOKENS = [*"[]{}=,.\"'#\n \0", "[objective]\n", "[[a]]\n", '"""', "1979-05-27", "07:32:00", "0x7f", "\ufeff"]
# Text that could name a location outside the working directory: a parent, root or home directory, a URL or stdin.
_EXTERNAL_LOCATION = re.compile(r"\.\.|(?<![\w)])/|~(?! \w)|\\|^\s*-\s*$|scheduler")


def generate_task_value(rng, depth=2):
    draw = rng.random()
    if depth and draw < 0.12:
        return [generate_task_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if depth and draw < 0.24:
        keys = rng.sample(["x", "y", "g", "a", "b", "A", "B", ""], rng.randrange(3))
        return {key: generate_task_value(rng, depth - 1) for key in keys}
    return expression_fuzz.generate_expression(rng, 1) if draw > 0.9 else rng.choice(TASK_VALUES)


def format_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {format_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(format_toml, value)) + "]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def is_confined(task_text):
    """Return whether no key or value of the task can name a location outside the working directory."""
    try:
        content = tomllib.loads(task_text.removeprefix("\ufeff"))
    except ValueError:
        return True
    return not any(
        isinstance(item, str) and _EXTERNAL_LOCATION.search(item)
        for container, key in saved_fuzz.iter_locations(content)
        for item in (key, container[key])
    )


def generate_task_text(rng):
    task = copy.deepcopy(rng.choice(VALID_TASKS))
    parameters = COMMANDS[task["command"]].parameters
    for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 3])):
        key = rng.choice([*parameters, *task, "format", "objective"])
        parameter = parameters.get(key)
        if key in task and rng.random() < 0.1:
            del task[key]
        elif parameter and parameter.option.choices and rng.random() < 0.8:
            task[key] = rng.choice(list(parameter.option.choices))
        elif parameter and parameter.value_type is not str and rng.random() < 0.8:
            task[key] = rng.choice([value for value in TASK_VALUES if type(value) in (parameter.value_type, int)])
        else:
            task[key] = generate_task_value(rng)
    text = "".join(f"{key} = {format_toml(value)}\n" for key, value in task.items())
    while rng.random() < 0.15:
        index = rng.randint(0, len(text))
        text = text[:index] + rng.choice(["", *TOML_TOKENS]) + text[index + rng.randint(0, 3) :]
    return text


@cache
def build_saved_fit():
    return sy.fit(saved_fuzz.DATA, "y ~ x").to_json()


def generate_task_input(rng):
    while not is_confined(text := generate_task_text(rng)):
        pass

    def run_task():
        for path in Path().iterdir():
            path.unlink()
        Path("data.csv").write_text(TASK_DATA)
        Path("fit.json").write_text(build_saved_fit())
        Path("task.toml").write_text(text, encoding="utf-8")
        result = sy.run("task.toml")
        result.to_text()
        result.to_json()
        assert Path("task.toml").read_text(encoding="utf-8") == text, "The task file was overwritten."

    return text, run_task


# Saved results


@cache
def build_saved_result(name):
    return saved_fuzz.RESULT_FACTORIES[name]().to_json()


def generate_saved_input(rng):
    name = rng.choice(list(saved_fuzz.RESULT_FACTORIES))
    text, location = saved_fuzz.mutate_json(rng, build_saved_result(name))
    locations = [location]
    with suppress(KeyError):  # a mutation removed `wording`
        while rng.random() < 0.25:
            text, location = saved_fuzz.mutate_json(rng, text)
            locations.append(location)

    def use_result():
        path = Path("saved.json")
        path.write_text(text)
        for operation in saved_fuzz.iter_operations(sy.load(path), path):
            with suppress(sy.InputError):
                operation()

    return (name, locations), use_result


# Layout and cells

CELL_TEMPLATES = [
    *("#", "#.#", "-#,##", "#,###.#", "#.###,#", "# ###", "#'###", "#e-#", "#E###", "#/#", "##%", "#,#‰", "$#.#0"),
    *("($#)", "# €", "(#)", "<0.#", "# mg", "#万", "0##", "#.#0", "true", "inf", "S#", "样品#", "NA", "", "#DIV/0!"),
    *("20##-0#-1#", "1#/0#/20##", "0#.0#.##", "20##年#月#日", "# Mar 20##", "0#/20##", "####-12-31T2#:5#:0#.###+0#:00"),
    *("#/#/20## #:0# PM", "##:0#:1#", "-#:00:00.#", "# days 0#:00:00", "#:1#", "#" * 20, "#" * 400, "#" * 5000),
]
ROW_LABELS = [
    "Total",
    "Subtotal",
    "合计",
    "Mean",
    "SD",
    "Sum",
    "n",
    "Time",
    "",
    "END",
    "# note",
    "-----",
    "Source: lab",
]


def generate_cell(rng, template):
    return re.sub("#(?![A-Z])", lambda match: rng.choice("0123456789"), template)


def mutate_cell(rng, cell):
    index = rng.randint(0, len(cell))
    inserted = rng.choice([*file_fuzz.TOKENS, *"0123456789eE+T", ""]) * rng.choice([1] * 20 + [2, 20])
    return cell[:index] + inserted + cell[index + rng.choice([0, 0, 1, 3]) :]


def format_delimited(rng, rows):
    text = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL] * 4 + [csv.QUOTE_ALL])
    line_end = rng.choice(["\n", "\n", "\r\n", "\r"])
    csv.writer(text, delimiter=rng.choice(",,;;\t| "), quoting=quoting, lineterminator=line_end).writerows(rows)
    return text.getvalue().encode(rng.choice(["utf-8"] * 6 + ["utf-8-sig", "utf-16", "gb18030"]))


def format_workbook(rows):
    def convert_cell(cell):
        return float(cell) if re.fullmatch(r"-?[0-9]{1,9}(\.[0-9]+)?", cell) else cell[:1000] or None

    return write_xls(Path("table"), Sheet([list(map(convert_cell, row)) for row in rows])).read_bytes()


def build_file_input(rng, content):
    """Read `content` with random options, through the code path of either a small or a large file."""
    options = rng.choice(file_fuzz.OPTIONS) | rng.choice([{}] * 9 + [{"na_values": ["0", "-"]}])
    is_large = rng.random() < 0.4

    def read_file():
        path = Path("table")
        path.write_bytes(content)
        max_in_memory_bytes = 0 if is_large else delimited.MAX_IN_MEMORY_BYTES
        with (
            patch.multiple(delimited, MAX_IN_MEMORY_BYTES=max_in_memory_bytes, SPAN_BYTES=1500, MIN_EDGE_BYTES=100),
            patch.object(jsonl, "SPAN_BYTES", 1500),
        ):
            file_fuzz.read_in_every_mode(path, options)
            sy.inspect(path, **options).to_text()

    return {"options": options, "is_large": is_large, "content": content}, read_file


def generate_layout_input(rng):
    if rng.random() < 0.2:
        return build_file_input(rng, rng.choice([file_fuzz.generate_delimited, file_fuzz.generate_random_tokens])(rng))
    column_count = rng.choice([1, 2, 3, 3, 4, 7])
    templates = rng.choices(["#", "##.#", "#", "S#", "20##-0#-1#", "#:1#:00"], k=column_count)
    header = [rng.choice([f"c{index}"] * 6 + ["", "y", "2024", "Total"]) for index in range(column_count)]
    record_count = rng.choice([0, 1, 2, 3, 5, 12, 12, 60, 400])
    rows = [header, *([generate_cell(rng, template) for template in templates] for _ in range(record_count))]

    def generate_summary_row(preceding_rows):
        divisor = rng.choice([1, len(preceding_rows) or 1])
        sums = [0.0] * column_count
        for row in preceding_rows:
            for index, cell in enumerate(row[:column_count]):
                with suppress(ValueError):
                    sums[index] += float(cell)
        return [rng.choice(ROW_LABELS), *(f"{total / divisor:g}" for total in sums[1:])]

    for _ in range(rng.choice([0, 1, 2, 3, 6])):
        index = rng.choice([0, 1, len(rows), len(rows), rng.randint(0, len(rows))])
        width = rng.choice([1, 2, column_count - 1, column_count, column_count, column_count + 1])
        inserted_rows = [
            [],
            header,
            [rng.choice(ROW_LABELS)] + [""] * rng.choice([0, width]),
            [rng.choice(["", "mg/L", "(s)", "0:00:30", "---"])] * width,
            [rng.choice(file_fuzz.TOKENS) for _ in range(width)],
            [generate_cell(rng, rng.choice(["", "#", "1e308", "S#"])) for _ in range(width)],
            generate_summary_row(rows[1:index]),
        ]
        rows[index:index] = [rng.choice(inserted_rows)] * rng.choice([1] * 12 + [2, 3, 40, 310])
    if rng.random() < 0.2:
        return build_file_input(rng, format_workbook(rows))
    content = format_delimited(rng, rows)
    return build_file_input(rng, file_fuzz.mutate_bytes(content, rng) if rng.random() < 0.25 else content)


def generate_cell_input(rng):
    template = rng.choice(CELL_TEMPLATES)
    cells = [generate_cell(rng, template) for _ in range(rng.choice([1, 2, 5, 5, 150 if len(template) < 99 else 3]))]
    for _ in range(rng.choice([0, 1, 1, 2, 4])):
        index = rng.randrange(len(cells))
        is_replaced = rng.random() < 0.3
        cells[index] = generate_cell(rng, rng.choice(CELL_TEMPLATES)) if is_replaced else mutate_cell(rng, cells[index])
    rows = [["x", "y"], *([str(index), cell] for index, cell in enumerate(cells))]
    container = rng.choice(["text", "text", "text", "json", "workbook", "memory"])
    if container == "memory":
        return cells, lambda: (sy.inspect({"y": cells}).to_text(), sy.score({"y": cells}, "y", "0", exact=True))
    if container == "json":
        return build_file_input(rng, "\n".join(json.dumps({"x": x, "y": y}) for x, y in rows[1:]).encode())
    return build_file_input(rng, format_workbook(rows) if container == "workbook" else format_delimited(rng, rows))


TARGETS = {
    "expressions": generate_expression_input,
    "tasks": generate_task_input,
    "saved": generate_saved_input,
    "layout": generate_layout_input,
    "cells": generate_cell_input,
}
