"""Import of generated checkpoints in the authors' formats, against reference implementations."""

import numpy as np
import open_clip
import pytest
import torch

from benchmarks.model_pairs import build_reference_model
from benchmarks.reference_detection import normalize
from benchmarks.reference_proca import ReferenceDeepLab, upsample
from clipgap import Predictor, load_config, load_model
from clipgap.cli import main
from clipgap.clip.towers import build_text_tower
from tests.helpers import TINY_CLIP, get_error_message

CPU_OVERRIDES = ["MODEL.DEVICE", "cpu", "RUN.PRECISION", "fp32"]
DETECTION_OVERRIDES = ["MODEL.RPN.POST_NMS_TOPK_TEST", 30, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.0]


def get_prefixed_state_dict(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


def import_checkpoint(checkpoint, directory, *args):
    torch.save(checkpoint, directory / "authors.pth")
    main(
        [
            "import-weights",
            str(directory / "authors.pth"),
            "--output",
            str(directory / "model"),
            *args,
        ]
    )
    return directory / "model"


@pytest.mark.parametrize(
    "network_overrides",
    [
        [*TINY_CLIP, "MODEL.CLIP.CUSTOM.IMAGE_SIZE", 224, "MODEL.CLIP.CUSTOM.LAYERS", [1, 2, 1, 2]],
        pytest.param([], marks=pytest.mark.slow, id="RN101"),
    ],
)
@torch.no_grad()
def test_imported_clip_the_gap_checkpoint_matches_reference_detections(network_overrides, tmp_path):
    cfg = load_config("sdgod_day_clear", [*network_overrides, *CPU_OVERRIDES, *DETECTION_OVERRIDES])
    reference = build_reference_model(cfg).eval()
    text_tower = build_text_tower(cfg.MODEL.CLIP, False).half().float()
    prompts = [f"a photo of a {name}" for name in cfg.DATA.CLASSES]
    reference.roi_heads.text.copy_(normalize(text_tower(open_clip.tokenize(prompts))))
    tower, clip_prefix = reference.backbone.tower, "roi_heads.box_predictor.cls_score.model."
    state_dict = {
        **get_prefixed_state_dict("backbone.enc.", tower),
        **get_prefixed_state_dict(f"{clip_prefix}visual.", tower),
        **get_prefixed_state_dict("roi_heads.res5.", tower.layer4),
        **get_prefixed_state_dict(clip_prefix, text_tower.half()),
        **get_prefixed_state_dict("proposal_generator.", reference.proposal_generator),
        **get_prefixed_state_dict("roi_heads.box_predictor.", reference.roi_heads.box_predictor),
        f"{clip_prefix}logit_scale": torch.tensor(4.6),
        "backbone.proj.weight": torch.ones(2, 2),
        "offsets": torch.ones(15, 8, 14, 14),
    }
    model_path = import_checkpoint(
        {"model": state_dict, "iteration": 9, "best": np.float64(0.5)}, tmp_path
    )

    image = np.random.default_rng(0).integers(256, size=(160, 230, 3), dtype=np.uint8)
    expected = reference([{"image": torch.from_numpy(image).permute(2, 0, 1)}])[0]["instances"]
    actual = Predictor(
        model_path, overrides=[*CPU_OVERRIDES, *DETECTION_OVERRIDES, "INPUT.MIN_SIZE_TEST", 0]
    )(image)
    assert len(expected) > 20 and actual.classes.tolist() == expected.pred_classes.tolist()
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    np.testing.assert_allclose(actual.boxes, expected.pred_boxes.tensor, atol=0.01)
    if network_overrides:  # --overwrite accepts a model file with any name.
        import_checkpoint({"model": state_dict}, tmp_path, "--overwrite")


@pytest.mark.parametrize(("prefix", "class_count"), [("module.", 19), ("", 16)])
@torch.no_grad()
def test_imported_proca_checkpoint_matches_reference_segmentation(prefix, class_count, tmp_path):
    torch.manual_seed(0)
    reference = ReferenceDeepLab("resnet50", class_count)
    image = torch.randint(256, (3, 49, 65)).float()
    for _ in range(20):  # Calibrate the BatchNorm running statistics to the random weights.
        reference(image[None])
    checkpoint = {
        "feature_extractor": get_prefixed_state_dict(f"{prefix}backbone.", reference.resnet),
        "classifier": get_prefixed_state_dict(f"{prefix}conv2d_list.", reference.head),
        "optimizer_cls": torch.optim.SGD(reference.head.parameters()).state_dict(),
    }
    single_view_overrides = ["SEGMENTER.TEST_SCALES", [1], "SEGMENTER.TEST_MIRROR", False]
    model = load_model(
        import_checkpoint(checkpoint, tmp_path), [*CPU_OVERRIDES, *single_view_overrides]
    )
    expected = upsample(reference.eval()(image[None])[1], (49, 65))[0].softmax(dim=0)
    torch.testing.assert_close(model([{"image": image}])[0]["sem_seg"], expected, atol=1e-4, rtol=0)


def test_import_weights_rejects_invalid_files_without_executing_or_overwriting(tmp_path, capsys):
    class FileCreatingPayload:
        def __reduce__(self):
            return (tmp_path / "executed").touch, ()

    cases = {
        "contains non-tensor objects": {"model": FileCreatingPayload()},
        "not a complete CLIP the Gap or ProCA checkpoint": {"model": {"fc.weight": torch.ones(1)}},
        "it has no 'model'": {"model": 3},
    }
    for expected_message, checkpoint in cases.items():
        torch.save(checkpoint, tmp_path / "file.pth")
        args = ["import-weights", tmp_path / "file.pth", "--output"]
        assert expected_message in get_error_message(capsys, [*args, tmp_path / "model"])
    assert "exists" in get_error_message(capsys, [*args, tmp_path / "file.pth", "--overwrite"])
    assert [path.name for path in tmp_path.iterdir()] == ["file.pth"]
