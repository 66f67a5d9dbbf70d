"""A classifier's accuracy on labelled data: as the machine computes it, and as its file does."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from systolica.api import executors, files, models, programs
from systolica.api.datasets import Dataset, open_dataset
from systolica.api.device import Device, require_config
from systolica.api.formats.model import Model
from systolica.api.images import override
from systolica.api.labels import Classes, require_same_numbering, to_classes
from systolica.api.language import is_checkpoint
from systolica.api.predictions import Job, Source, Tasks, batch_and_classes, predict
from systolica.errors import Error
from systolica.isa import program_file
from systolica.isa.config import Config
from systolica.isa.program import Preprocessing, Program, Slot
from systolica.progress import Progress, stage
from systolica.sim.backends import canonical, config_for

if TYPE_CHECKING:
    from systolica.api.language.model import Perplexity

COMPILING = ("allow_host", "dump_ir", "memory", "tolerance")
"""The keywords of ``compile`` that ``open_model`` does not take."""


@dataclass(frozen=True)
class Evaluation:
    """The class of each sample: by its label, by the program, and by the source model."""

    labels: Classes
    predictions: Classes
    reference_predictions: Classes | None
    """None for a compiled program, which does not hold its source."""
    notes: tuple[str, ...] = ()
    """What had to be assumed about the labels."""

    @property
    def samples(self) -> int:
        """How many were classified."""
        return len(self.labels)

    @property
    def top1(self) -> float:
        """The share that the program gets right, from 0 to 1."""
        return float(np.mean(self.predictions == self.labels))

    @property
    def reference_top1(self) -> float | None:
        """The share that the source model gets right."""
        return self._share_of_reference(self.labels)

    @property
    def agreement(self) -> float | None:
        """The share for which the program and the source model give the same class."""
        return self._share_of_reference(self.predictions)

    def _share_of_reference(self, classes: Classes) -> float | None:
        if self.reference_predictions is None:
            return None
        return float(np.mean(self.reference_predictions == classes))


def evaluate(
    model: str | Path | Program,
    data: str | Path | Mapping[str, Any],
    config: Config | str | Path | None = None,
    *,
    backend: str = "golden",
    labels: str | Path | Sequence[str] | None = None,
    label_offset: int | None = None,
    allow_clipping: bool = False,
    executor: Executor | None = None,
    progress: Progress | None = None,
    **compile_options: Any,
) -> "Evaluation | Perplexity":
    """Measure a classifier's top-1 accuracy, beside that of its source model.

    For a language model, ``data`` is a text file, and the result is a ``Perplexity``.

    Args:
        model: A model's file, a program's file, or a ``Program``. Its first output has the scores.
        data: A ``.npz`` file or a dict, with ``inputs`` and ``labels``; or a folder of images,
            with a ``labels.csv`` or a subfolder for each class.
        config: The config to compile for. A program brings its own, and so does a board.
        backend: Any that gives values. All give the same, and ``golden`` is the fastest.
        labels: The names of the model's classes in order, or a file with one on each line.
        label_offset: Is added to each label's number: 1 for a model with a background class.
        allow_clipping: Accept floats that lie mostly outside the range of their input.
        executor: Any ``concurrent.futures.Executor``. The default is a process for each core.
        progress: Is told the share that is done.
        compile_options: The keywords of ``compile``, such as ``calibration``.

    Returns:
        ``samples``, ``top1``, ``reference_top1`` and ``agreement``, and each sample's classes.

    Raises:
        Error: The model is no classifier, or the data or its labels do not fit it.

    Example:
        ``systolica.evaluate("net.onnx", "test/", calibration="photos/").top1``
    """
    require_values(backend)
    if _is_language_model(model):
        return _perplexity(model, data, config, backend, compile_options)
    dataset = open_dataset(data)
    source = None
    images = None
    if isinstance(model, Program) or programs.is_loadable(files.as_path(model)):
        images = compile_options.pop("images", None)
        if compile_options:
            raise Error(f"{min(compile_options)} is for models: this is a program")
        program = model if isinstance(model, Program) else programs.load(model)
        require_config(program, Config.parse(config or program.config))
    else:
        chosen = config_for(backend, config) or Config.parse("default")
        later = {key: compile_options.pop(key) for key in COMPILING if key in compile_options}
        source = models.open_model(model, **compile_options)
        program = source.compile(chosen, **later)
    return classify(
        source,
        program,
        dataset,
        images=images,
        backend=backend,
        labels=labels,
        label_offset=label_offset,
        allow_clipping=allow_clipping,
        executor=executor,
        progress=progress,
    )


def _is_language_model(model: str | Path | Program) -> bool:
    if isinstance(model, Program):
        return model.language is not None
    return is_checkpoint(files.as_path(model)) or program_file.is_language_model(model)


def _perplexity(
    model: str | Path | Program,
    data: Any,
    config: Config | str | Path | None,
    backend: str,
    options: Mapping[str, Any],
) -> "Perplexity":
    from systolica.api.language.model import LanguageModel

    if unknown := options.keys() - {"weight_bits", "context", "tolerance"}:
        raise Error(f"{min(unknown)} is not for language models")
    with files.reading(files.as_path(data)):
        text = files.read_text(files.as_path(data))
    if not isinstance(model, Program) and programs.is_loadable(files.as_path(model)):
        model = programs.load(model)
    own = model.config if isinstance(model, Program) else None
    with Device(config or own, backend) as device:
        return LanguageModel(model, device, **options).perplexity(text)


def require_values(backend: str) -> None:
    """Refuse a back end that cannot classify."""
    if canonical(backend) == "timing":
        raise Error("timing gives no values, so it has no accuracy")


def classify(
    model: Model | None,
    program: Program,
    dataset: Dataset,
    *,
    images: Preprocessing | None,
    backend: str,
    labels: str | Path | Sequence[str] | None,
    label_offset: int | None,
    allow_clipping: bool,
    executor: Executor | None,
    progress: Progress | None = None,
) -> Evaluation:
    """:func:`evaluate`, once the model is compiled and the data is open."""
    batch, count = batch_and_classes(program)
    names = _class_names(labels, program.outputs[0], count)
    with files.reading(dataset.name):
        classes, note = to_classes(dataset.labels, count, names, label_offset or 0)
    settings = override(program.images, images or Preprocessing())
    tasks = Tasks(dataset, program, batch, settings, allow_clipping)
    job = Job(program, backend, Source.of(model, program) if model else None)
    outcomes = executors.spread(predict, job, tasks, executor)
    if executor is None and canonical(backend) != "golden":
        # A simulator uses all cores by itself, and a board serves one process.
        outcomes = enumerate(predict(job, task) for task in tasks)
    done = {}
    with stage("Evaluating") as report:
        report(0)
        for position, outcome in outcomes:
            done[position] = outcome
            (progress or report)(len(done) / len(tasks))
    # The last batch may have been filled up with repeats.
    predicted = np.concatenate([done[position] for position in sorted(done)])[: len(classes)]
    if label_offset is None:
        with files.reading(dataset.name):
            require_same_numbering(classes, predicted[:, -1])
    reference = predicted[:, 1] if model else None
    return Evaluation(classes, predicted[:, 0], reference, (note,) if note else ())


def _class_names(
    labels: str | Path | Sequence[str] | None, scores: Slot, count: int
) -> list[str] | None:
    if labels is None:
        return None
    if isinstance(labels, str | Path):
        return files.read_labels(Path(labels), scores)
    if len(labels) != count:
        raise Error(f"got {len(labels):,} names, but the model has {count:,} classes")
    return [str(name) for name in labels]
