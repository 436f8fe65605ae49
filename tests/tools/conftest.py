import sys

import pytest

from opreg.cli import main


@pytest.fixture
def here(monkeypatch, capsys):
    """Runs a command that registers and configures nothing, in this process."""

    def command(*words):
        monkeypatch.setattr(sys, "argv", ["opreg", *words])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return command
