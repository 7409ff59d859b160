"""The Chinese catalogue is complete, and all user-facing output is translated."""

import ast
import html
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from babel.messages.pofile import read_po
from click.testing import CliRunner
from rich.cells import cell_len

import steelyard as sy
from steelyard.cli.commands import COMMAND_NAMES
from steelyard.cli.main import steelyard
from steelyard.i18n import _, get_language, join_messages, translate
from steelyard.reporting.terminal import wrap_text

pytestmark = pytest.mark.slow

PACKAGE_DIRECTORY = Path(sy.__file__).parent
EXAMPLES = Path(__file__).parent.parent / "examples"
DATA = {"x": [0, 1, 2], "y": [1, 2, 2]}
ENGLISH_WORD = re.compile(
    r"(?<![\w-])(the|an|is|are|of|for|with|this|each|under|not|no|show|usage|options:|error:)(?![\w-])", re.I
)
CANDIDATES = '"C = x/2 + 7/6" "D = x/2 + 5/4"'


def read_translations(name):
    with (PACKAGE_DIRECTORY / "locales" / "zh" / name).open("rb") as file:
        return {message.id: message.string for message in read_po(file) if message.id}


def find_templates():
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "_":
                assert isinstance(node.args[0], ast.Constant), f"{path}:{node.lineno} has no literal template"
                yield node.args[0].value


@pytest.fixture
def examples_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True))


def run_command(line):
    process = CliRunner().invoke(steelyard, shlex.split(line), catch_exceptions=False)
    assert process.exit_code in (0, 1), process.output
    return process.stdout


def test_catalogue_has_no_missing_or_stale_entry():
    used, catalogue = set(find_templates()), read_translations("messages.po")
    assert sorted(template for template in used if not catalogue.get(template)) == [], (
        "Run `make catalogue`, and translate these."
    )
    assert sorted(catalogue.keys() - used) == [], "Run `make catalogue` to drop these."


@pytest.mark.parametrize("name", ["messages.po", "click.po"])
def test_translations_preserve_placeholders_and_option_names(name):
    def find_literal_tokens(text):
        return set(re.findall(r"\{+[\w!]*|\}+|%\(\w+\)s|--[a-z-]+|\b[a-z_]{2,}=", text, re.ASCII))

    assert [
        source
        for source, chinese in read_translations(name).items()
        if chinese and find_literal_tokens(source) != find_literal_tokens(chinese)
    ] == []


@pytest.mark.parametrize(
    "line",
    [
        'fit three.csv "y = a*x + b" --subject-to "a == 1/2" --vary "x == 1" --exact --unit y=cm',
        'fit three.csv "y = a*x" --subject-to "a >= 1" --subject-to "a <= 0"',
        'fit three.csv "y ~ x" --loss squared --loss absolute',
        'fit plates.csv "od = logistic4(conc)" --by plate',
        "score frost.csv frost sharp --loss log --by site",
        f'compare three.csv y {CANDIDATES} --vary "x == 1" --cost "wait: C=1, D=2" --rate loss=1 --rate wait=1',
        "compare frost.csv frost sharp wary --loss brier --loss log --by site --vary site",
        f"risk three.csv y {CANDIDATES}",
        "risk screening.csv label m1 m2 --loss zero_one --method all",
        "records-needed 0.02 --loss-range 0,1",
        'simulate population.csv y x --probability p --model "y ~ x" --sizes 5 --repeats 20 --fits 5',
        "inspect untidy.csv",
        'analyze-assay plate_export.csv "od = logistic4(conc)" --layout plate_layout.csv '
        "--acceptance-criteria ich-m10-ligand-binding",
    ],
)
@pytest.mark.usefixtures("wide_charts_only")
def test_text_and_report_are_translated_and_json_is_unchanged(examples_directory, line):
    text = run_command(f"--lang zh {line} --report out.html --save zh.json")
    page = html.unescape(re.sub(r"(?s)<(style|script).*?</\1>|<[^>]*>", " ", Path("out.html").read_text("utf-8")))
    assert (ENGLISH_WORD.findall(text), ENGLISH_WORD.findall(page)) == ([], [])
    assert ENGLISH_WORD.search(run_command(f"{line} --save en.json"))
    assert Path("zh.json").read_bytes() == Path("en.json").read_bytes()
    assert sy.load("en.json").to_text("zh") == sy.load("zh.json").to_text("zh") == text.rstrip("\n")


PRINT_HELP_SCRIPT = """
import contextlib, sys
from steelyard.cli.main import main
for command in sys.argv[1:]:
    sys.argv[1:] = [*command.split(), "--help", "--lang", "zh"]
    with contextlib.suppress(SystemExit):
        main()
    print(end="\\f")
"""


@pytest.fixture(scope="module")
def help_texts():
    """One process prints them all. It is not this one, in which click may have cached an English --help option."""
    commands = ["", *COMMAND_NAMES]
    arguments = [sys.executable, "-c", PRINT_HELP_SCRIPT, *commands]
    output = subprocess.check_output(arguments, encoding="utf-8", env=os.environ | {"COLUMNS": "80"})
    return dict(zip(commands, output.split("\f")[:-1], strict=True))


@pytest.mark.parametrize("command", ["", *COMMAND_NAMES])
def test_help_is_translated_and_fits_terminal_width(help_texts, command):
    text = help_texts[command]
    assert text.startswith("用法：")
    prose = [line for line in text.splitlines() if re.search("[\u4e00-\u9fff]", line) or "steelyard" not in line]
    assert [line for line in prose if ENGLISH_WORD.search(line) or (cell_len(line) > 80 and not line.isascii())] == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--lang zh fitt", "没有命令"),
        ("--lang=zh fit", "缺少命令参数"),
        ("fit --los x --lang zh", "是否想写"),
        ("fit a b --weight-kind all --lang zh", "不在"),
        ("fit a b c --lang zh", "多余"),
        ("--lang zh fit a b --level high", "不是有效的数"),
        ("--lang zh fit a b --loss", "需要一个值"),
        ("--lang zh score absent.csv y x", "找不到文件"),
        ("--lang en score absent.csv y x --loss sqared --lang zh", "是否想写 squared？"),
    ],
)
def test_errors_are_translated_at_any_lang_position(cli, line, message):
    process = cli(*line.split())
    assert (process.returncode, message in process.stderr, ENGLISH_WORD.findall(process.stderr)) == (2, True, [])


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"LANG": "zh_CN.UTF-8"}, "zh"),
        ({"LANG": "zh_CN.UTF-8", "LC_ALL": "C"}, "en"),
        ({"LANG": "en_GB.UTF-8", "LANGUAGE": "zh_CN:en"}, "zh"),
        ({"LANG": "de_DE.UTF-8"}, "en"),
    ],
)
def test_default_language_follows_locale(monkeypatch, variables, expected):
    for name in ("LANGUAGE", "LC_ALL", "LC_MESSAGES", "LANG"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert get_language() == expected


def test_lang_option_overrides_locale(cli, monkeypatch):
    monkeypatch.setenv("LANGUAGE", "zh")
    assert (cli("--help").stdout[:2], cli("--help", "--lang", "en").stdout[:5]) == ("用法", "Usage")


def test_gbk_output_escapes_unencodable_characters(examples_directory, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "gbk")
    arguments = shlex.split("-m steelyard score three.csv y x --unit y=cm --lang zh")
    assert "得分为 0.666667 cm\\xb2" in subprocess.check_output([sys.executable, *arguments], encoding="gbk")


@pytest.mark.usefixtures("wide_charts_only")
def test_result_methods_inherit_language():
    fit = sy.fit(DATA, "y = a*x + b", lang="zh")
    assert "该样本" in repr(fit.invert([1.5]))
    assert "optimal, and" not in fit.to_html()
    assert "Objective" in fit.to_html(lang="en")
    with pytest.raises(sy.InputError, match="没有名为 x 的列"):
        fit.predict({"z": [1]})


def test_task_lang_applies_to_errors(examples_directory):
    Path("zh.toml").write_text('command = "fit"\ndata = "three.csv"\nmodel = "y ~ x"\nloss = "sqared"\nlang = "zh"\n')
    with pytest.raises(sy.InputError, match=r"zh\.toml 中：没有名为 sqared 的损失"):
        sy.run("zh.toml")


def test_table_columns_align_with_wide_characters():
    text = sy.compare(DATA, "y", {"甲方案": "x/2 + 7/6", "D": "x/2 + 5/4"}, lang="zh").to_text()
    table = text[text.index("  候选方案") :].split("\n\n")[0].splitlines()
    assert (len(table), len(set(map(cell_len, table)))) == (4, 1)


def test_spaces_are_removed_only_between_translated_phrases():
    assert translate(_("the sum of {loss}", loss=_("{loss} loss", loss="log")), "zh") == "log 损失之和"
    sentences = join_messages([_("{name} wins.", name="甲 乙"), _("It is approximate.")])
    assert translate(sentences, "zh") == "甲 乙 胜出。这是近似结果。"


@pytest.mark.parametrize("width", range(12, 24))
def test_wrapping_respects_width_and_line_breaking_rules(width):
    text = "每条记录的损失，如 squared（默认）、absolute 或 log。加权损失的汇总方式：求和，或求平均。"
    lines = wrap_text(text, width).splitlines()
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
    assert all(cell_len(line) <= width and line[0] not in "，。、：）" and line[-1] != "（" for line in lines)
