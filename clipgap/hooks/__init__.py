"""Modules that attach to backbone stages and transform or record their outputs."""

from clipgap.hooks import mixstyle, semantic  # noqa: F401  Imported for registration.
