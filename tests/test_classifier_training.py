"""Training, validating and resuming classifiers."""

import copy

import numpy as np
import pytest
import torch
from detectron2.utils.events import EventStorage
from safetensors.torch import load_file

from clipgap import train
from clipgap.engine.trainer import Trainer
from clipgap.errors import UserError
from tests.classification_data import (
    build_few_shot_config,
    build_linear_config,
    build_styler_config,
    evaluate_model,
    write_classes,
)
from tests.helpers import (
    assert_same_tensors,
    interrupt_training,
    truncate_image,
)


@pytest.mark.parametrize("build_config", [build_linear_config, build_few_shot_config])
def test_train_and_evaluate_skip_and_report_corrupt_image(build_config, shapes_directory, tmp_path):
    for domain in ("dark", "grey", "light"):
        truncate_image(shapes_directory / domain / "bar/0.png")
    results = evaluate_model(
        train(build_config(tmp_path, "DATA.SHOTS", 4, "DATASETS.TEST", "[shapes/light]"))
    )
    assert results.domains[0].images == 15 and "bar/0.png" in results.domains[0].skipped[0]
    assert "grey/bar/0.png" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize(
    "build_config", [build_linear_config, build_few_shot_config, build_styler_config]
)
def test_train_with_batch_size_one_reduces_training_loss(build_config, tmp_path, monkeypatch):
    original_train, stages = Trainer.train, []

    def train_and_record_initial_model(trainer, *args):
        stages.append((copy.deepcopy(trainer.model), trainer.training))
        original_train(trainer, *args)

    monkeypatch.setattr(Trainer, "train", train_and_record_initial_model)
    model = train(build_config(tmp_path, "SOLVER.IMS_PER_BATCH", 1))
    assert all(tensor.isfinite().all() for tensor in load_file(model).values())

    initial_model, training = stages[-1]
    for name, parameter in training.model.named_parameters():
        is_updated = not parameter.equal(initial_model.get_parameter(name))
        assert is_updated == parameter.requires_grad, name
    batches = [batch for batch, _ in training.batches.iterate_steps(0, training.steps)]
    assert [len(batch) for batch in batches] == [1] * 6
    assert compute_mean_loss(training.model, batches) < compute_mean_loss(initial_model, batches)


@torch.no_grad()
def compute_mean_loss(model, batches):
    torch.manual_seed(0)
    with EventStorage():
        return np.mean([sum(model.train()(batch).values()).item() for batch in batches])


def build_cross_domain_config(output_directory):
    return build_linear_config(output_directory, "MIXSTYLE.CROSS_DOMAIN", "True")


@pytest.mark.parametrize(
    ("build_config", "step_count"),
    [
        (build_cross_domain_config, 3),
        (build_few_shot_config, 3),
        *((build_styler_config, step_count) for step_count in (5, 7, 12)),
    ],
)
def test_resume_matches_uninterrupted_run(build_config, step_count, tmp_path):
    interrupt_training(build_config(tmp_path / "resumed"), after=step_count)
    resumed = train(build_config(tmp_path / "resumed"), resume=True)
    assert "Resuming" in (tmp_path / "resumed/log.txt").read_text()
    assert_same_tensors(resumed, train(build_config(tmp_path / "uninterrupted")))


def test_train_raises_when_prompt_names_or_labels_have_changed(shapes_directory, tmp_path):
    train(build_few_shot_config(tmp_path, "DATA.SHOTS", 4))
    with pytest.raises(UserError, match="classes was"):
        train(
            build_few_shot_config(tmp_path, "DATA.SHOTS", 4, "DATA.NAMES", [{"bar": "a long bar"}])
        )
    (shapes_directory / "grey/bar/0.png").rename(shapes_directory / "grey/disc/9.png")
    with pytest.raises(UserError, match="labeled images was"):
        train(build_few_shot_config(tmp_path, "DATA.SHOTS", 4))


def test_validation_accepts_only_held_out_split_of_source_domain(tmp_path):
    write_classes(tmp_path / "custom/train")
    write_classes(tmp_path / "custom/val", 1, first=2)
    datasets = [str(tmp_path / "custom")]
    overrides = (
        "DATASETS.TRAIN",
        datasets,
        "DATASETS.TEST",
        datasets,
        "DATA.VALIDATION",
        datasets[0],
    )
    model = train(build_linear_config(tmp_path / "run", *overrides))
    assert "custom:val has top-1" in (tmp_path / "run/log.txt").read_text()
    assert [(domain.images, domain.unseen) for domain in evaluate_model(model).domains] == [
        (4, False)
    ]
    with pytest.raises(UserError, match="no images held out"):
        train(build_linear_config(tmp_path / "other", "DATA.VALIDATION", "shapes/grey"))
    with pytest.raises(UserError, match="would leak"):
        train(build_linear_config(tmp_path / "other", "DATA.VALIDATION", datasets[0]))
