import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from detectron2.evaluation.pascal_voc_evaluation import voc_eval
from hypothesis import given
from hypothesis import strategies as st

from clipgap import load_config
from clipgap.cli import main
from clipgap.data.formats.voc import read_annotation
from clipgap.data.structures import BoxSample
from clipgap.engine.task import load_split
from clipgap.evaluation.average_precision import (
    Detections,
    compute_average_precision,
    ignore_small_boxes,
    rank_detections,
)
from clipgap.evaluation.scores import average_scores, compute_interval, score_classes

CLASSES = ["car", "bus"]


def generate_samples_and_detections(seed, image_count=6):
    """Return samples and jittered, duplicate and unmatched detections with distinct scores."""
    rng = np.random.default_rng(seed)
    samples, rows = [], []
    for image_index in range(image_count):
        box_count = rng.integers(5)
        corners = rng.integers(30, size=(box_count, 2))
        boxes = np.hstack([corners, corners + rng.integers(4, 14, size=(box_count, 2))]) * 1.0
        classes, difficult = rng.integers(2, size=box_count), rng.random(box_count) < 0.2
        samples.append(BoxSample(str(image_index), Path(), 50, 50, True, boxes, classes, difficult))
        for box, label in [*zip(boxes, classes, strict=True), ([10, 10, 20, 20], 0)]:
            for _ in range(rng.integers(3)):
                is_mislabeled = rng.random() < 0.15
                rows.append(
                    [image_index, *(box + rng.integers(-1, 2, size=4)), 0, label ^ is_mislabeled]
                )
    table = np.array(rows, dtype=float).reshape(-1, 7)
    scores = rng.permutation(len(table)) / 100
    return samples, Detections(table[:, 0].astype(int), table[:, 1:5], scores, table[:, 6])


def format_voc_xml(sample):
    objects = "".join(
        f"<object><name>{CLASSES[label]}</name><pose>x</pose><truncated>0</truncated>"
        f"<difficult>{is_difficult:d}</difficult><bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for (x0, y0, x1, y1), label, is_difficult in zip(
            sample.boxes.astype(int), sample.classes, sample.difficult.tolist(), strict=True
        )
    )
    return f"<annotation>{objects}</annotation>"


def compute_detectron2_ap(samples, detections, label, rule, repeats):
    """Return the AP from detectron2's `voc_eval`, with image i repeated `repeats[i]` times."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory, image_ids, lines = Path(directory_name), [], []
        for image_index, sample in enumerate(samples):
            for repeat_index in range(repeats[image_index]):
                image_ids.append(f"{image_index}_{repeat_index}")
                (directory / f"{image_ids[-1]}.xml").write_text(format_voc_xml(sample))
                assert (
                    read_annotation(directory / f"{image_ids[-1]}.xml").boxes == sample.boxes
                ).all()
                mask = (detections.images == image_index) & (detections.classes == label)
                for box, score in zip(detections.boxes[mask], detections.scores[mask], strict=True):
                    lines.append(
                        f"{image_ids[-1]} {score} {box[0] + 1} {box[1] + 1} {box[2]} {box[3]}"
                    )
        (directory / "list").write_text("\n".join(image_ids))
        (directory / "detections").write_text("\n".join(lines))
        paths = (str(directory / filename) for filename in ("detections", "{}.xml", "list"))
        return 100 * voc_eval(*paths, CLASSES[label], use_07_metric=rule == "voc07")[2]


@given(
    seed=st.integers(0, 10**6),
    rule=st.sampled_from(["voc07", "area"]),
    repeats=st.lists(st.integers(0, 3), min_size=6, max_size=6),
)
def test_compute_average_precision_matches_detectron2_on_dataset_and_resample(seed, rule, repeats):
    samples, detections = generate_samples_and_detections(seed)
    weights = np.array([[1] * 6, repeats]).T
    for label, ranking in enumerate(rank_detections(samples, detections, 2)):
        for actual, image_weights in zip(
            compute_average_precision(ranking, weights, rule), weights.T, strict=True
        ):
            if ranking.gt_counts @ image_weights:
                expected = compute_detectron2_ap(samples, detections, label, rule, image_weights)
                assert actual == pytest.approx(expected, abs=1e-9)
            else:
                assert np.isnan(actual)


def test_rank_detections_counts_iou_of_exactly_one_half_as_false_positive():
    sample = BoxSample(
        "a", Path(), 9, 9, True, np.array([[0.0, 0, 4, 4]]), np.array([0]), np.array([False])
    )
    for height, expected in [(2, False), (2.01, True)]:
        detections = Detections(
            np.array([0]), np.array([[0, 0, 4, height]]), np.ones(1), np.zeros(1)
        )
        assert rank_detections([sample], detections, 1)[0].is_true_positive.tolist() == [expected]


def compute_mean_score(values, name):
    def compute_class_scores(weights):
        return np.stack([values @ weights / len(values), np.full(weights.shape[1], np.nan)])

    return score_classes(compute_class_scores, {"present": 1, "absent": 0}, len(values), 2000, name)


def test_interval_matches_normal_approximation_and_excludes_absent_classes():
    values = np.random.default_rng(0).normal(50, 10, size=400)
    first, second = compute_mean_score(values, "first"), compute_mean_score(values, "second")
    assert first.value == pytest.approx(values.mean())
    assert np.isnan(first.per_class["absent"])
    margin = 1.96 * values.std() / 20
    for score, half_width in [(first, margin), (average_scores([first, second]), margin / 2**0.5)]:
        expected = (values.mean() - half_width, values.mean() + half_width)
        assert compute_interval(score) == pytest.approx(expected, abs=0.1)


def test_min_box_size_ignores_small_boxes_and_small_unmatched_detections():
    boxes = np.array([[0, 0, 32, 32], [50, 0, 81, 90], [0, 100, 40, 140.0]])
    sample = BoxSample("", Path(), 200, 200, True, boxes, np.zeros(3, int), np.zeros(3, bool))
    predicted = [
        [50, 0, 83, 90],  # Large, on the narrow box: ignored.
        [150, 0, 160, 99],  # Narrow, on nothing: ignored.
        [0, 0, 30, 30],  # Small, on a box that counts: a true positive.
        [150, 150, 190, 190],  # A false positive.
        [0, 100, 40, 140],
    ]
    indices = np.zeros(5, int)
    detections = Detections(indices, np.array(predicted, float), -np.arange(5.0), indices)
    (ranking,) = rank_detections(ignore_small_boxes([sample], 32), detections, 1, 32)
    assert ranking.is_true_positive.tolist() == [True, False, True] and ranking.gt_counts == [2]


def test_eval_names_the_min_box_size_and_counts_only_those_boxes(fitted_path, tmp_path):
    command = ["eval", "--weights", fitted_path, "--output", tmp_path, "--min-box-size", 32]
    main([*map(str, command), "DATASETS.TEST", "daytime_clear_train"])
    results, cfg = (
        json.loads((tmp_path / "results.json").read_text()),
        load_config(weights=fitted_path),
    )
    boxes = np.concatenate([x.boxes for x in load_split(cfg, "daytime_clear_train").samples])
    expected = sum(x1 - x0 >= 32 and y1 - y0 >= 32 for x0, y0, x1, y1 in boxes)
    counts = results["threshold"]["domains"]["daytime_clear"]
    assert 0 < expected == counts["found"] + counts["misses"] < len(boxes)
    assert "Boxes of at least 32 px in width and height count" in results["protocol"]
