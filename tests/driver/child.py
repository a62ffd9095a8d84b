"""Run a test module's function in a fresh process, since CUDA reads its environment only once."""

import ast
import functools
import inspect
import runpy
import select
import subprocess
import sys
from pathlib import Path

DEADLINE = 120


class Child:
    """A function running in another process. A generator pauses at each `yield`."""

    def __init__(self, environment, function, *args, prefix=(), pass_fds=()):
        function = inspect.unwrap(function)
        self.process = subprocess.Popen(
            [*prefix, sys.executable, __file__, inspect.getfile(function), function.__name__]
            + [repr(arg) for arg in args],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=pass_fds,
            text=True,
            bufsize=1,
        )
        self.pid = self.process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def step(self):
        """Let the function run on, and return what it yields or returns."""
        self.resume()
        return self.answer()

    def resume(self):
        self.process.stdin.write("\n")

    def answer(self):
        assert select.select([self.process.stdout], [], [], DEADLINE)[0], "the child hung"
        line = self.process.stdout.readline()
        assert line, "the child failed: see its traceback in the captured stderr"
        return ast.literal_eval(line)

    def kill(self):
        with self.process:
            self.process.kill()


def run(environment, function, *args, **options):
    with Child(environment, function, *args, **options) as child:
        return child.step()


def on_the_card(test):
    """Run the test's body in a process on the node's card, with no quota."""

    @functools.wraps(test)
    def wrapper(node, **arguments):
        run(node.environ, test, *(arguments[name] for name in parameters))

    parameters = inspect.signature(test).parameters
    node = inspect.Parameter("node", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    wrapper.__signature__ = inspect.Signature([node, *parameters.values()])
    return wrapper


if __name__ == "__main__":
    _, path, name, *texts = sys.argv
    sys.path[0] = str(Path(__file__).parents[1])
    body = inspect.unwrap(runpy.run_path(path)[name])
    answers, sys.stdout = sys.stdout, sys.stderr
    sys.stdin.readline()
    result = body(*map(ast.literal_eval, texts))
    for value in result if inspect.isgenerator(result) else [result]:
        print(repr(value), file=answers, flush=True)
        sys.stdin.readline()
