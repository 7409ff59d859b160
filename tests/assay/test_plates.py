"""Reading exports and layouts, errors in single wells and plates, and the outputs."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from python_calamine import CalamineWorkbook

import steelyard as sy
from steelyard.assay.names import parse_role

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = "od = a*conc + b"
LETTERS = "ABCDEFGHIJKLMNOP"
NOMINALS = [10, 20, 40, 80, 160, 320]
LAYOUT_CELLS = {f"{letter}1": f"STD {x}" for letter, x in zip(LETTERS, NOMINALS, strict=False)}
LAYOUT_CELLS |= {"G1": "Blank", "A2": "S1", "A3": "S1", "H12": "S2 1:10", "B2": "QC 30"}
CONTENTS = dict(zip(LAYOUT_CELLS, [*NOMINALS, 0, 49, 51, 100, 30], strict=True))
READINGS = {well: round(0.05 + x / 200, 4) for well, x in CONTENTS.items()}
LAYOUT_TABLE = {
    "Well": [f"{well[0]}{int(well[1:]):02}" for well in LAYOUT_CELLS],
    "Type": ["Standard"] * 6 + ["Blank", "Unknown", "Unknown", "Unknown", "QC"],
    "Sample ID": [None] * 7 + ["S1", "S1", "S2", None],
    "conc": [*NOMINALS, None, None, None, None, 30],
    "Dilution": [None] * 9 + ["1:10", None],
}


def build_grid(cells, corner="", height=8):
    numbers = range(1, height * 3 // 2 + 1)
    return [
        [corner, *numbers],
        *([letter, *(cells.get(f"{letter}{n}", "") for n in numbers)] for letter in LETTERS[:height]),
    ]


def write_rows(path, rows, delimiter=",", encoding="utf-8"):
    path.write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows), encoding)
    return path


def write_sheets(path, sheets):
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return path


def check_samples(result, groups=(None,)):
    expected = [(group, name, pytest.approx(x)) for group in groups for name, x in (("S1", 50), ("S2", 1000))]
    assert [(sample.group, sample.sample, sample.estimate) for sample in result.samples] == expected
    assert (result.excluded, [control.recovery for control in result.controls]) == (
        [],
        pytest.approx([100] * len(groups)),
    )


GRID = build_grid(READINGS)
REFERENCE_GRID = build_grid(dict.fromkeys(READINGS, 0.04))
INTERLEAVED = [["", *GRID[0]]]
for first, second in zip(GRID[1:], REFERENCE_GRID[1:], strict=True):
    INTERLEAVED += [["", *first, 450], ["", "", *second[1:], 570]]
SOFTMAX_BLOCK = [
    ["Plate:", "P1", 1.3, "PlateFormat", "Endpoint", "Absorbance", "Raw", "FALSE", 1, *[""] * 5, 2, "450 570", 1, 12],
    ["", "Temperature", *GRID[0][1:], "", *GRID[0][1:]],
    *(["", 24.5, *first[1:], "", *second[1:]] for first, second in zip(GRID[1:], REFERENCE_GRID[1:], strict=True)),
    [],
    *(["", "", *row[1:]] for row in GRID),
    ["~End"],
]
EXPORTS = {
    "titles": [
        ["Instrument", "Reader 200"],
        ["Date", "2026-01-05"],
        [],
        *build_grid(READINGS, "<>"),
        [],
        ["End", "10:15"],
    ],
    "indented": [["Results"], [], *(["", *row, "" if row is GRID[0] else 450] for row in GRID)],
    "no letters": [
        ["Plate:", "Plate1", "Endpoint"],
        ["", "Temperature", *GRID[0][1:]],
        *(["", 24.5, *row[1:]] for row in GRID[1:]),
        ["~End"],
    ],
    "no corner": [GRID[0][1:], *GRID[1:]],
    "subheading": [GRID[0], ["", *["OD"] * 12], *GRID[1:]],
    "384 wells": build_grid(READINGS, height=16),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_export_is_read_from_text_and_workbook(tmp_path, name):
    layout = write_rows(tmp_path / "layout.csv", build_grid(LAYOUT_CELLS))
    for path in (
        write_rows(tmp_path / "export.csv", EXPORTS[name]),
        write_rows(tmp_path / "export.txt", EXPORTS[name], "\t", "utf-16"),
        write_sheets(tmp_path / "export.xlsx", {"Notes": [["Operator", "A"]], "Data": EXPORTS[name]}),
    ):
        check_samples(sy.analyze_assay(path, MODEL, layout=layout))


def test_decimal_commas_are_read(tmp_path):
    rows = [[str(cell).replace(".", ",") for cell in row] for row in GRID]
    check_samples(sy.analyze_assay(write_rows(tmp_path / "export.csv", rows, ";"), MODEL, layout=LAYOUT_TABLE))


def test_grid_and_table_in_memory_are_read():
    values = np.array([[cell or np.nan for cell in row[1:]] for row in GRID[1:]])
    layout = [row[1:] for row in build_grid(LAYOUT_CELLS)[1:]]
    long_table = {"well": list(READINGS), "od": list(READINGS.values())}
    for data in (values, values.tolist(), pd.DataFrame(values, columns=range(1, 13)), long_table):
        check_samples(sy.analyze_assay(data, MODEL, layout=layout))
        check_samples(sy.analyze_assay(data, MODEL, layout=pd.DataFrame(LAYOUT_TABLE)))
    check_samples(sy.analyze_assay(np.array([values, 2 * values]), MODEL, layout=layout), "12")


def test_several_plates_are_named_by_title_sheet_or_file(tmp_path):
    doubled = build_grid({well: 2 * value for well, value in READINGS.items()})
    stacked = [["Plate ID: P7"], ["Plate Type", "96"], *GRID, [], ["Plate ID: P8"], ["Plate Type", "96"], *doubled]
    adjacent = [
        ["Plate P7", *[""] * 13, "Plate P8"],
        *([*left, "", *right] for left, right in zip(GRID, doubled, strict=True)),
    ]
    write_rows(tmp_path / "P7.txt", GRID)
    write_rows(tmp_path / "P8.txt", doubled)
    for data in (
        write_rows(tmp_path / "stacked.csv", stacked),
        write_rows(tmp_path / "adjacent.csv", adjacent),
        write_sheets(tmp_path / "sheets.xlsx", {"P7": GRID, "P8": doubled}),
        tmp_path / "P?.txt",
    ):
        check_samples(sy.analyze_assay(data, MODEL, layout=LAYOUT_TABLE), ["P7", "P8"])


def test_each_plate_has_its_own_layout(tmp_path):
    data = write_rows(tmp_path / "export.csv", [["Plate 1"], *GRID, ["Plate 2"], *GRID])
    layouts = [["Plate 2"], *build_grid(LAYOUT_CELLS | {"H12": "S9"}), ["Plate 1"], *build_grid(LAYOUT_CELLS)]
    result = sy.analyze_assay(data, MODEL, layout=write_rows(tmp_path / "layout.csv", layouts))
    assert [sample.sample for sample in result.samples] == ["S1", "S2", "S1", "S9"]


def test_layout_may_share_file_with_readings(tmp_path):
    grids = [
        row
        for name in list(LAYOUT_TABLE)[1:]
        for row in build_grid(
            {well: cell or "" for well, cell in zip(LAYOUT_CELLS, LAYOUT_TABLE[name], strict=True)}, name
        )
    ]
    check_samples(sy.analyze_assay(write_rows(tmp_path / "all.csv", [*GRID, *grids]), MODEL, role="Type"))
    table = [list(LAYOUT_TABLE), *zip(*LAYOUT_TABLE.values(), strict=True)]
    check_samples(sy.analyze_assay(write_sheets(tmp_path / "all.xlsx", {"Data": GRID, "Layout": table}), MODEL))


def test_interleaved_layout_gives_concentrations_and_dilutions(tmp_path):
    names = {well: f"STD{index}" for index, well in enumerate(LAYOUT_CELLS, 1) if index <= 6} | {"H12": "SPL1"}
    values = dict(zip(names, [*NOMINALS, 10], strict=True))
    rows = [GRID[0]]
    for first, second in zip(build_grid(names)[1:], build_grid(values)[1:], strict=True):
        rows += [[*first, "Well ID"], ["", *second[1:], "Conc/Dil"]]
    result = sy.analyze_assay(write_rows(tmp_path / "export.csv", [["Layout"], *rows, [], ["Results"], *GRID]), MODEL)
    assert [(sample.sample, sample.estimate) for sample in result.samples] == [("SPL1", pytest.approx(1000))]


def test_table_that_counts_upwards_is_not_a_grid(tmp_path):
    rows = [["sample", "conc", "od1", "od2"], ["A", 1, 2, 3], ["B", 2, 4, 6], ["C", 4, 9, 11], ["D", "", 5, 5]]
    assert sy.analyze_assay(write_rows(tmp_path / "run.csv", rows), MODEL).samples[0].estimate == pytest.approx(2)


def test_wavelengths_select_grids(tmp_path):
    stacked = [["570 nm"], *REFERENCE_GRID, ["450 nm"], *GRID]
    for rows in (INTERLEAVED, stacked, SOFTMAX_BLOCK):
        path = write_rows(tmp_path / "export.csv", rows)
        for model, intercept in (("od450 = a*conc + b", 0.05), ("od450 - od570 = a*conc + b", 0.01)):
            result = sy.analyze_assay(path, model, layout=LAYOUT_TABLE)
            check_samples(result)
            assert result.fit.params["b"] == pytest.approx(intercept)


@pytest.mark.parametrize(
    ("rows", "reading"),
    [
        (INTERLEAVED, "`450`"),
        (SOFTMAX_BLOCK, "reduced"),
        ([["Read 1:450"], *GRID, ["Blank Read 1:450"], *REFERENCE_GRID], "od450"),
        ([["Reference wavelength"], *REFERENCE_GRID, ["Calculated difference"], *GRID], "difference"),
    ],
)
def test_reads_of_one_plate_are_not_separate_plates(tmp_path, rows, reading):
    path = write_rows(tmp_path / "export.csv", rows)
    with pytest.raises(sy.InputError, match="od could be any of the grids"):
        sy.analyze_assay(path, MODEL, layout=LAYOUT_TABLE)
    check_samples(sy.analyze_assay(path, f"{reading} = a*conc + b", layout=LAYOUT_TABLE))


def test_each_softmax_block_is_one_plate(tmp_path):
    path = write_rows(
        tmp_path / "export.csv", [*SOFTMAX_BLOCK, ["Plate:", "P2", *SOFTMAX_BLOCK[0][2:]], *SOFTMAX_BLOCK[1:]]
    )
    for reading in ("od450 - od570", "Reduced"):
        check_samples(sy.analyze_assay(path, f"{reading} = a*conc + b", layout=LAYOUT_TABLE), ["P1", "P2"])


WELL_ROW, READING_ROW = ["", "Temperature", *READINGS], ["", 24.5, *READINGS.values()]
SOFTMAX_COLUMNS = [
    ["##BLOCKS= 1"],
    [*SOFTMAX_BLOCK[0][:3], "TimeFormat", *SOFTMAX_BLOCK[0][4:]],
    WELL_ROW,
    READING_ROW,
    [],
    ["", 24.5, *[0.04] * len(READINGS)],
    [],
    ["", "", *READINGS],
    ["", "", *READINGS.values()],
    ["~End"],
]
TECAN_HEADING = [
    ["Application: Tecan i-control"],
    ["Wavelength", "", "", "", 450, "nm"],
    [],
    ["", "Temperature: 24 °C"],
]


@pytest.mark.parametrize(
    ("rows", "reading"),
    [
        (SOFTMAX_COLUMNS, "od450"),
        (SOFTMAX_COLUMNS, "od450 - od570"),
        (SOFTMAX_COLUMNS, "Reduced"),
        ([*TECAN_HEADING, ["<>", "Value"], *map(list, READINGS.items()), [], ["End Time:", "10:02"]], "od"),
        ([*TECAN_HEADING, ["Well", "Mean", "StDev"], *([*item, 0.001] for item in READINGS.items())], "od"),
        ([*TECAN_HEADING, ["Well", *READINGS], ["Value", *READINGS.values()], [], ["End Time:", "10:02"]], "od"),
    ],
)
def test_readings_listed_by_well(tmp_path, rows, reading):
    path = write_rows(tmp_path / "export.csv", rows)
    check_samples(sy.analyze_assay(path, f"{reading} = a*conc + b", layout=LAYOUT_TABLE))


def test_kinetic_list_is_refused(tmp_path):
    path = write_rows(tmp_path / "export.csv", [WELL_ROW, *[READING_ROW] * 3])
    with pytest.raises(sy.InputError, match=r"3 rows of readings.*Export one endpoint"):
        sy.analyze_assay(path, MODEL, layout=LAYOUT_TABLE)


def test_diff_lists_what_an_exclusion_changes(tmp_path):
    path = write_rows(tmp_path / "export.csv", GRID)
    first = sy.analyze_assay(path, MODEL, layout=LAYOUT_TABLE)
    first.save(tmp_path / "first.json")
    assert sy.diff(tmp_path / "first.json", first).changes == []
    result = sy.diff(first, sy.analyze_assay(path, MODEL, layout=LAYOUT_TABLE, exclude={"A2": "bubble"}))
    changes = {change.field: (change.first, change.second) for change in result.changes}
    assert changes == {"samples.S1.estimate": pytest.approx((50, 51)), "excluded.A2": (None, "bubble")}
    assert (result.comparable, result.same_objective, result.better) == (True, True, None)
    with pytest.raises(sy.InputError, match="another assay"):
        sy.diff(first, first.fit)


def test_renamed_export_has_the_same_wells(tmp_path):
    paths = [write_rows(tmp_path / name, GRID) for name in ("export.csv", "copy.csv")]
    assert sy.diff(*(sy.analyze_assay(path, MODEL, layout=LAYOUT_TABLE) for path in paths)).comparable


def test_estimates_of_reader_are_not_nominal_values(tmp_path):
    rows = [GRID[0]]
    for first, second in zip(GRID[1:], REFERENCE_GRID[1:], strict=True):
        rows += [[*first, 450], ["", *second[1:], "[Concentration]"]]
    path = write_rows(tmp_path / "export.csv", [["Layout"], *build_grid(LAYOUT_CELLS), ["Results"], *rows])
    check_samples(sy.analyze_assay(path, MODEL))


@pytest.mark.parametrize("column", ["Analyte Peak Name", "Component Name", "化合物名称"])
def test_each_analyte_has_its_own_curve(column):
    data = {column: list("AAABBB"), "conc": [1, 2, None] * 2, "od": [2, 4, 3, 4, 8, 7]}
    assert [sample.estimate for sample in sy.analyze_assay(data, MODEL).samples] == pytest.approx([1.5, 1.75])


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (None, "layout="),
        ({"well": ["A1", "A01"], "conc": [1, 2]}, "twice"),
        ({"conc": [1, 2]}, "called well"),
        ([[f"Std {row}"] * 12 for row in range(1, 9)], "numbered 1 to 8"),
    ],
)
def test_unusable_layout_is_refused(tmp_path, layout, message):
    with pytest.raises(sy.InputError, match=message):
        sy.analyze_assay(write_rows(tmp_path / "export.csv", GRID), MODEL, layout=layout)


@pytest.mark.parametrize(
    ("role", "spellings"),
    [
        ("standard", ["Standard", "STD3", "Cal 1", "calibrator", "标准品", "Standard S1"]),
        ("blank", ["BLK", "Double Blank", "空白"]),
        ("qc", ["QC", "LQC", "QC_high", "Quality Control", "质控", "ＱＣ"]),
        ("sample", ["Unknown", "Sample X1", "待测样品", "样本"]),
        (None, ["Calvin", "Stdev", "S1", "plasma"]),
    ],
)
def test_role_spellings(role, spellings):
    assert {parse_role(text) for text in spellings} == {role}


def test_invalid_wells_are_listed_and_the_rest_goes_on(tmp_path):
    readings = READINGS | {"A3": "OVRFLW", "C5": 0.3, "D5": 0.3, "E5": 0.3, "F5": 0.3, "H12": ""}
    layout = pd.DataFrame(LAYOUT_TABLE)
    layout.loc[11], layout.loc[12] = ["D5", None, "S3", None, None], ["E5", "Standard", None, None, None]
    layout.loc[13] = ["F5", "Unknown", "S4", None, "lots"]
    result = sy.analyze_assay(write_rows(tmp_path / "export.csv", build_grid(readings)), MODEL, layout=layout)
    reasons = {well.well: well.reason for well in result.excluded}
    expected = {
        "A3": "OVRFLW",
        "C5": "not in the layout",
        "D5": "no role",
        "E5": "conc",
        "F5": "dilution",
        "H12": "no reading",
    }
    assert {well: text for well, text in expected.items() if text in reasons[well]} == expected
    assert [(sample.sample, sample.flag) for sample in result.samples] == [
        ("S1", "ok"),
        ("S2", "no_reading"),
        ("S4", "no_reading"),
    ]
    assert result.samples[0].estimate == pytest.approx(49)


@pytest.mark.parametrize("where", [None, "plate != 'D'"])
def test_plate_without_curve_does_not_stop_others(where):
    data = {
        "plate": list("AAAABBBBCC"),
        "conc": [1, 2, 3, None] * 2 + [1, None],
        "od": [2, 4, 6, 5] + ["OVRFLW"] * 3 + [5, 2, 5],
    }
    result = sy.analyze_assay(data, MODEL, acceptance_criteria="tolerance=10", where=where, absent_labels="allow")
    assert [run.verdict for run in result.runs] == ["accepted", "rejected", "rejected"]
    assert [sample.flag for sample in result.samples] == ["ok", "no_fit", "no_fit"]
    assert not result.answered
    assert "In B: There is no valid curve" in result.reasons[0]


def test_mixed_decimal_marks_are_refused(tmp_path):
    rows = [["conc", "od"], [1, "0,5"], [2, "0.9"], [3, "1.500"], [4, "2,1"], [5, "2,6"]]
    with pytest.raises(sy.InputError, match="decimal"):
        sy.analyze_assay(write_rows(tmp_path / "run.csv", rows, ";"), MODEL)


def test_exclusion_names_its_plate(tmp_path):
    data = write_rows(tmp_path / "export.csv", [["Plate 1"], *GRID, ["Plate 2"], *GRID])
    result = sy.analyze_assay(data, MODEL, layout=LAYOUT_TABLE, exclude={"Plate 2:a03": "bubble"})
    assert [(sample.estimate, sample.initial_estimate) for sample in result.samples[::2]] == [
        pytest.approx((50, 50)),
        pytest.approx((49, 50)),
    ]
    with pytest.raises(sy.InputError, match="1:A3, 2:A3"):
        sy.analyze_assay(data, MODEL, layout=LAYOUT_TABLE, exclude={"A3": "bubble"})


@pytest.mark.parametrize("model", ["area/`IS area` = a*conc + b", "log(area/`IS area`) ~ log(conc)"])
def test_internal_standard_ratio_is_the_response(model):
    internal = np.array([900, 1100, 1000, 500, 2000, 0])
    data = {
        "conc": [1, 2, 4, None, None, None],
        "area": np.array([1, 2, 4, 3, 3, 3]) * internal / 7,
        "IS area": internal,
    }
    result = sy.analyze_assay(data, model, sy.Objective(units={"conc": "ng/mL"}) if "=" in model else None)
    assert [sample.estimate for sample in result.samples] == [pytest.approx(3), pytest.approx(3), None]
    assert "no finite value" in result.excluded[0].reason


def test_blank_mean_is_subtracted_from_replicate_columns():
    data = {
        "类型": ["空白", "标准品", "标准品", "样品"],
        "conc": [None, 1, 2, None],
        "od1": [0.4, 1.5, 2.5, 1.9],
        "od2": [0.6, 1.5, 2.5, 2.1],
    }
    result = sy.analyze_assay(data, "od = a*conc", blank="subtract", dilution="10x")
    (sample,) = result.samples
    assert (result.runs[0].blank_mean, sample.estimate, sample.cv) == pytest.approx(
        (0.5, 15, 100 * np.sqrt(0.02) / 1.5)
    )
    assert (
        sy.analyze_assay(data, "od = a*conc", blank="subtract", exclude={"1:od2": "bubble"}).runs[0].blank_mean == 0.4
    )
    assert "No blank" in sy.analyze_assay(data, "od = a*conc", blank="subtract", exclude={1: "spill"}).reasons[0]


def test_array_of_weights_equals_expression():
    data = {"conc": [1, 2, 4, 8], "od": [1.1, 1.9, 4.3, 7.5]}
    weights = 1 / np.array(data["conc"])
    objectives = [sy.Objective(weights="1/conc"), sy.Objective(weights=weights), sy.Objective(sigma=weights**-0.5)]
    first, *others = (sy.analyze_assay(data, MODEL, objective) for objective in objectives)
    assert all(other.fit.params == pytest.approx(first.fit.params) and other.weightings for other in others)


@pytest.mark.parametrize(("lang", "sheet", "word"), [("en", "Exclusions", "rejected"), ("zh", "剔除记录", "拒绝")])
def test_rejected_run_writes_report_workbook_and_task(cli, tmp_path, lang, sheet, word):
    export, layout = (shutil.copy(EXAMPLES / f"plate_{name}.csv", tmp_path) for name in ("export", "layout"))
    arguments = ["analyze-assay", export, "od = logistic4(conc)", "--layout", layout, "--lang", lang]
    arguments += [
        "--acceptance-criteria",
        "ich-m10-ligand-binding",
        "--exclude",
        "A3==1+1 <b>",
        "--exclude",
        "A4=spill",
    ]
    cli(*arguments, "--report", "run.html", "-o", "run.xlsx", "--save", "run.json", "--write-task", "task.toml")
    process = cli("run", "task.toml", "--lang", lang)
    assert (process.returncode, word in process.stdout.splitlines()[0]) == (1, True)
    page = (tmp_path / "run.html").read_text("utf-8")
    assert hashlib.sha256(Path(export).read_bytes()).hexdigest() in page
    assert page.index(word) < page.index('id="curve"') < page.index('id="plate"')
    assert "1+1 <b>" not in page
    workbook = CalamineWorkbook.from_path(tmp_path / "run.xlsx")
    assert len(workbook.sheet_names) == 12
    assert "=1+1 <b>" in [row[-1] for row in workbook.get_sheet_by_name(sheet, load_merged_cells=False).to_python()]
    assert sy.load(tmp_path / "run.json").to_text(lang).strip() == process.stdout.strip()
    assert cli(*arguments, "-o", layout).returncode == 2


def test_plot_includes_heat_map(tmp_path):
    data = write_rows(tmp_path / "export.csv", build_grid(READINGS | {"A3": "OVRFLW"}))
    plots = sy.analyze_assay(data, MODEL, layout=LAYOUT_TABLE).plot()
    assert list(plots) == ["curve", "plate"]
    assert len(plots["plate"].to_dict()["layer"]) == 2
    assert all(text in plots.to_svg() for text in (">0.295<", ">!—<"))


def test_single_row_keeps_its_letter(tmp_path):
    rows = [GRID[0], ["C", *(2 * x for x in range(1, 13))], *[["Comment"]] * 8]
    layout = {"well": ["C1", "C2", "C3"], "conc": [1, 2, None]}
    result = sy.analyze_assay(write_rows(tmp_path / "export.csv", rows), MODEL, layout=layout)
    assert result.samples[0].estimate == pytest.approx(3)


@pytest.mark.parametrize("cell", ["S2_1:10", "S2-10x", "S2稀释10倍", "S2（10倍稀释）", "S2 (1/10)"])
def test_layout_cell_gives_dilution(tmp_path, cell):
    layout = write_rows(tmp_path / "layout.csv", build_grid(LAYOUT_CELLS | {"H12": cell, "A1": "STD 10 nM"}))
    check_samples(sy.analyze_assay(write_rows(tmp_path / "export.csv", GRID), MODEL, layout=layout))


def test_layout_keeps_thousands_and_refuses_mixed_units(tmp_path):
    data = write_rows(tmp_path / "export.csv", GRID)
    layout = [row[1:] for row in build_grid(LAYOUT_CELLS | {"H12": "S2 1:1,000", "A2": "S1-1/2"})[1:]]
    assert [sample.dilution for sample in sy.analyze_assay(data, MODEL, layout=layout).samples] == [1, 1, 1000]
    layout[0][0], layout[1][0] = "STD 10 pg/mL", "STD 0.02 ng/mL"
    with pytest.raises(sy.InputError, match="one unit"):
        sy.analyze_assay(data, MODEL, layout=layout)


def test_autosampler_plates_may_share_one_curve(cli, tmp_path):
    path = write_rows(tmp_path / "run.csv", [["plate", "conc", "od"], [1, 1, 2], [1, 2, 4], [2, "", 3]])
    assert 'by=""' in sy.analyze_assay(path, MODEL).to_text()
    assert sy.analyze_assay(path, MODEL, by="").samples[0].estimate == pytest.approx(1.5)
    assert cli("analyze-assay", path, MODEL, "--by", "").returncode == 0


def test_diff_translates_the_reason_for_an_exclusion():
    examples = Path(__file__).parents[2] / "examples"
    first, second = (
        sy.analyze_assay(
            examples / "plate_export.csv", "od = logistic4(conc)", layout=examples / "plate_layout.csv", exclude=exclude
        )
        for exclude in (None, {"G5": "bubble"})
    )
    result = sy.diff(first, second)
    assert "not a number" in result.to_text("en")
    assert "not a number" not in result.to_text("zh")
