import json
import sys
from dataclasses import dataclass

import pytest

from sde_sim.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SDE_SIM_DEBUG", raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["sde-sim", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *capsys.readouterr())

    return run
