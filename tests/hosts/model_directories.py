"""Creates model directories, with no weights, for vLLM's gpt-oss and Mistral renderers.

Run it in vLLM's environment:

    python -m tests.hosts.model_directories O200K_BASE_FILE OUTPUT_DIRECTORY
"""

import json
import os
import shutil
import sys
from importlib.resources import files
from pathlib import Path

import openai_harmony
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

LAST_HARMONY_TOKEN_ID = 200_018


def write_model_config(directory, architecture, model_type, vocabulary_size):
    config = {
        "architectures": [architecture],
        "model_type": model_type,
        "vocab_size": vocabulary_size,
        "num_hidden_layers": 2,
        "torch_dtype": "bfloat16",
    }
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))


def create_mistral_directory(directory):
    write_model_config(directory, "MistralForCausalLM", "mistral", 131_072)
    tokenizer_path = files("mistral_common") / "data/tekken_240911.json"
    shutil.copy(tokenizer_path, directory / "tekken.json")


def create_harmony_directory(directory, vocabulary_path):
    write_model_config(directory, "GptOssForCausalLM", "gpt_oss", 201_088)
    vocabulary_path = shutil.copy(vocabulary_path, directory / "o200k_base.tiktoken")
    os.environ["TIKTOKEN_ENCODINGS_BASE"] = str(directory)
    encoding = openai_harmony.load_harmony_encoding("HarmonyGptOss")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=TikTokenConverter(str(vocabulary_path)).converted()
    )
    special_tokens = [
        encoding.decode([token_id])
        for token_id in range(len(tokenizer), LAST_HARMONY_TOKEN_ID + 1)
    ]
    tokenizer.add_tokens(special_tokens, special_tokens=True)
    tokenizer.eos_token = "<|return|>"
    tokenizer.save_pretrained(directory)


if __name__ == "__main__":
    create_mistral_directory(Path(sys.argv[2], "mistral"))
    create_harmony_directory(Path(sys.argv[2], "harmony"), Path(sys.argv[1]))
