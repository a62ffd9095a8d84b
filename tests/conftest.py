import pytest
from harness import REAL_GPU, Node


@pytest.fixture
def simulate(tmp_path_factory):
    """Makes nodes of simulated cards. By default: two of 16 GiB, whose contexts cost nothing."""
    nodes = []

    def make(gpus="2x16GiB", **options):
        nodes.append(Node(tmp_path_factory.mktemp("node"), gpus, **{"context_cost": 0, **options}))
        return nodes[-1]

    yield make
    for node in nodes:
        node.close()


@pytest.fixture
def node(tmp_path_factory):
    """A node of one card, for `one_card` tests: the real one under `make gpu-check`."""
    node = Node(tmp_path_factory.mktemp("node"), None if REAL_GPU else "1x16GiB")
    yield node
    node.close()
