"""Reading, writing and running task files."""

import json
import math
import shlex
import tomllib
from fractions import Fraction
from pathlib import Path

import pytest

import steelyard as sy

FIT = 'command = "fit"\ndata = "three.csv"\nmodel = "y = a*x + b"\n'
COMPARE = 'command = "compare"\ndata = "three.csv"\nactual = "y"\n'


def write_task(text, path="task.toml"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text, "utf-8")
    return path


def test_format_1_task_gives_expected_fit(capsys):
    text = """
        subject_to = ["a == 1/2"]
        exact = true
        save = "fit.json"
        [objective]
        weights = "1 + (x == 1)"
        aggregate = "sum"
        reason = "中间的记录测了两次"
        units = {x = "cm", y = "cm"}
    """
    fit = sy.run(write_task("\ufeffformat = 1\n" + FIT + text))
    assert (fit.exact.params["b"], fit.exact.value, fit.unit) == (Fraction(5, 4), Fraction(1, 4), "cm²")
    assert sy.load("fit.json").objective.reason == "中间的记录测了两次"
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "command_line",
    [
        'fit three.csv "y = a*x + b" --subject-to "a >= 1" --subject-to "b >= 0" --level 0.9 --params a,b --json',
        'fit "th*.csv" "y ~ x" --weights "1 + x" --weight-kind precision --unit y=cm --unit x=s --reason=--help',
        "score three.csv y --loss absolute --by g --exact --skip-rows 2 -- -x",
        "score three.csv y fit.json --json",
        'compare three.csv y "C = x/2 + 7/6" "D = fit.json" fit.json --vary "x == 1" --loss squared --loss absolute',
        'compare three.csv y x 2 --cost "wait: x=1 s, 2=3 s" --rate "wait=5 CNY/s" --rate "loss=2 CNY"',
        'compare three.csv y other.csv "again = other.csv:p" --key x',
        "risk three.csv y x fit.json --loss-range 0,4 --level 0.8 --independent --target three.csv --target-columns g",
        "risk three.csv x y --losses",
        "verify fit.json three.csv",
        "predict fit.json three.csv --level 0.5",
        "invert fit.json three.csv -o out.csv",
        'risk three.csv y x --independent --target "g=a: 0.9, b: 0.1"',
        'fit three.csv "y = a*exp(k*x)" --start a=1,k=1/4',
        "records-needed 0.1 --loss-range 0,1",
        "diff fit.json fit.json",
        "inspect three.csv --delimiter , --header-row 1",
    ],
)
def test_written_task_matches_command_output(command_line, run_command, working_directory, monkeypatch):
    sy.fit("three.csv" if "verify" in command_line else {"x": [0, 1, 3], "y": [1, 1, 2]}, "y ~ x").save("fit.json")
    Path("other.csv").write_text("x,p\n2,3\n1,2\n0,1\n")
    name, *arguments = shlex.split(command_line)
    Path("任务 [1]").mkdir()
    assert run_command(name, "--write-task", "任务 [1]/task.toml", *arguments) == ""
    stdout = run_command(name, *arguments)
    monkeypatch.chdir(working_directory.parent)
    assert run_command("run", f"{working_directory.name}/任务 [1]/task.toml") == stdout


def test_write_task_does_not_read_data_or_write_outputs(run_command):
    run_command("score", "later.csv", "y", "p", "--unit", "y=cm", "--save", "out.json", "--write-task", "task.toml")
    assert tomllib.loads(Path("task.toml").read_text()) == {
        "format": 1,
        "command": "score",
        "data": "later.csv",
        "actual": "y",
        "predicted": "p",
        "save": "out.json",
        "objective": {"units": {"y": "cm"}},
    }
    assert not Path("out.json").exists()


def test_task_directory_is_relocatable(run_command, working_directory):
    Path("old").mkdir()
    Path("three.csv").rename("old/three.csv")
    run_command(
        "fit",
        str(working_directory / "old/three.csv"),
        "y ~ x",
        "--ledger",
        "old/l.csv",
        "--write-task",
        "old/task.toml",
    )
    Path("old").rename("new")
    assert sy.run(working_directory / "new/task.toml").params["x"] == pytest.approx(0.5)
    assert Path("new/l.csv").exists()


def test_toml_tables_match_python_mappings():
    text = """
        candidates = {C = "x/2 + 7/6", D = 2}
        costs = {wait = {C = "120 ms", D = "40 ms"}}
        rates = {loss = "30 CNY", wait = "5 CNY/s"}
    """
    keywords = tomllib.loads(text)
    assert sy.run(write_task(COMPARE + text)).ranking == sy.compare("three.csv", "y", **keywords).ranking


def test_toml_tables_for_parameters_probabilities_and_shares():
    ranking = sy.run(write_task(COMPARE + 'model = "y = a*x + b"\ncandidates.C = {a = "1/2", b = 1}')).ranking
    assert (ranking[0].name, ranking[0].value) == ("C", pytest.approx(1 / 12))
    text = 'command = "score"\ndata = "three.csv"\nactual = "g"\nloss = "log"\npredicted = {a = 0.5, b = "1/2"}'
    assert sy.run(write_task(text)).value == pytest.approx(1)
    text = 'candidates = ["x"]\nindependent = true\ntarget = {g = {a = 0.9, b = 0.1}}'
    assert sy.run(write_task(COMPARE.replace("compare", "risk") + text)).candidates[0].estimate == pytest.approx(0.55)


def test_table_keys_may_contain_separators():
    Path("cities.csv").write_text('y,p,city\n1,0.75,"Seoul, KR"\n2,0.5,age>=65: all\n3,0.75,"Seoul, KR"\n')
    header = 'data = "cities.csv"\n'

    text = """
        command = "risk"
        actual = "y"
        candidates = {"a = (b)" = "p"}
        independent = true
        target = {city = {"Seoul, KR" = 0.9, "age>=65: all" = 0.1}}
    """
    expected = sy.risk("cities.csv", **{key: value for key, value in tomllib.loads(text).items() if key != "command"})
    assert sy.run(write_task(header + text)).candidates == expected.candidates

    text = """
        command = "score"
        actual = "city"
        loss = "log"
        predicted = {"Seoul, KR" = "p", "age>=65: all" = "1 - p"}
    """
    assert sy.run(write_task(header + text)).value == pytest.approx((1 - 2 * math.log2(0.75)) / 3)

    text = """
        command = "compare"
        actual = "y"
        candidates = {"Seoul, KR" = "p", B = 2}
        costs = {wait = {"Seoul, KR" = 1, B = 2}}
    """
    assert sy.run(write_task(header + text)).costs[0]["values"] == {"Seoul, KR": 1, "B": 2}


def test_task_directory_may_contain_separators():
    path = write_task(COMPARE.replace("three", "../three") + 'candidates = ["fit.json"]', "run=1, b/task.toml")
    sy.fit("three.csv", "y ~ x").save("run=1, b/fit.json")
    assert sy.run(path).winners == ["fit"]


def test_table_values_may_be_lists_in_command_line_syntax():
    text = FIT.replace("a*x + b", "a*exp(k*x)") + 'start = {a = "1,k=1/4"}'
    assert sy.run(write_task(text)).params == sy.fit("three.csv", "y = a*exp(k*x)", start={"a": 1, "k": 0.25}).params
    text = COMPARE.replace("compare", "risk") + 'candidates = "x"\ntarget = {g = "a: 0.9, b: 0.1"}'
    assert sy.run(write_task(text)).candidates[0].estimate == pytest.approx(0.55)


@pytest.mark.slow
def test_demo_runs_as_a_task(run_command):
    run_command("demo", "--report", "demo.html", "--write-task", "task.toml")
    assert "Which straight line is best?" in run_command("run", "task.toml")
    assert Path("demo.html").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FIT + 'subject = "a >= 0"', "no key subject for this command. Did you mean subject_to"),
        (FIT + '[objective]\nweight = "x"', "no key weight .* Did you mean weights"),
        (FIT + 'aggregate = "summ"', "aggregate cannot be 'summ'. Did you mean sum"),
        (FIT + 'loss = "absolute"\n[objective]\nloss = "squared"', "loss is given both"),
        (FIT + 'objective = "absolute"', "objective is a table"),
        (FIT + 'exact = "no"', "true or false"),
        (FIT + "weights = [1, 2, 3]", "weights takes text or a number"),
        (FIT + "reason = 2024-01-01", "reason takes text or a number"),
        (FIT + 'level = "high"', "level takes a number, not 'high'"),
        (FIT + "header_row = 1.5", "header_row takes an integer"),
        (FIT + 'skip_rows = "2,x"', "takes row numbers from 1"),
        (FIT + 'start = {a = "one"}', "--start takes a number for each name"),
        (FIT + "subject_to = {a = 1}", "subject_to takes text or a number"),
        (COMPARE + 'candidates = "x"\ncosts = "wait"', "--cost takes"),
        (COMPARE + "candidates = []", "at least one candidate"),
        (FIT + 'save = "task.toml"', "one of the inputs"),
        (FIT + 'save = "three.csv"', "one of the inputs"),
        (FIT + 'scheduler = "tcp://127.0.0.1:1"', "does not name a cluster"),
        (FIT + 'write_task = "other.toml"', "no key write_task"),
        (FIT + "format = 2", "format 2, .* Upgrade"),
        (FIT + "loss = absolute", "not valid TOML: .*line 4"),
        (FIT + "a = " + "[" * 5000, "not valid TOML"),
        (FIT.replace("three", "tree"), "no file tree.csv. Did you mean three.csv"),
        (FIT.replace("model", "#"), "key model is missing"),
        (FIT.replace("fit", "fitt"), "command cannot be 'fitt'. Did you mean fit"),
        ('command = "run"\ntask = "task.toml"', "command cannot be 'run'"),
        ('command = "risk"\ndata = "three.csv"\ncandidates = ["x", "y"]', "Name the outcome"),
        ("", "Name the command"),
        ("#" * (2 << 20), "larger than the limit"),
    ],
    ids=lambda value: value[-30:],
)
def test_invalid_task_error_names_the_file(text, message):
    with pytest.raises(sy.InputError, match=f"^In task.toml: .*{message}"):
        sy.run(write_task(text))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--write-task", "three.csv"], "already named"),
        (["--write-task", "out.json", "--save", "out.json"], "already named"),
        (["--write-task", "task.toml", "--loss", "absolut"], "no loss absolut"),
    ],
)
def test_invalid_task_is_not_written(arguments, message, run_command, working_directory):
    with pytest.raises(sy.InputError, match=message):
        run_command("fit", "three.csv", "y ~ x", *arguments)
    assert [path.name for path in working_directory.iterdir()] == ["three.csv"]
    assert Path("three.csv").read_text().startswith("x,y")


def test_run_outputs_override_task_and_resolve_from_working_directory(run_command):
    path = write_task(FIT.replace("three", "../three") + 'save = "own.json"', "sub/task.toml")
    stdout = run_command("run", path, "--json", "--save", "mine.json")
    assert json.loads(stdout) == json.loads(Path("mine.json").read_text("utf-8"))
    assert not Path("sub/own.json").exists()


def test_run_exits_with_command_status(cli):
    path = write_task(FIT + 'subject_to = ["a >= 1", "a <= 0"]')
    process = cli("run", path)
    assert (process.returncode, "infeasible" in process.stdout, sy.run(path).status) == (1, True, "infeasible")
    process = cli("run", "absent.toml")
    assert (process.returncode, process.stdout, "Cannot read absent.toml" in process.stderr) == (2, "", True)


def test_empty_shared_params_make_one_fit_to_all_groups(run_command):
    Path("groups.csv").write_text("g,y\na,1\na,3\nb,5\nb,9\n")
    run_command("fit", "groups.csv", "y = m", "--by", "g", "--shared-params", "", "--write-task", "written.toml")
    Path("typed.toml").write_text('command = "fit"\ndata = "groups.csv"\nmodel = "y = m"\nby = "g"\nshared_params = []')
    for task in ("written.toml", "typed.toml"):
        assert sy.run(task).params == pytest.approx({"m[a]": 2, "m[b]": 7})
