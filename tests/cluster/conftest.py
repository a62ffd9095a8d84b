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


@pytest.fixture
def told(monkeypatch):
    """Whether Ray has shown the driver some text. Under capfd, a late line kills Ray's printer."""
    lines = []
    monkeypatch.setattr(
        "ray._private.worker.print_worker_logs", lambda batch, *_: lines.extend(batch["lines"])
    )
    return lambda text: any(text in line for line in lines)
