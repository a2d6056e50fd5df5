#!/usr/bin/env python
"""Equivalent to `clipgap eval`."""

import sys

from clipgap.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
