"""One call each to run vLLM or xDiT on Ray, on a share of distinct cards.

The engines are imported only in the actors, so install them where the cards are:
`pip install '.[vllm]'` or `pip install '.[xfuser]'`.
"""

from rayquota.engines.vllm import VllmEngine, launch_vllm
from rayquota.engines.xdit import XditPipeline, launch_xdit

__all__ = ["VllmEngine", "XditPipeline", "launch_vllm", "launch_xdit"]
