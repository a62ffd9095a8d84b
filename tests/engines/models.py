"""Models small enough to write on the spot."""

import json
from importlib import import_module

WORDS = ["<unk>", "<pad>", "</s>", "a", "the", "of", "is"]
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "vocab_size": 1024,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
}


def write_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": 77,
        "pad_token": "<pad>",
        "eos_token": "</s>",
    }
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_llama(folder):
    """A two-layer Llama whose weights are zero."""
    import numpy
    from safetensors.numpy import save_file

    width, inner = LLAMA["hidden_size"], LLAMA["intermediate_size"]
    layer = {
        **{f"self_attn.{part}_proj": (width, width) for part in "qkvo"},
        **{f"mlp.{part}_proj": (inner, width) for part in ("gate", "up")},
        "mlp.down_proj": (width, inner),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    shapes = {"embed_tokens": (LLAMA["vocab_size"], width), "norm": (width,)}
    for index in range(LLAMA["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    weights = {f"model.{name}.weight": numpy.zeros(shape, "f2") for name, shape in shapes.items()}
    write_tokenizer(folder)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(LLAMA))
    return folder


def allow_flux():
    """diffusers loads components only from modules already imported, as calling this ensures."""


def __getattr__(name):
    """The FLUX folder's components. Importing diffusers starts CUDA, too early in a setup hook."""
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(import_module("engines.flux"), name)
