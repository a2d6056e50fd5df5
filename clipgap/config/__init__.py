"""Config keys, their validation, and YAML loading."""
