"""The earlier name of gputally.metrics.reference, which released docs give as a command."""

import runpy

if __name__ == "__main__":
    runpy.run_module("gputally.metrics.reference", run_name="__main__")
