"""What the tests of `explain`, `--observe` and `plan` share."""

import re
import sys
import textwrap

HOSTILE_NAME = 'a "b" /c\\\n[red]{d}\x1b[31m%s $e 模型'
HOSTILE_SHOWN = 'a "b" /c\\\\n[red]{d}\\x1b[31m%s $e 模型'

TORCH = """
import torch
def take(gib, card=0):
    return torch.empty(int(gib * 2**30), dtype=torch.uint8, device=f"cuda:{card}")
"""


def words(text):
    """The text on one line, however it was wrapped and aligned."""
    return " ".join(text.split())


def explain(node, *arguments, **options):
    done = node.cli("explain", *arguments, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return words(done.stdout)


def python(source):
    return sys.executable, "-c", textwrap.dedent(source)


def suggested(report):
    return re.search(r"Ask for --gpu-memory (\w[\w.]*),", report)[1]
