"""What the launchers refuse before reserving anything. tests/engines runs the engines."""

import pytest

from rayquota import RayquotaError
from rayquota.engines import launch_vllm, launch_xdit


@pytest.mark.parametrize(
    ("launch", "arguments", "message"),
    [
        (launch_vllm, {"tensor_parallel_size": 0}, "tensor_parallel_size must be a whole number"),
        (launch_vllm, {"pipeline_parallel_size": "2"}, "pipeline_parallel_size must be a whole"),
        (launch_vllm, {"data_parallel_size": 2}, "once for each replica"),
        (launch_vllm, {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}, "'mp'"),
        (launch_xdit, {"ulysses_degree": 1.5}, "ulysses_degree must be a whole number"),
        (launch_xdit, {"data_parallel_degree": 2}, "once for each replica"),
        (launch_xdit, {"use_ray": True}, "xDiT's own Ray launcher"),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused_not_rewritten(launch, arguments, message):
    with pytest.raises(RayquotaError, match=message):
        launch("model", gpu_memory="20GiB", **arguments)
