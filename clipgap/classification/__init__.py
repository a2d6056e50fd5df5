"""Classifiers: MixStyle, PromptStyler, zero-shot CLIP, CoOp, CoCoOp and APPLeNet."""
