"""Quantised decoders on the CPU, beside llama.cpp's llama-bench. It needs the wheel and `gguf`.

Both sides get a Llama of one size with random weights: levels in groups of 32 with scales in f16,
which is Q4_0 and Q8_0, and a cache in f16. Both compute logits only for the last token.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import command
import gguf
import gpu_decoder_files
import numpy as np
import onnx
from onnx import helper, numpy_helper
from plain_models import DecoderSize
from quantised import CAPACITY, TOKENS, our_step
from side_by_side import ROUNDS, Table, median_us, processor

SIZES = {
    "135M": DecoderSize(30, 576, 9, 3, 1536, 49152),
    "1B": DecoderSize(16, 2048, 32, 8, 8192, 128256),
}
KINDS = {4: gguf.GGMLQuantizationType.Q4_0, 8: gguf.GGMLQuantizationType.Q8_0}
STEPS = 8
# The new tokens, and those before them.
WORK = {"a step": (1, TOKENS), "a prompt": (TOKENS, 0)}


def write_onnx(path: Path, size: DecoderSize, bits: int) -> None:
    gpu_decoder_files.write(path, size, bits, CAPACITY)
    model = onnx.load(path, load_external_data=False)
    products = [node for node in model.graph.node if node.op_type == "MatMulNBits"]
    for node in products:
        node.attribute.append(helper.make_attribute("accuracy_level", 4))
    model.graph.initializer.append(numpy_helper.from_array(np.array([-1]), "final"))
    last = helper.make_node("Gather", [products[-1].input[0], "final"], ["token"], "/last", axis=1)
    products[-1].input[0] = "token"
    model.graph.node.insert(len(model.graph.node) - 1, last)
    path.write_bytes(model.SerializeToString())


def write_gguf(path: Path, size: DecoderSize, bits: int) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CAPACITY)
    writer.add_embedding_length(size.width)
    writer.add_block_count(size.layers)
    writer.add_feed_forward_length(size.hidden)
    writer.add_head_count(size.heads)
    writer.add_head_count_kv(size.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_dimension_count(size.head)
    writer.add_vocab_size(size.vocabulary)
    writer.add_tokenizer_model("none")
    width, shared = size.width, size.kv_heads * size.head
    layer = {"attn_q": (width, width), "attn_output": (width, width)}
    layer |= {"attn_k": (shared, width), "attn_v": (shared, width)}
    layer |= {"ffn_gate": (size.hidden, width), "ffn_up": (size.hidden, width)}
    layer |= {"ffn_down": (width, size.hidden)}
    matrices, norms = {"token_embd": (size.vocabulary, width)}, ["output_norm"]
    for number in range(size.layers):
        matrices |= {f"blk.{number}.{name}": shape for name, shape in layer.items()}
        norms += [f"blk.{number}.attn_norm", f"blk.{number}.ffn_norm"]
    # Every matrix is the start of one list of blocks, each a scale and its levels.
    group, count = gpu_decoder_files.GROUP, size.vocabulary * width // gpu_decoder_files.GROUP
    length = 2 + group * bits // 8
    blocks = np.frombuffer(bytearray(np.random.default_rng(0).bytes(count * length)), np.uint8)
    blocks.view(np.float16)[:: length // 2] = 2.0 ** -(bits + 4)
    for name, (rows, depth) in matrices.items():
        own = blocks[: rows * depth // group * length].reshape(rows, -1)
        writer.add_tensor(f"{name}.weight", own, raw_dtype=KINDS[bits])
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def their_us(program: Path, path: Path, threads: int, new: int, past: int) -> float:
    work, runs = (f"-p 0 -n {STEPS} -d {past}", STEPS) if past else (f"-p {new} -n 0", 1)
    options = f"{work} -t {threads} -r 3 -o json".split()
    (result,) = json.loads(command.output_of(program, "-m", path, *options))
    return float(statistics.median(result["samples_ns"])) / 1e3 / runs


def compare(table: Table, name: str, bits: int, arguments: argparse.Namespace) -> None:
    options, threads = {"isa": arguments.isa, "threads": arguments.threads}, arguments.threads
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "model.onnx"), Path(folder, "model.gguf")
        write_onnx(ours, SIZES[name], bits)
        write_gguf(theirs, SIZES[name], bits)
        for work, (new, past) in WORK.items():
            run = our_step(ours, options, np.arange(new)[None], past)
            rounds = [
                (median_us(run), their_us(arguments.llama_bench, theirs, threads, new, past))
                for _ in range(arguments.rounds)
            ]
            table.add_times(f"{name} in {bits} bits, {work}", list(zip(*rounds, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path, help="the program, built for this processor")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--bits", nargs="+", type=int, choices=KINDS, default=list(KINDS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--isa", help="for kernym alone")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    table = Table(processor(), ["llama.cpp"])
    for name in arguments.sizes:
        for bits in arguments.bits:
            compare(table, name, bits, arguments)
    table.finish()


if __name__ == "__main__":
    main()
