import sde_sim as ss


def test_it_reports_the_twin_runs(cli, tmp_path):
    result = cli(
        "stability", "--task", "cls", "--hidden", 8, "--steps", 50, "--trials", 3, "--seed", 1, "--json", "--out", "o"
    )
    optimizer = ss.AdamW(lr=1e-4, weight_decay=5, betas=(0, 0.999), batch_size=3)
    runs = ss.stability.twin_runs(ss.stability.paper_task("cls", hidden=8), optimizer, steps=50, trials=3, rng=1)
    assert result.json["results"][2]["distance"] == runs.band()[0][-1]
    assert result.json["results"][2]["estimates"]["estimated"]
    assert "of 3 trials" in (tmp_path / "o" / "stability.html").read_text("utf-8")
    assert cli("stability", "--task", "mnist").status == 2
