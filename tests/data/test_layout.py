"""Where a table starts and ends. Every row that is not a record is named in a note."""

import pytest
from data.reading import read_columns

import steelyard as sy
from steelyard.data.readers.dispatch import open_files
from steelyard.data.table import ColumnRequest
from steelyard.errors import InputError

pytestmark = pytest.mark.usefixtures("small_and_large_file")

X_VALUES = list(range(400, 800))
RECORDS = "".join(f"{x},{x % 7}.5\n" for x in X_VALUES)
LABELLED_RECORDS = "".join(f"s{x},{x},{x % 7}.5\n" for x in X_VALUES)


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize(
    "preamble",
    [
        "run7.csv,scan,lab,3/14/2025 9:00:00 AM,Model Q,101\n",
        "Operator,Li\nTemperature,25\nPressure,1013\nRun,4\nSlit,2\n",
        "Spectrum export\nLamp: on\n>>>>>Start<<<<<\n",
        "Lamp:,on\nPixels:,2048\n",
        "[Header]\nVersion,2\n\n[Data]\n",
        "slit,gain\n1,2\n3,4\n5,6\n7,8\n\n",
    ],
)
def test_preamble_is_skipped(write_file, preamble, delimiter):
    columns = read_columns(write_file(f"{preamble}nm,A\n{RECORDS}".replace(",", delimiter)), ["nm", "A"])
    assert columns["nm"] == X_VALUES
    assert "above the header" in columns["notes"]


@pytest.mark.parametrize("delimiter", [",", "\t", "   "])
@pytest.mark.parametrize(
    "preamble",
    [
        "# Means, free to use\n#\n# Ask first\n",
        "% Means, version 2 of 3\n%\n",
        "Export\nPixels: 400\n>>>>>Start<<<<<\n",
    ],
)
def test_preamble_without_header_is_skipped(write_file, preamble, delimiter):
    path = write_file(preamble + RECORDS.replace(",", delimiter))
    columns = read_columns(path, ["column1", "column2"], header_row=0)
    assert columns["column1"] == X_VALUES
    assert "above the header" in columns["notes"]


@pytest.mark.parametrize("table", ["x,y\n" + RECORDS, "g,x,y\n" + LABELLED_RECORDS], ids=["numbers", "labelled"])
@pytest.mark.parametrize(
    "footer",
    [
        ">>>>>End of data<<<<<\n",
        "END\n",
        "[EOF]\n",
        "\x1a",
        "__________\nSource: regional office\n",
        "----------\nProvisional figures\n",
        "\nChecked by Li\nApproved\n",
        "\n" + "Note: see the manual\n" * 10,
    ],
)
def test_footer_is_skipped(write_file, table, footer):
    columns = read_columns(write_file(table + footer))
    assert columns["x"] == X_VALUES
    assert "as a note" in columns["notes"]


def test_outer_record_with_word_among_numeric_labels_is_kept(write_file):
    assert read_columns(write_file(f"id,y\n{RECORDS}\nQC,2.5\n"), [], ["id"])["id"][-1] == "QC"
    assert read_columns(write_file(f"# run 2\nQC,2.5\n{RECORDS}"), [], ["column1"], header_row=0)["column1"][0] == "QC"


def test_properties_below_table_are_skipped(write_file):
    columns = read_columns(write_file(f"x,y\n{RECORDS}\nSettings\nScan rate,600\nOperator,Li\nSlit,2\n"), ["y"])
    assert len(columns["y"]) == len(X_VALUES)


@pytest.mark.parametrize("row", ["z,NA,NA", "z,,", "z,:,:"])
def test_outer_record_with_missing_values_is_kept(write_file, row):
    columns = read_columns(write_file(f"g,x,y\n{row}\n{LABELLED_RECORDS}{row}\n"), na_values=":")
    assert columns["x"] == [None, *X_VALUES, None]


@pytest.mark.parametrize("row", ["z,No Peak,No Peak", "z,1,failed", "z,<0.5,<0.5"])
@pytest.mark.parametrize(
    "template", ["g,x,y\n{row}\n{records}", "g,x,y\n{records}{row}\n", "g,x,y\n{records}\n{row}\n"]
)
def test_outer_record_with_invalid_cell_is_reported(write_file, row, template):
    with pytest.raises(InputError, match="where a number is needed"):
        read_columns(write_file(template.format(row=row, records=LABELLED_RECORDS)))


@pytest.mark.parametrize(
    "template",
    ['"x" "y"\n|"{0}" {0} 1.5\n', '"x","y"\n|"r{0}",{0},1.5\n', "x\ty\n|gene{0}\t{0}\t1.5\n", "x y\n|{0} {0} 1\n"],
)
def test_row_names_from_r_are_skipped(write_file, template):
    header, record = template.split("|")
    assert read_columns(write_file(header + "".join(map(record.format, X_VALUES))))["x"] == X_VALUES


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x, y\n0, 1\n1, 2\n2, 2\n", ["0", "1", "2"]),
        ("Date:,2026-01-02\n\nx,y\na,b\nc,d\n", ["a", "c"]),
        ("Operator,Li\nTemperature,25\nx,y,z\nb,23.0,36.7\n", ["b"]),
        ("x,y\n7,a\n" + "b,c\n" * 8, ["7", *"b" * 8]),
        ("x,y,z,note\n,mg/L,AU,checked\na,1,2,checked\nb,3,4,checked\n", ["a", "b"]),
    ],
)
def test_shape_of_short_table(write_file, text, expected):
    assert read_columns(write_file(text), [], ["x"])["x"] == expected


def test_unnamed_index_beside_one_column(write_file):
    assert read_columns(write_file(",y\na,3\nb,4\n"), ["y"])["y"] == [3, 4]


@pytest.mark.parametrize("summary", ["Mean,2,5\nSD,1,2\n", "Mean,,5\nSD,,2\n", "n,3,3\nMean,2,5\nSD,1,2\n"])
def test_mean_and_deviation_are_skipped(write_file, summary):
    assert read_columns(write_file("g,x,y\na,1,3\nb,2,5\nc,3,7\n" + summary))["y"] == [3, 5, 7]


def test_page_break_repeats_title_header_and_units(write_file):
    page = "Global means\nx,y\nnm,AU\n" + RECORDS
    assert read_columns(write_file(page + "\n" + page))["x"] == X_VALUES * 2


@pytest.mark.parametrize("second_header", ["y,x", "u,v"])
def test_second_table_is_reported(write_file, second_header):
    with pytest.raises(InputError, match=r"second table.*last_row=5"):
        read_columns(write_file(f"x,y\n1,2\n3,5\n5,1\n6,1\n\n{second_header}\n7,8\n9,3\n"))


def test_record_with_several_empty_cells_is_not_a_subtotal(write_file):
    assert read_columns(write_file("g,x,y\na,1,3\nb,2,5\n,3,\nd,4,9\n"))["y"] == [3, 5, None, 9]


def test_second_header_row_of_times(write_file):
    template = "Well,Content,Read 1,Read 2\n{}\nA01,S1,0.1,0.3\nA02,S2,0.2,0.5\nA03,S3,0.3,0.7\n"
    columns = read_columns(write_file(template.format(",Time [s],15,30")), ["Read 1"])
    assert columns["Read 1"] == [0.1, 0.2, 0.3]
    assert "row 2" in columns["notes"]
    path = write_file(template.format(",,15,30"))
    with pytest.raises(InputError, match=r"Row 2 .*second header row"):
        read_columns(path, ["Read 1"])
    assert read_columns(path, ["Read 1"], totals="keep")["Read 1"] == [15, 0.1, 0.2, 0.3]


@pytest.mark.parametrize("labels", [("Razem A", "Razem B"), ("Yhteensä", "Yhteensä"), ("", "")])
def test_subtotal_in_any_language_is_found_by_arithmetic(write_file, labels):
    text = "g,x,y\na,1,2.5\nb,2,4.25\nc,4,8.5\n{},7,15.25\nd,3,1.5\ne,2,1.25\nf,6,9\n{},11,11.75\nh,1,1\n"
    path = write_file(text.format(*labels))
    with pytest.raises(InputError, match=r"Row 5 .*totals="):
        read_columns(path)
    assert read_columns(path, totals="skip")["x"] == [1, 2, 4, 3, 2, 6, 1]


@pytest.mark.parametrize(
    "records",
    [
        "1.4,New York\nfailed,b\n8.0,b\n1.55,a\n49.0,7\n44.0,7\n38.0,7\nfailed,a\n",
        "s52,26.81\ns5,No Peak\ns37,No Peak\nNew York,No Peak\n7,25.3\nb,6.6\n7,11.12\n7,2.5\ns84,44.0\n",
        "7,b\na,\nb,New York\n",
        "7,a\nb,a\nb,a\n7,7\n7,New York\ns1,s62\nNew York,NA\na,a\nNew York,7\n",
    ],
)
def test_record_with_words_for_numbers_is_not_a_header_or_a_footnote(write_file, records):
    columns = read_columns(write_file(f"u,v\n{records}"), [], ["u"])
    assert columns["u"] == [line.partition(",")[0] for line in records.splitlines()]


@pytest.mark.parametrize("options", [{}, {"where": "y > 0"}], ids=str)
def test_name_in_another_row_suggests_header_row(write_file, options):
    path = write_file("Report,March\ng,y\na,1.5\nb,2.5\n")
    with pytest.raises(InputError, match=r"Row 2 contains y\. .*header_row=2"):
        sy.fit(path, "y ~ 1", **options)
    assert sy.fit(path, "y ~ 1", header_row=2, **options).params == pytest.approx({"Intercept": 2})


def test_each_file_of_a_glob_has_its_own_layout_and_notation(tmp_path):
    texts = [
        "x,y\n1,1.5\n2,2.25\n",
        "Run 2\n\nx,y\n3,3.5\n4,4.25\n",
        "x;y\n5;5,5\n6;6,25\n",
        "x,y\n7,7.5\n8,8.25\nTotal,15.75\n",
        'x,y\n9,"9,5"\n10,"10,25"\n',
    ]
    for index, text in enumerate(texts):
        (tmp_path / f"part{index}.csv").write_text(text)
    table = open_files(str(tmp_path / "part*.csv"), {})
    blocks = [block for partition in table.get_partitions(ColumnRequest(("y",))) for block in partition.read_blocks()]
    values = [value for block in blocks for value in block.numbers["y"]]
    assert values == [1.5, 2.25, 3.5, 4.25, 5.5, 6.25, 7.5, 8.25, 9.5, 10.25]
