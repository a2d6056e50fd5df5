"""The segmenter on the feature pyramid, and tiled inference."""

import numpy as np
import onnxruntime
import pytest
import torch
from detectron2.modeling import build_model
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

from clipgap import Predictor, config_for_data, evaluate, export, load_config, train
from clipgap.engine.model_file import read_history
from clipgap.errors import UserError
from proca_seg.config import get_inference_size
from proca_seg.modeling.losses import upsample
from proca_seg.modeling.prototypes import Prototypes
from proca_seg.modeling.tiling import predict_tiles
from tests.helpers import TINY_CLIP, assert_same_tensors, load_config_with_defaults
from tests.segmentation_data import TINY_LATER_STAGES, TINY_PROCA, generate_scene

TINY_VIT = """MODEL.ENCODER.SOURCE clip  MODEL.CLIP.CUSTOM.LAYERS [2]  MODEL.PYRAMID.CHANNELS 32
    MODEL.VIT.WINDOW [2,2]  MODEL.VIT.CANVAS [4,4]  SEGMENTER.TEST_SCALES [1]  RUN.PRECISION fp32"""


def build_config(output_directory, overrides=""):
    tokens = [*TINY_PROCA, *TINY_LATER_STAGES, *TINY_CLIP, *f"{TINY_VIT} {overrides}".split()]
    return load_config_with_defaults("proca/camvid_vit", [*tokens, "OUTPUT_DIR", output_directory])


@pytest.fixture(scope="module")
def fitted_segmenter_path(tmp_path_factory):
    overrides = """PROCA.SOURCE.MAX_ITER 150  PROCA.SOURCE.COLOUR False  SOLVER.BASE_LR 0.01
        PROCA.ADAPT.ENABLED True"""
    return train(build_config(tmp_path_factory.mktemp("vit"), overrides))


def test_all_stages_train_a_model_that_fits_its_data(fitted_segmenter_path, tmp_path):
    assert fitted_segmenter_path.with_name("adapted.safetensors").exists()
    cfg = load_config(overrides=["OUTPUT_DIR", tmp_path], weights=fitted_segmenter_path)
    assert evaluate(cfg).domains[0].score.value > 25  # Chance is 5, and the ViT is random.


@pytest.mark.parametrize("size", [(64, 96), (45, 70), (9, 200)])
def test_downsampled_labels_are_centered_on_the_logits(size, tmp_path):
    model = build_model(build_config(tmp_path)).eval()
    logits = model.encode(torch.zeros(1, 3, *size))[1]
    columns = torch.arange(size[1]).expand(1, *size)
    expected = upsample(columns[None].float(), logits.shape[2:])[0]
    assert (model.downsample_labels(columns) - expected).abs().max() <= 0.501


@given(st.lists(st.integers(1, 300), min_size=2, max_size=2), st.integers(32, 100))
def test_tiles_reproduce_a_local_function_and_stay_within_their_size(size, tile_side):
    def predict(tiles):
        assert max(tiles.shape[2:]) <= tile_side + 5
        return upsample(tiles, [side // 4 + 2 for side in tiles.shape[2:]])

    coordinates = torch.stack(torch.meshgrid(*map(torch.arange, size), indexing="ij"))[None].float()
    actual = upsample(predict_tiles(predict, coordinates, [tile_side] * 2), size)
    assert (actual - coordinates).abs().max() < 1.5


def test_exports_match_pytorch_with_and_without_tiles(fitted_segmenter_path, tmp_path):
    pixels = np.asarray(generate_scene(range(11), 0, shape=(3, 7))[0])
    session = onnxruntime.InferenceSession(export(fitted_segmenter_path, tmp_path / "a.onnx"))
    expected = Predictor(fitted_segmenter_path)(pixels).labels
    assert (session.run(None, {"image": pixels})[0] == expected).mean() > 0.995

    overrides = ["SEGMENTER.TILE_SIZE", [64, 48]]
    tiled = Predictor(fitted_segmenter_path, overrides=overrides)(pixels).labels
    assert 0.7 < (tiled == expected).mean() < 1
    with pytest.raises(UserError, match="runs in tiles"):
        export(fitted_segmenter_path, tmp_path / "b.onnx", overrides=overrides)
    path = export(
        fitted_segmenter_path, tmp_path / "b.xml", input_size=(48, 112), overrides=overrides
    )
    assert (Predictor(path)(pixels).labels == tiled).mean() > 0.97


def test_a_mobile_student_learns_from_the_segmenter(fitted_segmenter_path, dataset_root, tmp_path):
    overrides = f"""MODEL.ENCODER.SOURCE timm  MODEL.TIMM.NAME mobilenetv4_conv_small
        PROCA.TARGET []  ADAPTATION.TEACHER {fitted_segmenter_path}
        ADAPTATION.UNLABELED {dataset_root}/camvid/dusk_train/images"""
    assert len(read_history(train(build_config(tmp_path, overrides))).unlabeled_images) == 4


def test_control_is_independent_of_the_target_images(tmp_path):
    overrides = """MODEL.ENCODER.SOURCE timm  MODEL.ENCODER.BATCH_NORM batch
        PROCA.ADAPT.CONTROL True  PROCA.ADAPT.ENABLED True  PROCA.SELF_TRAIN.ENABLED False"""
    names = "dusk_train", "day_test"
    paths = [train(build_config(tmp_path / x, f"{overrides} PROCA.TARGET {x}")) for x in names]
    assert_same_tensors(*paths)
    assert not paths[0].with_name("prototypes.safetensors").exists()


def test_dot_product_contrast_is_the_cross_entropy_of_the_products():
    pixels, labels = torch.randn(20, 5), torch.arange(20) % 3
    prototypes = Prototypes(3, 5, "cumulative")
    prototypes.add((pixels, labels), (pixels[:0], labels[:0]))
    means = torch.stack([pixels[labels == index].mean(dim=0) for index in range(3)])
    actual = prototypes.compute_contrast_loss(pixels, labels, 2.0, normalize=False)
    torch.testing.assert_close(actual, F.cross_entropy(pixels @ means.T / 2, labels))


def test_default_for_masks_is_the_vit_unless_the_run_started_with_deeplab(dataset_root, tmp_path):
    def configure(*overrides, **options):
        overrides = ["OUTPUT_DIR", tmp_path, *overrides]
        data = {"day": dataset_root / "camvid/day_train"}
        return config_for_data(data, overrides=overrides, void=11, **options)

    assert configure().MODEL.META_ARCHITECTURE == "PyramidSegmenter"
    assert configure().SEGMENTER.TILE_SIZE == []
    assert configure(image_size=1024).SEGMENTER.TILE_SIZE == [512, 384]
    train(configure(*TINY_PROCA, model="deeplab"))
    assert configure().MODEL.META_ARCHITECTURE == "DeepLabV2"
    assert configure(overwrite=True).MODEL.META_ARCHITECTURE == "PyramidSegmenter"


@pytest.mark.parametrize(
    "height, options, expected",
    [
        (360, {}, 320),
        (360, {"image_size": 384}, 384),
        (360, {"model": "deeplab"}, 540),
        (360, {"overrides": ["PROCA.SOURCE_SIZE", [768]]}, 768),
        (200, {}, 300),
        (720, {}, 320),
    ],
)
def test_inference_size_of_vit_is_limited_unless_a_size_is_given(
    height, options, expected, tmp_path
):
    labels = np.arange(height * 480, dtype=np.uint8).reshape(height, 480) % 3
    for name, pixels in (("images", 100 * labels), ("labels", labels)):
        (directory := tmp_path / "data" / name).mkdir(parents=True)
        for index in range(4):
            Image.fromarray(np.roll(pixels, index)).save(directory / f"{index}.png")
    overrides = ["OUTPUT_DIR", tmp_path / "run", *options.get("overrides", ())]
    cfg = config_for_data({"day": tmp_path / "data"}, **options | {"overrides": overrides})
    assert get_inference_size(cfg) == [expected]
