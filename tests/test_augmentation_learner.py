import copy

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.model_pairs import build_random_tower
from benchmarks.reference_detection import ReferenceAugmentationLearner, normalize
from clipgap import load_config, train
from clipgap.backbones.networks import convert_clip_resnet
from clipgap.detection.semantic_augmentation.learner import AugmentationLearner
from tests.helpers import TINY_CLIP, build_tiny_config, compute_relative_error

PROMPT_COUNT = 3


def build_learner_pair(device, batch_statistics, crops_per_prompt=0):
    tower = build_random_tower(load_config("demo", TINY_CLIP))
    text_embeddings = normalize(torch.randn(PROMPT_COUNT + 1, tower.output_dim)).to(device)
    learner = AugmentationLearner(
        modules=convert_clip_resnet(copy.deepcopy(tower)),
        text=text_embeddings,
        crop_size=64,
        crops_per_prompt=crops_per_prompt,
        batch_statistics=batch_statistics,
    )
    reference = ReferenceAugmentationLearner(tower, lambda j: text_embeddings[j], PROMPT_COUNT)
    with torch.no_grad():
        learner.augmentations.copy_(reference.augmentations.normal_(std=0.1))
    # Use float64 so that rounding error does not flip the sign of a ReLU input.
    learner.to(device).double().train()
    reference.to(device).double().train(batch_statistics)
    return learner, reference


def generate_crops(count):
    return torch.randint(256, (count, 3, 64, 64), dtype=torch.uint8)


@pytest.mark.parametrize("batch_statistics", [False, True])
def test_learner_loss_and_gradient_match_reference(device, batch_statistics):
    learner, reference = build_learner_pair(device, batch_statistics)
    batch = generate_crops(5)
    actual, expected = sum(learner([{"crops": batch}]).values()), reference(batch)
    (actual + expected).backward()
    assert compute_relative_error(actual, expected) < 1e-5
    gradient = learner.augmentations.grad
    assert compute_relative_error(gradient, reference.augmentations.grad) < 1e-4
    assert [name for name, x in learner.named_parameters() if x.requires_grad] == ["augmentations"]
    # Batch statistics subtract any constant offset, so the spatial mean gets no gradient.
    spatial_mean_ratio = gradient.mean(dim=(2, 3)).abs().mean() / gradient.abs().mean()
    assert spatial_mean_ratio < 1e-4 if batch_statistics else spatial_mean_ratio > 0.1


@pytest.mark.parametrize("crops_per_prompt", [1, 3])
def test_subsampled_crops_give_unbiased_gradient_estimate(crops_per_prompt):
    learner, reference = build_learner_pair("cpu", False, crops_per_prompt)
    batch, trial_count = generate_crops(4), 300
    reference(batch).backward()
    for _ in range(trial_count):
        sum(learner([{"crops": batch}]).values()).backward()
    assert (
        compute_relative_error(
            learner.augmentations.grad / trial_count, reference.augmentations.grad
        )
        < 0.1
    )


def test_random_augmentations_are_noise_of_the_given_deviation(tmp_path):
    path = train(build_tiny_config(tmp_path, "SEMANTIC_AUG.RANDOM_STD", 3), until="augmentations")
    assert load_file(path)["augmentations"].std().item() == pytest.approx(3, rel=0.03)
