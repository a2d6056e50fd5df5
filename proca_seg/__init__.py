"""ProCA (Jiang et al., ECCV 2022): a segmenter for a domain of which there are no labels."""

import clipgap  # noqa: F401  # Installs the import hook that detectron2 needs.
