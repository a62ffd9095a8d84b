import pytest
import ray
from cluster.helpers import until_idle


@pytest.fixture
def keep(cluster):
    """Ends the actors that it is given, and then checks that nothing is left reserved."""
    actors = []

    def keep(actor):
        actors.append(actor)
        return actor

    yield keep
    for actor in actors:
        ray.kill(actor)
    until_idle()
