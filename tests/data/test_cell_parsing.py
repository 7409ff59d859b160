"""Labels, quotes and elapsed times in delimited text, on both sides of the size at which Polars takes over."""

from fractions import Fraction

import pytest
from data.reading import read_columns

from steelyard.data.opening import open_table
from steelyard.errors import InputError

pytestmark = pytest.mark.usefixtures("small_and_large_file")


def format_labels(cells, line_ending="\n"):
    return line_ending.join(["g,y", *(f"{cell},{index % 7}" for index, cell in enumerate(cells))])


@pytest.mark.parametrize(
    "labels",
    [
        ["1.1", "1.10"],
        ["1", "1.0", "01"],
        ["1.0", "1.10"],
        ["1e3", "1000", "1E3"],
        ["+1", "1"],
        ["0.1" + "0" * 20 + "1", "0.1"],
    ],
)
def test_labels_that_are_equal_as_numbers_stay_distinct(write_file, labels):
    assert read_columns(write_file(format_labels(labels * 400)), [], ["g"])["g"] == labels * 400


def test_labels_written_from_floats_match_labels_in_memory(write_file):
    assert read_columns(write_file(format_labels(["0.5", "1.0"] * 400)), [], ["g"])["g"] == ["0.5", "1"] * 400


def test_single_unpadded_label_is_never_merged(write_file):
    labels = ["1" if index == 2345 else "1.0" for index in range(5000)]
    try:
        assert read_columns(write_file(format_labels(labels)), [], ["g"])["g"] == labels
    except InputError as error:
        assert "row 2347" in str(error)  # noqa: PT017


@pytest.mark.parametrize(("other_label", "expected"), [("EU", "NA"), ("7", None)])
def test_file_with_only_na_follows_other_files(write_file, other_label, expected):
    write_file(format_labels([other_label]), "a.csv")
    path = write_file(format_labels(["NA"] * 900), "b.csv")
    assert read_columns(path, [], ["g"])["g"] == ["NA"] * 900
    assert read_columns(path.with_name("*.csv"), [], ["g"])["g"] == [other_label, *[expected] * 900]


def test_line_break_in_label_is_one_category(write_file):
    path = write_file(format_labels(['"north\r\nside"', "south"] * 600, "\r\n"))
    assert read_columns(path, [], ["g"])["g"] == ["north\nside", "south"] * 600


@pytest.mark.parametrize("cells", [['"', '"'], ['"pipe', 'rod 5"']])
def test_stray_quotes_do_not_join_records(write_file, cells):
    with pytest.raises(InputError, match="Rows 902 to 903"):
        read_columns(write_file(format_labels(["a"] * 900 + cells + ["b"] * 900)), ["y"])


def test_elapsed_times_count_in_days(write_file):
    seconds_by_cell = {"0:00:00": 0, "24:14:16": 87_256, "-0:30:00": -1800, "100:00:00.5": 360_000.5}
    seconds_by_cell |= {"1 days 02:00:00": 93_600, '"-1 day, 23:00:00"': -3600}
    path = write_file(format_labels(list(seconds_by_cell) * 200))
    days = [Fraction(seconds) / 86_400 for seconds in seconds_by_cell.values()] * 200
    assert read_columns(path, ["g"])["g"] == list(map(float, days))
    assert list(map(Fraction, read_columns(path, ["g"], exact=True)["g"])) == days
    assert open_table(path, {}).is_temporal("g")


def test_bare_number_among_elapsed_times_is_rejected(write_file):
    with pytest.raises(InputError, match="'90' in row 902"):
        read_columns(write_file(format_labels(["1:30:00"] * 900 + ["90"] + ["2:00:00"] * 900)), ["g"])


def test_words_in_angle_brackets_are_labels(write_file):
    path = write_file(format_labels(["<none>", "NA", "<none>", "<unknown>"]))
    assert read_columns(path, [], ["g"])["g"] == ["<none>", "NA", "<none>", "<unknown>"]


def test_long_run_of_digits_before_line_break_is_a_label(write_file):
    label = "1" * 100_000 + "\nx"  # with quadratic backtracking, reading it takes minutes
    assert read_columns(write_file(format_labels(["a", f'"{label}"', "b"])), [], ["g"])["g"] == ["a", label, "b"]
