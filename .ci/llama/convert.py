"""Turn a SmolLM2 checkpoint into an 8-bit GGUF file: `convert.py FOLDER OUTPUT`.

conda-forge's llama.cpp has no converter, and the one in llama.cpp's source needs PyTorch.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, in which the weights are stored)
import numpy as np
from safetensors import safe_open

Q8 = gguf.GGMLQuantizationType.Q8_0


def describe_network(writer, config):
    for add, key in {
        writer.add_block_count: "num_hidden_layers",
        writer.add_embedding_length: "hidden_size",
        writer.add_feed_forward_length: "intermediate_size",
        writer.add_head_count: "num_attention_heads",
        writer.add_head_count_kv: "num_key_value_heads",
        writer.add_layer_norm_rms_eps: "rms_norm_eps",
        writer.add_context_length: "max_position_embeddings",
        writer.add_rope_freq_base: "rope_theta",
        writer.add_bos_token_id: "bos_token_id",
        writer.add_eos_token_id: "eos_token_id",
    }.items():
        add(config[key])


def describe_tokenizer(writer, tokenizer):
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    tokens = [by_id[number] for number in range(len(by_id))]
    control = {added["content"] for added in tokenizer["added_tokens"]}
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in control else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)


def pair_rotary_rows(matrix, head_size):
    """Transformers rotates row i of a head with row i + head_size / 2; llama.cpp rotates neighbours."""
    within = np.arange(head_size).reshape(2, -1).T.ravel()
    return matrix[[start + row for start in range(0, len(matrix), head_size) for row in within]]


def convert(folder, output):
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(output, "llama")
    describe_network(writer, config)
    describe_tokenizer(writer, json.loads((folder / "tokenizer.json").read_bytes()))
    renaming = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with safe_open(folder / "model.safetensors", "numpy") as checkpoint:
        for source in checkpoint.offset_keys():
            name = renaming[source.removesuffix(".weight")] + ".weight"
            weights = checkpoint.get_tensor(source).astype(np.float32)
            if name.endswith(("attn_q.weight", "attn_k.weight")):
                weights = pair_rotary_rows(weights, config["hidden_size"] // config["num_attention_heads"])
            kind = Q8 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
            writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(*map(Path, sys.argv[1:]))
