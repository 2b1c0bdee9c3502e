"""Download SmolLM2-135M-Instruct and convert it to GGUF, without torch.

Usage: python -m tests.support.small_model OUTPUT_DIRECTORY

Writes the download to `smol/` and the model to `smol.gguf`. `empty.gguf` has the same
tokenizer and one tiny layer of zeros, so it evaluates a long prompt almost at no cost.
Its output is always empty, which every server's output parser accepts.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILE_NAMES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
)
EMPTY_MODEL_WIDTH = 32
EMPTY_MODEL_CONFIG = {
    "hidden_size": EMPTY_MODEL_WIDTH,
    "intermediate_size": EMPTY_MODEL_WIDTH,
    "max_position_embeddings": 32768,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "num_key_value_heads": 1,
}


def write_architecture(writer, config):
    writer.add_name(REPOSITORY.split("/")[-1])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(
        config["hidden_size"] // config["num_attention_heads"]
    )
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def write_tokenizer(writer, tokenizer):
    model = tokenizer["model"]
    vocabulary = sorted(model["vocab"], key=model["vocab"].get)
    special_tokens = {
        token["content"] for token in tokenizer["added_tokens"] if token["special"]
    }
    token_types = [
        gguf.TokenType["CONTROL" if token in special_tokens else "NORMAL"]
        for token in vocabulary
    ]
    merges = [
        merge if isinstance(merge, str) else " ".join(merge)
        for merge in model["merges"]
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(vocabulary)
    writer.add_token_types(token_types)
    writer.add_token_merges(merges)
    writer.add_add_bos_token(False)


def read_tensors(path):
    """Yield each name and tensor of a bfloat16 safetensors file, as float32."""
    data = np.memmap(path, mode="r")
    data_start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:data_start].tobytes())
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, end = (data_start + offset for offset in entry["data_offsets"])
        bfloat16 = np.asarray(data[start:end]).view("<u2")
        yield name, (bfloat16.astype("<u4") << 16).view("<f4").reshape(entry["shape"])


def build_empty_tensors(weights_path, eos_token_id):
    """Yield the tensors of a one-layer model that always predicts `eos_token_id`.

    The layer is zero, so the logits are the row sums of the tied embedding.
    """
    for name, tensor in read_tensors(weights_path):
        shape = [EMPTY_MODEL_WIDTH] * tensor.ndim
        if "embed_tokens" in name:
            embedding = np.ones((len(tensor), EMPTY_MODEL_WIDTH), np.float32)
            embedding[eos_token_id] = 4
            yield name, embedding
        elif ".layers." not in name:  # the final norm
            yield name, np.ones(shape, np.float32)
        elif ".layers.0." in name:
            yield name, np.zeros(shape, np.float32)


def write_tensors(writer, tensors, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotary_head_counts = {
        "q_proj": config["num_attention_heads"],
        "k_proj": config["num_key_value_heads"],
    }
    for name, tensor in tensors:
        if head_count := rotary_head_counts.get(name.split(".")[-2]):
            # llama.cpp interleaves the rotary halves that Hugging Face stores apart.
            halves = tensor.reshape(head_count, 2, len(tensor) // head_count // 2, -1)
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        dtype = gguf.GGMLQuantizationType["F32" if tensor.ndim == 1 else "Q8_0"]
        gguf_name = names.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor(gguf_name, gguf.quantize(tensor, dtype), raw_dtype=dtype)


def main(output_directory):
    *json_paths, weights_path = (
        Path(hf_hub_download(REPOSITORY, name, local_dir=output_directory / "smol"))
        for name in FILE_NAMES
    )
    config, tokenizer, tokenizer_config = (
        json.loads(path.read_bytes()) for path in json_paths
    )
    empty_tensors = build_empty_tensors(weights_path, config["eos_token_id"])
    for file_name, model_config, tensors in (
        ("empty.gguf", config | EMPTY_MODEL_CONFIG, empty_tensors),
        ("smol.gguf", config, read_tensors(weights_path)),
    ):
        writer = gguf.GGUFWriter(output_directory / file_name, "llama")
        write_architecture(writer, model_config)
        write_tokenizer(writer, tokenizer)
        writer.add_chat_template(tokenizer_config["chat_template"])
        write_tensors(writer, tensors, model_config)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
