import sys
from collections import namedtuple
from pathlib import Path

import pytest

from foldnorm.cli import main
from foldnorm.cli.compare import isolation, speed

Result = namedtuple("Result", "status out err")


@pytest.fixture
def command(tmp_path, monkeypatch, device, capsys):
    """Runs the command as it is. A `Path` or an option is passed on, other text put in a file."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        words = []
        for index, argument in enumerate(arguments):
            if isinstance(argument, str) and "\n" in argument:
                words.append(f"file {index}.py")
                Path(words[-1]).write_text(argument)
            else:
                words.append(str(argument))
        return Result(main(["compare", "--device", device, *words]), *capsys.readouterr())

    return run


@pytest.fixture
def judge(command, monkeypatch):
    """The command without its child processes and its timing, which are most of its time."""

    def in_this_process(work, say, seconds):
        if isinstance(answer := isolation.answer_of(work, say), Exception):
            raise answer
        return answer

    monkeypatch.setattr(isolation, "run", in_this_process)
    monkeypatch.setattr(speed, "report", lambda *arguments: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return command
