"""The one-stage detector's second prediction."""

import torch
from detectron2.modeling import build_model
from torchvision.ops import roi_align

from clipgap.detection.modeling.dense.head import decode_boxes
from clipgap.detection.modeling.dense.refiner import BoxRefiner
from tests.dense_data import build_dense_config


def test_samples_are_the_bin_centers_of_the_enlarged_box():
    torch.manual_seed(0)
    refiner, feature_map, inputs = BoxRefiner(8), torch.randn(2, 8, 16, 24), []
    refiner.read_samples.register_forward_pre_hook(lambda _, args: inputs.extend(args))
    points, deltas = torch.tensor([[60.0, 52, 8], [104, 72, 16]]), 0.2 * torch.randn(2, 2, 4)
    _, refined_deltas = refiner({"p3": feature_map}, torch.randn(2, 2, 8), deltas, points)
    torch.testing.assert_close(refined_deltas, deltas)  # Until it is trained.
    boxes = decode_boxes(deltas, points)
    margins = (boxes[..., 2:] - boxes[..., :2]) / 4
    enlarged = list(boxes + torch.cat([-margins, margins], dim=2))
    expected = roi_align(refiner.reduce(feature_map), enlarged, 4, 1 / 8, 1, aligned=True)
    torch.testing.assert_close(inputs[0], expected.mT.reshape(2, 2, -1), atol=1e-4, rtol=0)


@torch.no_grad()
def test_candidates_are_the_best_of_the_dense_training_outputs(tmp_path):
    torch.manual_seed(0)
    model = build_model(build_dense_config(tmp_path, size="small")).eval()
    model.refiner.regressor.weight.normal_(std=0.3)
    model.max_candidates, images = 126, 255 * torch.rand(2, 3, 64, 96)  # As many as the points.
    features = model.backbone((images - model.pixel_mean) / model.pixel_std)
    output = model.head(features)
    hidden = torch.cat([x.flatten(2) for x in output.hidden], dim=2).mT
    hidden, deltas = model.refiner(features, hidden, output.deltas.mT, output.points)
    expected_scores = model.head.classify(hidden).sigmoid()
    boxes, scores, classes = model.predict_candidates(images)
    torch.testing.assert_close(scores, expected_scores.flatten(1).topk(126).values)
    rows = torch.cdist(boxes, decode_boxes(deltas, output.points), p=1).min(dim=2)
    assert rows.values.max() < 1e-2
    torch.testing.assert_close(scores, expected_scores[[[0], [1]], rows.indices, classes])
