import pytest


def test_shares_and_figure(cli, tmp_path):
    (tmp_path / "s.csv").write_text("eigenvalue,count\n-2,1\n-0.5,2\n0,3\n0.5,3\n4,1\n")
    result = cli("spectrum", "s.csv", "--json", "--out", "out")
    assert result.json["results"][0]["shares"] == pytest.approx({"below_one": 0.8, "negative": 0.3, "zero": 0.3})
    assert (tmp_path / "out" / "spectrum.png").stat().st_size > 0
    assert "80%" in cli("spectrum", "s.csv").out


def test_center_norm_and_diagonal(cli, tmp_path):
    (tmp_path / "s.txt").write_text("1 4\n")
    assert "--center-norm" in cli("bound", "s.txt").out
    assert cli("bound", "s.txt", "--center-norm", 2, "--json").json["results"][0]["kl_mean"] == pytest.approx(20)
    assert "--diagonal" in cli("bound", "s.txt", "--model", "self-consistent").err
    assert cli("bound", "s.txt", "--model", "self-consistent", "--diagonal").status == 0
