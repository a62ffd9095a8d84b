import contextlib

import pytest

from rayquota.simulator import Simulator


@pytest.fixture
def cards():
    """Makes simulators whose contexts cost nothing unless told otherwise, and closes them."""
    with contextlib.ExitStack() as stack:
        yield lambda gpus="2x16GiB", **options: stack.enter_context(
            Simulator(gpus, **{"context_cost": 0, **options})
        )
