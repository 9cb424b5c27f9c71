from pathlib import Path

from fp8lab.cli import main


def test_the_demo_passes_our_kernel_and_catches_the_planted_faults(capsys):
    assert main(["demo", "--out-dir", "pictures"]) == 0
    sound, hidden, faulty = " ".join(capsys.readouterr().out.split()).split("PLANTED FAULT")
    assert "NOISE out" in sound
    assert "wrong_constant: the kernel uses 0.1247" in hidden
    assert "e4m3" in Path("pictures/roundings/report.html").read_text("utf-8")
    assert "FAULT dk, dv: sequence 0 (length 135), rows 128-" in faulty
    parts = ("", ".summary", ".sequence0", ".sequence2", ".sequence3")  # 1 has no partial tile
    wanted = {f"{name}{part}.png" for name in ("dk", "dv") for part in parts}
    assert {path.name for path in Path("pictures").glob("*.png")} == wanted
