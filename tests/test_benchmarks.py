"""The benchmark, on the demo's model."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import systolica
from benchmarks import __main__ as benchmark
from benchmarks import bare_array, measure, speed, tables
from systolica import demo
from tests import small_models
from tests.tflite_builder import TfliteBuilder


def test_the_page_gets_measured_figures(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MATMULS", [(64, 64, 64)])
    monkeypatch.setattr(tables, "MEASURED_BOARDS", ["ulx3s-25f"])
    monkeypatch.setattr(speed, "table", lambda *_: {"speed": tables.Table(notes=["In time."])})
    page = Path(shutil.copy(benchmark.ROOT / "docs" / "benchmarks.md", tmp_path))
    before = page.read_text("utf-8")
    shutil.copy(demo.MODEL, tmp_path)
    small_models.float_onnx(tmp_path / "float.onnx")
    (tmp_path / "empty.tflite").touch()
    assert benchmark.main(["--models", str(tmp_path), "--page", str(page)]) == 0

    after = page.read_text("utf-8")
    cycles = systolica.Device().run(systolica.compile(demo.MODEL), np.load(demo.DIGITS)[0]).cycles
    row = re.search(r"\| `digits`.*", after)[0].replace(",", "").split("|")
    limit, ours, _, u55, _, ratio = row[2:8]
    assert (int(limit), int(ours)) == ((144 + 144 + 512 + 5120) // 16, cycles)
    assert float(ratio) == round(int(u55) / cycles, 2)
    assert f"the 1 models with a ratio, the Ethos-U55 takes **{ratio.strip()} times**" in after
    assert re.search(r"\| 64×64×64 \| +1,024 \|.* 2,412 \|", after)
    wide = re.search(r"wide-matmuls -->\n.*\n.*\n(.*)", after)[1].split("|")[2:5]
    assert all(1 < float(times) < most for times, most in zip(wide, [2.2, 2.2, 4.4], strict=True))
    assert "| `float`" in after
    assert "speed -->\nIn time." in after
    mhz, cycles, rate = re.search(r"`ulx3s-25f`, `digits`.*", after)[0].split("|")[1:4]
    assert rate.strip() == f"{float(mhz) * 1e6 / int(cycles.replace(',', '')):,.0f}"
    assert "`empty` is refused: the file is empty" in after
    assert after.partition("## Method")[2] == before.partition("## Method")[2] != ""


def test_every_speed_target_gets_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "REPEATS", 1)
    monkeypatch.setattr(speed, "CYCLES_FOR_EACH_CORE", 20_000)
    monkeypatch.setattr(bare_array, "cycles_a_second", lambda config: 1e12)
    model = Path(shutil.copy(demo.MODEL, tmp_path / "mlperf_mobilenet_v2.tflite"))
    rows = speed.table(systolica.Device(), [model], model)["speed"].rows
    assert [row["Target"] for row in rows if "stack" not in row["Work"]] == (
        ["≥ 300,000", "≥ 25%", "≤ 0.2 s", "≤ 1.5 s", "≤ 5 ms", "≤ 3 s"]
    )
    assert (len(rows), rows[1]["Met"]) == (6 + (speed.cores() > 1), "NO")
    for flat in True, False:
        assert "posedge clk" in bare_array.verilog(systolica.Config(rows=4, cols=4), flat)


@pytest.mark.parametrize(("operator", "counts"), [("TANH", True), ("L2_NORMALIZATION", False)])
def test_only_float_edges_may_run_on_the_host(operator, counts, tmp_path):
    model = TfliteBuilder()
    x = model.input((1, 8), "float32")
    for step, kind in [("QUANTIZE", "int8"), (operator, "int8"), ("DEQUANTIZE", "float32")]:
        y = model.tensor((1, 8), kind, scale=2**-7 if kind == "int8" else None)
        model.add(step, [x], x := y)
    (tmp_path / "edges.tflite").write_bytes(model.finish(x))
    run = measure.model(systolica.Device("default", "golden"), tmp_path / "edges.tflite")
    assert run.result.host_ops and run.all_on_chip == counts
