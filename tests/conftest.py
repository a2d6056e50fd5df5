import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from clipgap import load_config, train
from clipgap.demo.dataset import write_scenes
from tests.classification_data import write_shapes
from tests.dense_data import build_dense_config
from tests.helpers import TINY_DEMO
from tests.reid_data import write_market
from tests.segmentation_data import build_proca_config, write_benchmarks, write_camvid

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
REAL_DATASET_ROOT = Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).absolute()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # Use full fp32 precision.
    return request.param


@pytest.fixture(scope="session")
def dataset_root(tmp_path_factory):
    """Return a dataset root with synthetic datasets. It is shared by all tests, so read-only."""
    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root, train=10, test=3)
    write_camvid(root)
    write_benchmarks(root)
    write_shapes(root)
    write_market(root / "market1501", 0)
    write_market(root / "DukeMTMC-reID", 1)
    return root


@pytest.fixture(scope="session", autouse=True)
def _set_dataset_root(dataset_root):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETECTRON2_DATASETS", str(dataset_root))
        yield


@pytest.fixture
def weather_directory(dataset_root, tmp_path, monkeypatch):
    """Make a writable copy of `scenes` the dataset root; return its diverseWeather directory."""
    root = shutil.copytree(dataset_root, tmp_path / "data")
    monkeypatch.setenv("DETECTRON2_DATASETS", str(root))
    return root / "diverseWeather"


@pytest.fixture
def camvid_directory(weather_directory):
    """Return the synthetic CamVid directory in the writable dataset root."""
    return weather_directory.parent / "camvid"


@pytest.fixture
def shapes_directory(weather_directory):
    """Return the DOMAIN/CLASS/IMAGE directory tree in the writable dataset root."""
    return weather_directory.parent / "shapes"


@pytest.fixture
def use_real_datasets(monkeypatch):
    if not (REAL_DATASET_ROOT / "diverseWeather").is_dir():
        pytest.skip("needs Diverse Weather under DETECTRON2_DATASETS")
    monkeypatch.setenv("DETECTRON2_DATASETS", str(REAL_DATASET_ROOT))


@pytest.fixture(scope="session")
def detector_path(_set_dataset_root, tmp_path_factory):
    """Return the model file of a tiny detector run. Its directory is shared, so read-only."""
    output_directory = tmp_path_factory.mktemp("trained")
    return train(load_config("demo", [*TINY_DEMO, "OUTPUT_DIR", output_directory]))


@pytest.fixture(scope="session")
def segmenter_path(_set_dataset_root, tmp_path_factory):
    """Return the model file of a tiny run of all ProCA stages. Its directory is read-only too."""
    return train(build_proca_config(tmp_path_factory.mktemp("segmenter")))


@pytest.fixture(scope="session")
def fitted_path(_set_dataset_root, tmp_path_factory):
    """Return the model file of a tiny one-stage detector that fits its training set."""
    overrides = """MODEL.ENCODER.SOURCE clip  MODEL.PYRAMID.CHANNELS 32  SOLVER.MAX_ITER 500
        SOLVER.CHECKPOINT_PERIOD 999  SOLVER.WARMUP_ITERS 20  SOLVER.BASE_LR 0.005
        SOLVER.IMS_PER_BATCH 4  INPUT.MIN_SIZE_TRAIN [96,96]  MODEL.DENSE.AUGMENTATION_RATE 0.2"""
    return train(build_dense_config(tmp_path_factory.mktemp("dense"), overrides))
