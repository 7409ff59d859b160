"""The sample and dilution columns of `invert`."""

import datetime

import pytest

import steelyard as sy


@pytest.fixture(scope="module")
def line():
    return sy.fit({"conc": [0, 0, 40, 40], "od": [0.01, -0.01, 4.01, 3.99]}, "od ~ conc")


def get_estimates(*args, **options):
    return [sample.estimate for sample in sy.invert(*args, **options).samples]


@pytest.mark.parametrize(
    "header", ["Sample ID,Dilution Factor", "sample_name,Dil.", "Specimen,DF", "样品编号,稀释倍数"]
)
@pytest.mark.parametrize("tenfold", ["10", "10x", "10×", "1:10", "1/10", "１：１０", "10倍", "10-fold", "1 in 10"])
def test_column_names_and_notations(line, tmp_path, header, tenfold):
    path = tmp_path / "samples.csv"
    path.write_text(f"{header},od\nS1,{tenfold},2\nS1,{tenfold},2\n", encoding="utf-8")
    assert get_estimates(line, path) == pytest.approx([200])
    assert line.invert(2, dilution=tenfold).estimate == pytest.approx(200)


def test_mixed_notations(line):
    data = {"sample": list("aabc"), "dilution": ["1:1,000", "1000", "neat", "2:5"], "od": [2] * 4}
    assert get_estimates(line, data) == pytest.approx([20_000, 20, 50])


def test_decimal_comma(line, tmp_path):
    (tmp_path / "samples.csv").write_text("sample;dilution;od\na;2,5;2,0\nb;1;1,5\n")
    assert get_estimates(line, tmp_path / "samples.csv") == pytest.approx([50, 15])


def test_number_among_ratios_has_the_decimal_mark_of_its_file(line, tmp_path):
    path = tmp_path / "samples.csv"
    path.write_text("sample;dilution;od\na;1.000;2,0\nb;1:10;1,5\n")
    assert get_estimates(line, path) == pytest.approx([20_000, 150])
    path.write_text("sample;dilution;od\na;1.000;2\nb;1:10;1\n")
    with pytest.raises(sy.InputError, match="decimal mark is ambiguous"):
        sy.invert(line, path)


@pytest.mark.parametrize(
    "cell", [0, "10:1", "1:0", "0x", "1:1,500", "high", datetime.date(2026, 1, 10), datetime.timedelta(minutes=70)]
)
def test_invalid_dilution_is_rejected(line, cell):
    with pytest.raises(sy.InputError, match="dilution"):
        sy.invert(line, {"dilution": [cell], "od": [2]})


@pytest.mark.parametrize("names", [["Pre-dilution step"], ["dilution", "DF"], ["dilution", "二次稀释"]])
def test_possible_dilution_column_is_not_ignored(line, names):
    data = {"od": [2]} | {name: [10] for name in names}
    with pytest.raises(sy.InputError, match="dilution="):
        sy.invert(line, data)
    assert get_estimates(line, data, dilution=names[0]) == pytest.approx([200])
    assert get_estimates(line, data, dilution="1") == pytest.approx([20])


def test_two_sample_columns_are_ambiguous(line):
    with pytest.raises(sy.InputError, match="sample="):
        sy.invert(line, {"Sample ID": ["a"], "Sample Name": ["b"], "od": [2]})


def test_numerically_equal_labels_are_distinct(line):
    assert get_estimates(line, {"sample": ["1.1", "1.10"], "od": [1, 3]}) == pytest.approx([10, 30])
