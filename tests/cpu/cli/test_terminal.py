"""Every command's text, at the width that COLUMNS gives."""

import re
from pathlib import Path

import pytest

from safe_modules import cli
from safe_modules.fixes import CATALOGUE
from safe_modules.testing import run_ranks

FIXTURES = Path(__file__).parents[2] / "fixtures"
COMMANDS = ["list", "doctor", "run", "check", "explain", "verify", "check-config"]


def _main(arguments):
    try:
        return cli.main(arguments)
    except SystemExit as exit:
        return exit.code


@pytest.fixture
def printed(monkeypatch, capfd):
    def run(columns, *arguments):
        monkeypatch.setenv("COLUMNS", str(columns))
        run_ranks(_main, 1, list(map(str, arguments)), backend=None)
        lines = capfd.readouterr().out.splitlines()
        assert lines and not [line for line in lines if len(line) > columns and " " in line.strip()]
        return lines

    return run


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_has_a_description_and_an_example(printed, command):
    _, description, *_, examples = "\n".join(printed(80, *command, "--help")).split("\n\n")
    assert description.endswith(".") and examples.startswith(f"examples:\n  {' '.join(['safe-modules', *command])}")


@pytest.mark.parametrize("columns", [60, 80, 140])
def test_list_has_one_line_for_each_fix(printed, monkeypatch, columns):
    monkeypatch.setenv("SAFE_MODULES_DISABLE", "all")
    lines = printed(columns, "list")
    assert [line.split()[0] for line in lines[: len(CATALOGUE)]] == [fix.id for fix in CATALOGUE]
    assert len(lines) < len(CATALOGUE) + 8 and max(map(len, lines)) > columns - 12


@pytest.mark.parametrize("columns", [50, 80])
def test_the_other_commands_wrap(printed, monkeypatch, tmp_path, columns):
    monkeypatch.setenv("SAFE_MODULES_ONLY", "peft")
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2}, "gradient_cliping": 1}')
    (tmp_path / "log").write_text("x " * 99 + "Expected to have finished reduction\nsafe_modules: [torch.torn-file] so")
    printed(columns, "doctor", "torch")
    printed(columns, "check-config", tmp_path / "ds.json")
    printed(columns, "verify", FIXTURES / "format-1-torn")
    for subject in ("torch.ddp-unused-parameters", tmp_path / "log", FIXTURES / "report-1"):
        printed(columns, "explain", subject)


def test_one_page_lists_every_environment_variable():
    source = "".join(path.read_text() for path in Path(cli.__file__).parents[1].rglob("*.py"))
    page = (Path(__file__).parents[3] / "docs" / "environment.md").read_text()
    assert set(re.findall(r"\bSAFE_MODULES_[A-Z_]+", source)) == set(re.findall(r"^\| `(SAFE_MODULES_\w+)", page, re.M))
