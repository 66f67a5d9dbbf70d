"""Folders of labelled data, and the checkpoints and programs of language models."""

import contextlib
import io
import json
import shutil
from itertools import product

import numpy as np
import pytest
from PIL import Image

import systolica
from systolica import demo
from systolica.api import datasets, labels
from systolica.api.language import compiling
from systolica.api.language.checkpoint import Checkpoint
from systolica.errors import Error
from tests.fuzz.damage import damaged_bytes, damaged_json, damaged_text, refusals
from tests.fuzz.test_machine_files import members_of, write_damaged
from tests.language import checkpoints


def test_a_damaged_folder_of_data_is_refused_or_read(tmp_path):
    program = systolica.compile(demo.MODEL)
    (slot,) = program.inputs
    pixels = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)
    sound = {}
    for name in "0/a.png", "1/b.jpg", "2/c.bmp", "2/d.gif", "3/e.tiff", "3/f.webp", "4/g.npy":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        if name.endswith("npy"):
            np.save(tmp_path / name, np.zeros(slot.shape, slot.dtype))
        else:
            Image.fromarray(pixels).save(tmp_path / name)
        sound[name] = (tmp_path / name).read_bytes()
    table = "\n".join(["file,label", *(f"{name},{name[0]}" for name in sound)]).encode()
    arrays = io.BytesIO()
    np.savez(arrays, inputs=np.zeros((2, *slot.shape), slot.dtype), labels=[1, 2])
    sound |= {"data.npz": arrays.getvalue()}

    def read(r):
        for name, content in sound.items():
            (tmp_path / name).write_bytes(content)
        (tmp_path / datasets.TABLE).unlink(missing_ok=True)
        name = r.choice([*sound, *[datasets.TABLE] * 6])
        if name == datasets.TABLE:
            (tmp_path / name).write_bytes(r.choice([damaged_text, damaged_bytes])(r, table))
        else:
            (tmp_path / name).write_bytes(damaged_bytes(r, sound[name]))
        data = datasets.open_dataset(tmp_path / name if name == "data.npz" else tmp_path)
        classes, _ = labels.to_classes(data.labels, 10, None, 0)
        (stack,) = data.take(slice(None), program.inputs, program.images)
        assert stack.shape == (len(classes), *slot.shape)

    assert 0.3 < refusals(250, read) < 1


SMALL = {"num_hidden_layers": 1, "n_layer": 1, "eos_token_id": 256}
ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}
ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def with_header(r, content):
    """A safetensors file with one wrong entry in its header."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(damaged_json(r, json.loads(content[8:end]))).encode()
    return len(header).to_bytes(8, "little") + header + content[end:]


@pytest.mark.parametrize("kind", checkpoints.SETTINGS)
def test_a_damaged_checkpoint_is_refused_or_gives_logits(tmp_path, kind):
    settings = (
        checkpoints.SETTINGS[kind] | SMALL | ({"rope_scaling": ROPE} if kind == "llama" else {})
    )
    sound = checkpoints.write(tmp_path / "sound", settings)
    (sound / "model.safetensors").rename(sound / "part.safetensors")
    index = {"weight_map": {"all": "part.safetensors"}}
    (sound / "model.safetensors.index.json").write_text(json.dumps(index))
    names = sorted(path.name for path in sound.iterdir())

    def read(r):
        folder = shutil.copytree(sound, tmp_path / "damaged", dirs_exist_ok=True)
        path = folder / r.choice([*names, *["config.json"] * 4])
        content = path.read_bytes()
        if r.random() < 0.2:
            path.write_bytes(damaged_bytes(r, content))
        elif path.suffix == ".json":
            path.write_text(json.dumps(damaged_json(r, json.loads(content))))
        else:
            path.write_bytes(with_header(r, content))
        source = Checkpoint(folder)
        assert all(file.parent == folder for file in source.files)
        assert all(type(token) is int for token in source.stops)
        source.text.decode(source.text.encode_chat([{"role": "user", "content": "Hello"}]))
        (logits,) = source.decoder.logits([[1, 2, 3]])
        assert np.isfinite(logits).all()

    assert 0.4 < refusals(50, read) < 1


def test_every_number_of_a_checkpoints_settings_has_limits(tmp_path):
    settings = checkpoints.SETTINGS["qwen3"] | SMALL
    folder = checkpoints.write(tmp_path, settings)
    del settings["rope_scaling"]

    def check(change):
        (folder / "config.json").write_text(json.dumps(settings | ROPE | change))
        with np.errstate(over="raise", invalid="raise"):
            (logits,) = Checkpoint(folder).decoder.logits([[1, 2, 3]])
        assert np.isfinite(logits).all(), change

    check({})  # If this were refused, so would all the others be.
    for name, value in product(settings | ROPE, (10**400, 2**31, 1e-320, 1e308)):
        with contextlib.suppress(Error):
            check({name: value})


def test_a_damaged_program_of_a_language_model_is_refused_or_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "SHELF", str(tmp_path / "shelf"))
    settings = checkpoints.SETTINGS["gpt2"] | SMALL | {"n_embd": 16, "n_head": 1, "n_positions": 8}
    path = tmp_path / "model.program"
    systolica.save(systolica.compile(checkpoints.write(tmp_path / "model", settings)), path)
    members = members_of(path)

    def read(r):
        write_damaged(r, path, members, within="language")
        systolica.LanguageModel(path, systolica.Device("default", "golden")).generate("Hi", 1)

    assert 0.4 < refusals(40, read) < 1
