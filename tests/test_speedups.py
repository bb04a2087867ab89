"""The script that draws the README's picture keeps losses and failures."""

import matplotlib.image
import speedups

SPACED = """a warning from some library
workload                XLA ms   ours ms  speed-up    GB/s  first call s
fast                    1305.2      66.8     19.50    10.6  5.9 (XLA 2.7)
slow                     276.1     383.3      0.72    30.5  1.7 (XLA 0.7)
broken              FAILED AssertionError: Not equal to tolerance
2 right; geomean 3.75x XLA; worst slow 0.72x
"""
BARRED = """| workload | jax.jit | C | speed-up | first call, s |
| --- | --: | --: | --: | --: |
| fast | 9.0 |  | 3.0 | 3.2 (2.8) |
"""


def test_tables_become_the_data_file_and_the_picture(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text(SPACED)
    (tmp_path / "b").write_text(BARRED)
    files = ["--data", "data.csv", "-o", "out.png"]
    speedups.main(["--libraries", "a", "--npbench", "a", "b", "b", "--workloads", "b", *files])
    rows = (tmp_path / "data.csv").read_text().split()
    assert rows[1:4] == ["libraries,broken,failed", "libraries,fast,19.5", "libraries,slow,0.72"]
    assert {"npbench,fast,3", "workloads,fast,3"} < set(rows)
    assert "3 programs, 1 failed: median 10.1, geometric mean 3.7" in capsys.readouterr().out
    assert matplotlib.image.imread("out.png").std() > 0.05
