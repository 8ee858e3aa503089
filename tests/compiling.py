"""What the tests of compiled code share."""

from torch._dynamo.backends.registry import lookup_backend


class Counting:
    """A backend that counts the graphs that it compiles, and their runs."""

    def __init__(self, backend="aot_eager"):
        self.backend, self.compiled, self.runs = lookup_backend(backend), 0, 0

    def __call__(self, graph, inputs):
        self.compiled += 1
        function = self.backend(graph, inputs)

        def run(*args):
            self.runs += 1
            return function(*args)

        return run

    def runs_of(self, step):
        before = self.runs
        step()
        return self.runs - before
