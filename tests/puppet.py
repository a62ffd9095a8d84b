"""A process that runs whatever Python a test sends it. The other end is `harness.Process`."""

import ast
import ctypes  # noqa: F401
import os
import pickle
import sys
from ctypes import byref, c_uint64  # noqa: F401
from functools import cache

from rayquota.doctor.driver import CudaError, Driver, struct  # noqa: F401

KiB, MiB, GiB = 2**10, 2**20, 2**30


class LazyDriver:
    """Loads the driver on first use, so a test can change the environment before that."""

    driver = staticmethod(cache(Driver))

    def __getattr__(self, name):
        return getattr(self.driver(), name)


cu = LazyDriver()


def code(function, *arguments):
    """The CUDA result of a call: 0, or the error."""
    try:
        function(*arguments)
    except CudaError as error:
        return error.code
    return 0


def run(source):
    """Run statements, and return the value of the last if it is an expression."""
    tree = ast.parse(source)
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
    exec(compile(tree, "<test>", "exec"), globals())
    last = ast.fix_missing_locations(ast.Expression(last))
    value = eval(compile(last, "<test>", "eval"), globals())
    return None if callable(value) else value  # an allocation's release stays here


def serve(requests, replies):
    while requests.peek(1):
        source, variables = pickle.load(requests)
        globals().update(variables)
        try:
            reply = pickle.dumps((True, run(source)))
        except Exception as error:
            reply = pickle.dumps((False, error))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    serve(sys.stdin.buffer, channel)
