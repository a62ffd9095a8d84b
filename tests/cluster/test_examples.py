"""The examples, each as a program of its own."""

import pytest
from cluster.helpers import python
from harness import DEADLINE, ROOT

import rayquota

EXPECTED = {
    "serve": ["A replica sees a card of 4 GiB.", "uses 3 GiB.", "uses 3 GiB."],
    "data": ["Every batch saw a card of 4 GiB."],
    "train": ["Worker 0 sees a card of 4 GiB.", "Worker 1 sees a card of 4 GiB."],
    "tune": ["3 GiB fits: True", "5 GiB fits: False"],
    "group": ["has the sum 3.", "has the sum 3."],
    "colocated": ["2 GiB fits.", "5 GiB is refused."],
}


@pytest.fixture(scope="module")
def cluster():
    with rayquota.testing.cluster(gpus="2x48GiB", connect=False) as started:
        yield started


@pytest.mark.parametrize("example", EXPECTED)
def test_example(cluster, example, tmp_path):
    environment = {**cluster.nodes[0].environment, "RAY_DEDUP_LOGS": "0"}
    environment["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = str(DEADLINE)
    done = python(ROOT / "examples" / f"{example}.py", env=environment, cwd=tmp_path)
    # Train logs what its workers print, and on Ray 2.52 only logs it.
    said = done.stderr if example == "train" else done.stdout
    for line in EXPECTED[example]:
        assert said.count(line) == EXPECTED[example].count(line), said


def test_demo(tmp_path):
    said = python(ROOT / "examples/demo.py", cwd=tmp_path).stdout
    assert said.count("asks for 72MiB more: fine, 23.07 GiB") == 2
    assert said.count("torch.OutOfMemoryError") == 1
    assert said.count("asks for 64MiB more: fine") == 2
    assert "Simulating" in said or "real cards" in said
