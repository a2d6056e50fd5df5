#!/usr/bin/env python
"""Equivalent to `clipgap train`."""

import sys

from clipgap.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
