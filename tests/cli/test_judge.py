"""Compiling and ``--check`` judge a program against the user's own file and input."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

import systolica as api
from systolica.api import judge, samples
from systolica.api.formats.onnx import OnnxModel
from systolica.api.models import open_model
from systolica.isa import assembly
from tests import small_models
from tests.compiler.onnx.draft import Draft

SAMPLES = np.random.default_rng(0).random((12, 1, 3, 6, 8), np.float32)
GOLDEN = "m.onnx --calibration samples.npy --backend golden"


@pytest.fixture(autouse=True)
def model(systolica):
    small_models.float_onnx(Path("m.onnx"))
    np.save("samples.npy", SAMPLES)


@pytest.fixture
def ruined(monkeypatch):
    """The compiler gets a copy of the model whose second layer is 50% too strong."""
    damaged = onnx.load("m.onnx")
    weights = damaged.graph.initializer[1]
    weights.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights) * 1.5, weights.name))
    onnx.save(damaged, "damaged.onnx")
    source = open_model("damaged.onnx", calibration=SAMPLES)
    graph = source.graph()
    monkeypatch.setattr(OnnxModel, "graph", lambda self: graph)
    monkeypatch.setattr(OnnxModel, "layer_errors", {"second": 5.0, "first": 0.01}, raising=False)


def test_the_figure_is_kept_in_the_program_and_shown_by_every_run(systolica):
    assert (
        "on 12 calibration samples"
        in systolica("compile m.onnx --calibration samples.npy -o p").out
    )
    assert "Accuracy" in systolica("run p --backend golden").out
    found = json.loads(systolica("run p --backend timing --json").out)["accuracy"]["scores"]
    program = api.load("p")
    ours = api.Device(backend="golden").run(program, SAMPLES).outputs[0]
    originals = OnnxModel(Path("m.onnx"), False).original([[x] for x in SAMPLES])
    theirs = np.stack([outputs["scores"] for outputs in originals])
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    assert 0 < found["error"] == pytest.approx(error, rel=1e-4)
    assert assembly.assemble(assembly.disassemble(program)) == program


def test_a_ruined_model_is_refused_unless_tolerated(systolica, ruined):
    error = systolica("compile m.onnx --calibration samples.npy -o p", status=2).err
    assert "output 'scores' is" in error
    assert "'second' (over 100%), 'first' (1.0%)" in error
    assert not Path("p").exists()
    enough = error.split("--tolerance ")[1].split()[0]
    systolica(f"compile m.onnx --calibration samples.npy -o p --tolerance {enough}")
    assert api.load("p").accuracy[0].error == pytest.approx(0.5, abs=0.02)
    with pytest.raises(api.Error, match="tolerance is 30%"):
        api.compile("m.onnx", calibration=SAMPLES, tolerance=0.3)


def test_a_large_program_is_judged_on_fewer_samples(monkeypatch):
    monkeypatch.setattr(judge, "BUDGET", 1)
    assert api.compile("m.onnx", calibration=SAMPLES).accuracy[0].samples == 1


def test_made_up_samples_are_not_judged_and_give_no_values(systolica):
    program = api.compile("m.onnx", shapes_only=True, tolerance=0)
    assert program.accuracy == ()
    with pytest.raises(api.Error, match="no values"):
        api.Device(backend="golden").run(program, SAMPLES[0])
    result = api.Device().run(program, SAMPLES[0])
    assert result.cycles
    assert result.outputs == []
    api.save(program, "p")
    assert "no values" in systolica("run p -o y.npy", status=2).err
    assert "no values" in systolica("compile p -o p.c", status=2).err


def test_check_fails_for_a_real_input_that_the_program_gets_wrong(systolica):
    report = json.loads(systolica(f"run {GOLDEN} -i samples.npy --check --json").out)
    assert report["from_original"]["scores"]["error"] < 0.05
    np.save("loud.npy", SAMPLES[0] * 30)
    line = f"run {GOLDEN} -i loud.npy --allow-clipping --check"
    run = systolica(line, status=1)
    assert "far from that of m.onnx: output 'scores'" in run.err
    assert "on 1 sample" in run.out
    systolica(f"{line} --tolerance 10000%")


def test_random_input_never_fails_for_distance(systolica, monkeypatch):
    monkeypatch.setattr(judge, "require_close", lambda *arguments: None)
    assert "(not judged)" in systolica(f"run {GOLDEN} --check --tolerance 0").out


def test_check_says_what_it_compared(systolica):
    np.save("real.npy", np.random.default_rng(0).random((2, *np.load("digits.npy").shape[1:])))
    run = systolica("run digits.tflite -i real.npy --check --backend golden")
    assert "equal to LiteRT, bit for bit: 1 output of 2 samples, after quantising image" in run.out


def test_a_quantised_onnx_model_is_held_against_its_file_too(systolica, monkeypatch):
    draft = Draft(Path())
    draft.save(draft.convolve(draft.input(1, 3, 6, 6), (4, 3, 2, 2)))
    (slot,) = api.compile("model.onnx").inputs
    np.save("x.npy", samples.random([slot])[0])
    line = "run model.onnx -i x.npy --backend golden --check"
    assert "equal to ONNX Runtime's fused kernels" in systolica(line).out
    report = json.loads(systolica(f"{line} --json").out)
    assert (report["equal_to"], report["from_float"]) == (["ONNX Runtime"], None)

    # If fusing changed the meaning, the fused kernels would share the error.
    honest = OnnxModel.original

    def mirrored(self, calls):
        results = honest(self, calls)
        return [{name: np.flip(y) for name, y in outputs.items()} for outputs in results]

    monkeypatch.setattr(OnnxModel, "original", mirrored)
    assert "far from that of model.onnx" in systolica(line, status=1).err


def test_pinned_layers_reach_the_quantiser(systolica):
    def error(pins):
        report = json.loads(systolica(f"run {GOLDEN} --json {pins}").out)
        return report["accuracy"]["scores"]["error"]

    assert error("--precision first=16 --precision second=16") < error("--precision Conv=8")
    assert "third" in systolica(f"run {GOLDEN} --precision third=16", status=2).err


def test_a_folder_is_a_stack(systolica):
    Path("in/sub").mkdir(parents=True)
    digits = np.load("digits.npy")[:, 0, ..., 0].view(np.uint8) ^ 128
    for name, digit in ("a.png", 7), ("sub/b.png", 2):
        Image.fromarray(digits[digit]).save(f"in/{name}")
    Path("names.txt").write_text("\n".join("0123456789"))
    line = "run digits.tflite -i in --backend golden"
    assert "sub/b.png: 2 (" in systolica(f"{line} -o y.npy --labels names.txt").out
    assert np.load("y.npy").argmax(axis=-1).tolist() == [[7], [2]]
    assert json.loads(systolica(f"{line} --json").out)["files"] == ["a.png", "sub/b.png"]
    Path("arrays").mkdir()
    assert "holds no images" in systolica("run digits.tflite -i arrays", status=2).err
    np.save("arrays/x.npy", np.load("digits.npy")[4])
    systolica("run digits.tflite -i arrays --backend golden -o y.npy")
    assert np.load("y.npy").argmax(axis=-1).tolist() == [[4]]
    error = systolica("run digits.tflite -i arrays -o arrays/x.npy", status=2).err
    assert "would overwrite" in error


@pytest.mark.parametrize("command", ["run", "compile"])
def test_external_weights_are_not_overwritten(systolica, command):
    options = {"save_as_external_data": True, "location": "weights.npy", "size_threshold": 0}
    onnx.save(onnx.load("m.onnx"), "e.onnx", **options)
    before = Path("weights.npy").read_bytes()
    error = systolica(f"{command} e.onnx --calibration samples.npy -o weights.npy", status=2).err
    assert "would overwrite the input weights.npy" in error
    assert Path("weights.npy").read_bytes() == before


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tolerance": -1}, "not below 0"),
        ({"tolerance": float("nan")}, "not below 0"),
        ({"tolerance": "30%"}, "a share such as"),
        ({"precision": {"Conv": 12}}, "8, 16 or 32 bits"),
        ({"precision": ["Conv"]}, "is a dict"),
        ({"precision": {"*": 16}}, "comes quantised"),
    ],
)
def test_bad_keywords_are_named(keywords, message):
    with pytest.raises(api.Error, match=message):
        api.compile("digits.tflite", **keywords)
