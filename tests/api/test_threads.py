"""A program does not depend on how many threads numpy may use."""

import onnx
from threadpoolctl import threadpool_limits

import systolica
from tests.compiler.onnx_float.models import Sketch


def test_a_float_model_gives_the_same_program_on_any_number_of_cores(tmp_path):
    sketch = Sketch()
    hidden = sketch.Relu(sketch.linear(sketch.data(300, 700), 700, 40))
    onnx.save(sketch.model(sketch.linear(hidden, 40, 8)), tmp_path / "model.onnx")
    samples = sketch.normal(4, 300, 700)
    programs = []
    for threads in 1, 4:
        with threadpool_limits(threads, "blas"):
            programs.append(systolica.compile(tmp_path / "model.onnx", calibration=samples))
    assert programs[0].weights == programs[1].weights
    assert programs[0].image == programs[1].image
