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


@pytest.mark.parametrize(
    ("command", "name", "text"),
    [("spectrum", "spectrum.csv", "1.5\n4\n"), ("bound", "bound.json", "[1, 4]"), ("sweep", "sweep.csv", "1.5\n4\n")],
)
def test_the_output_never_overwrites_the_input(cli, tmp_path, command, name, text):
    (tmp_path / name).write_text(text)
    result = cli(command, name, "--out", tmp_path)
    assert (result.status, (tmp_path / name).read_text()) == (2, text) and "overwrite the input" in result.err


def test_counts_may_be_written_with_an_exponent(cli, tmp_path):
    (tmp_path / "s.csv").write_text("node,weight\n1.5,0.5\n4,0.5\n")
    record = cli("bound", "s.csv", "--dim", "1e6", "--samples", "6e4", "--json").json
    assert (record["dim"], record["settings"]["samples"]) == (10**6, 60_000)
    assert cli("bound", "s.csv", "--dim", "2.5").status == 2
