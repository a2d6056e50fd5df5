"""The segmenter and the losses of ProCA."""
