"""FLUX with a transformer of the real size and no weights, and everything else tiny.

`write` makes a diffusers model folder that names two classes of this module as its components,
so programs load it as they would the real model.
"""

import json
import sys
from pathlib import Path

import diffusers
import torch
from diffusers import ModelMixin, SchedulerMixin  # noqa: F401  diffusers looks for them here.

WIDTH = 32
torch.backends.cudnn.enabled = False  # The simulator has no cuDNN.


class Transformer(diffusers.FluxTransformer2DModel):
    @classmethod
    def from_pretrained(cls, folder, **options):
        with torch.device("meta"):
            model = diffusers.FluxTransformer2DModel(
                joint_attention_dim=WIDTH, pooled_projection_dim=WIDTH
            )
        return model.bfloat16().to_empty(device="cuda")


class Scheduler(diffusers.FlowMatchEulerDiscreteScheduler):
    def index_for_timestep(self, *arguments):
        return 0  # diffusers searches for the first step with a kernel, which computes nothing.


def write(folder):
    import transformers
    from engines.models import write_tokenizer

    small = {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
    clip = transformers.CLIPTextConfig(hidden_size=WIDTH, num_hidden_layers=1, **small)
    t5 = transformers.T5Config(d_model=WIDTH, num_layers=1, **small)
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[32] * 4,
        latent_channels=16,
        shift_factor=0.1,
    )
    parts = {
        "scheduler": ("engines.models", Scheduler()),
        "text_encoder": ("transformers", transformers.CLIPTextModel(clip)),
        "text_encoder_2": ("transformers", transformers.T5EncoderModel(t5)),
        "vae": ("diffusers", vae),
    }
    index = {"_class_name": "FluxPipeline", "transformer": ["engines.models", "Transformer"]}
    (folder / "transformer").mkdir(parents=True, exist_ok=True)
    for name, (library, part) in parts.items():
        part.save_pretrained(folder / name)
        index[name] = [library, type(part).__name__]
    for name in ("tokenizer", "tokenizer_2"):
        write_tokenizer(folder / name)
        index[name] = ["transformers", "PreTrainedTokenizerFast"]
    (folder / "model_index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
