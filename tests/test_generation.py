"""A quota changes no result: a small transformer generates the same tokens inside and outside one.

Only a real card can show that, under `make gpu-check`. On the simulator, where kernels compute
nothing and the tokens mean nothing, this is a rehearsal of the same calls.
"""

from importlib.util import find_spec

import pytest
from harness import GiB

pytestmark = pytest.mark.one_card

STEPS = 32
MODEL = """
    import torch
    from torch import nn

    WORDS, WIDTH, HEADS, LAYERS, POSITIONS = 1024, 256, 4, 4, 64

    def sdpa(*inputs):
        by_head = (tensor.transpose(1, 2) for tensor in inputs)
        return nn.functional.scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2)

    def flash_attn(*inputs):
        from flash_attn import flash_attn_func
        return flash_attn_func(*inputs, causal=True)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
            self.out = nn.Linear(WIDTH, WIDTH)
            self.mlp = nn.Sequential(
                nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1024), nn.GELU(), nn.Linear(1024, WIDTH)
            )

        def forward(self, x):
            inputs = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
            x = x + self.out(globals()[attention](*inputs).flatten(2))
            return x + self.mlp(x)

    @torch.inference_mode()
    def generate(steps, device):
        torch.manual_seed(0)
        words, positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        body = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.Linear(WIDTH, WORDS))
        nn.ModuleList([words, positions, body]).half().to(device)
        tokens = torch.tensor([[1, 2, 3]]).to(device)
        for _ in range(steps):
            logits = body(words(tokens) + positions.weight[: tokens.shape[1]])
            tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
        return tokens[0, 3:].tolist()
"""


@pytest.mark.parametrize("attention", ["sdpa", "flash_attn"])
def test_a_transformer_generates_the_same_tokens_in_a_quota(node, attention):
    if attention == "flash_attn" and not find_spec("flash_attn"):
        pytest.skip("flash-attn is not installed")
    outside, inside = node.process(), node.member(3 * GiB, context=False)
    for process in outside, inside:
        process(MODEL, attention=attention, steps=STEPS)
    with pytest.raises(Exception, match="out of memory"):
        inside("torch.empty(3 * GiB, dtype=torch.uint8, device='cuda')")

    expected = outside("generate(steps, 'cuda')")
    assert inside("generate(steps, 'cuda')") == expected
    assert len(expected) == STEPS
    assert inside("torch.cuda.memory_reserved()") < inside.used() <= 3 * GiB
    if not node.simulator:
        assert len(set(expected)) > STEPS // 2, "tokens this alike would prove little"


def test_the_model_says_enough_to_compare(node):
    """On the CPU, so that a real card's first run can't fail for want of variety."""
    process = node.process()
    process(MODEL, attention="sdpa", steps=STEPS)
    assert len(set(process("generate(steps, 'cpu')"))) > STEPS * 3 // 4
