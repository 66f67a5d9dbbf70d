"""Embed sentences with all-MiniLM-L6-v2 on the RTL, and rank them by how like the first they are.

    pip install ".[sentences]"
    python examples/embed_sentences.py "Is it going to rain?" "Take an umbrella." "Two is prime."

The model (90 MB) comes from Hugging Face, and is quantised with the lines of sentences.txt. Its
output is a vector for each token; their mean is the sentence's embedding.
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import systolica

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "How do I keep my houseplants alive?",
    "The stock market fell sharply on Monday.",
    "Water a fern when its soil feels dry.",
    "He fixed the puncture and cycled home.",
    "Most cacti want a bright windowsill.",
]


class Embedder:
    """The model, quantised and compiled for sentences of ``tokens`` tokens."""

    def __init__(self, config, tokens):
        self.model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
        self.tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        self.tokenizer.enable_padding(length=tokens)
        self.tokenizer.enable_truncation(tokens)
        typical = Path(__file__).with_name("sentences.txt").read_text("utf-8").splitlines()
        self.program = systolica.compile(self.model, config, calibration=self.tokenize(typical))

    def tokenize(self, sentences):
        """The model's inputs by name, each with a row for a sentence."""
        encodings = self.tokenizer.encode_batch(sentences)
        return {
            "input_ids": np.array([each.ids for each in encodings], np.int64),
            "attention_mask": np.array([each.attention_mask for each in encodings], np.int64),
            "token_type_ids": np.array([each.type_ids for each in encodings], np.int64),
        }

    def embed(self, device, sentences):
        """The embeddings from ``device``, and the result of its run."""
        inputs = self.tokenize(sentences)
        # The program takes a batch of one. A further leading axis stacks the sentences.
        stacks = [inputs[slot.name][:, None] for slot in self.program.inputs]
        result = device.run(self.program, *stacks)
        return pool(result.outputs[0][:, 0], inputs["attention_mask"]), result

    def embed_in_float(self, sentences):
        """The embeddings from ONNX Runtime."""
        inputs = self.tokenize(sentences)
        vectors = onnxruntime.InferenceSession(self.model).run(None, inputs)[0]
        return pool(vectors, inputs["attention_mask"])


def pool(vectors, mask):
    """The direction of the mean of each sentence's tokens."""
    sums = (vectors * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="a query, then the rest")
    parser.add_argument("--tokens", type=int, default=128, help="the length to pad or cut to")
    parser.add_argument(
        "--backend", default="verilator", choices=["verilator", "golden"], help="golden is quicker"
    )
    args = parser.parse_args()

    with systolica.Device("default", args.backend) as device:
        embedder = Embedder(device.config, args.tokens)
        ours, result = embedder.embed(device, args.sentences)

    floats = embedder.embed_in_float(args.sentences)
    likeness = ours @ ours[0]
    print(args.sentences[0])
    for index in 1 + np.argsort(-likeness[1:]):
        print(f"  {likeness[index]:6.3f}  {args.sentences[index]}")
    print(f"Mean cosine with the float embeddings: {(ours * floats).sum(axis=1).mean():.4f}")
    print(f"On the host: {', '.join(result.host_ops)}")
    if result.cycles:
        print(f"{result.cycles:,} cycles a sentence, {result.utilization:.1%} utilisation")


if __name__ == "__main__":
    main()
