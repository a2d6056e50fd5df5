#!/usr/bin/env python
"""Equivalent to `clipgap optimize-augment`."""

import sys

from clipgap.cli import main

if __name__ == "__main__":
    main(["optimize-augment", *sys.argv[1:]])
