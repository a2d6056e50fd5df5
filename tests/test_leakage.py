"""Training images are never scored as held out, and model files hold no absolute path."""

import json
import shutil

import pytest
from safetensors import safe_open

from clipgap import config_for_data, config_for_scoring, evaluate, load_config, train
from clipgap.api.check_data import check_data
from clipgap.engine.task import load_split
from clipgap.errors import UserError
from clipgap.evaluation.compare import compare_runs
from tests.classification_data import VIT
from tests.detection_data import write_bdd
from tests.helpers import TINY_CLIP, TINY_DEMO
from tests.photos import BOXES, generate_photo, generate_photos, write_photos

CLASSIFIER = [*TINY_CLIP, *VIT, "MODEL.DEVICE", "cpu", "SOLVER.MAX_ITER", 2, "EVAL.RESAMPLES", 9]


def write_classes(root, seeds, suffix=".png"):
    for seed in seeds:
        path = root / "ab"[seed % 2] / f"{root.name}_{seed}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        generate_photo(seed).save(path)
    return root


def score(weights, output_directory, **data):
    cfg = load_config(overrides=["OUTPUT_DIR", output_directory], weights=weights)
    return evaluate(config_for_scoring(cfg, data)).domains


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Return a classifier that was trained on the photos 0 to 7, with 8 to 11 held out."""
    root = tmp_path_factory.mktemp("leakage")
    write_classes(root / "day/train", range(8))
    write_classes(root / "day/val", range(8, 12))
    overrides = [*CLASSIFIER, "OUTPUT_DIR", root / "run"]
    return train(config_for_data({"day": root / "day"}, overrides=overrides))


@pytest.mark.parametrize(
    ("seeds", "suffix", "expected"),
    [
        (range(12), ".png", (4, 8, False)),
        (range(6, 12), ".jpg", (4, 2, False)),
        ([0, *range(20, 40)], ".bmp", (20, 1, True)),
        (range(20, 24), ".png", (4, 0, True)),
    ],
)
def test_eval_excludes_copies_of_training_images(weights, tmp_path, seeds, suffix, expected):
    [row] = score(weights, tmp_path / "out", night=write_classes(tmp_path / "x", seeds, suffix))
    assert (row.images, len(row.excluded), row.unseen) == expected
    assert row.training_images == 0


def test_eval_marks_requested_training_images(weights, tmp_path):
    copy, day = write_classes(tmp_path / "copy", range(4)), weights.parent.with_name("day")
    rows = score(weights, tmp_path / "out", night=copy, everything=f"{day}:all")
    assert [(row.title, row.images, row.unseen) for row in rows] == [
        ("night (4 training images)", 4, False),
        ("everything (8 training images)", 12, False),
    ]


def test_fine_tuned_model_excludes_images_of_both_runs(weights, tmp_path):
    data = {"dusk": f"{write_classes(tmp_path / 'dusk', range(20, 24))}:all"}
    overrides = ["SOLVER.MAX_ITER", 1, "OUTPUT_DIR", tmp_path / "run"]
    tuned = train(config_for_data(data, weights=weights, overrides=overrides))
    mixed = write_classes(tmp_path / "mixed", [0, 1, 20, 21, 30, 31])
    [row] = score(tuned, tmp_path / "out", mixed=mixed)
    assert row.excluded == [f"mixed/{'ab'[i % 2]}/mixed_{i}.png" for i in (0, 1, 20, 21)]


def test_model_file_holds_no_absolute_path(weights, tmp_path):
    with safe_open(weights, "pt") as file:
        assert weights.parents[1].name not in json.dumps(file.metadata())
    moved_run = shutil.copytree(weights.parent, tmp_path / "moved")
    assert [row.images for row in score(moved_run / weights.name, tmp_path / "out")] == [4]
    shared = shutil.copy(weights, tmp_path)
    with pytest.raises(UserError, match=r"dataset day is unknown.*Pass --data"):
        score(shared, tmp_path / "out")
    [row] = score(shared, tmp_path / "out", other=weights.parent.with_name("day"))
    assert (row.images, row.unseen) == (4, False)


def test_model_file_holds_no_directory_that_a_config_names(tmp_path):
    root = write_classes(tmp_path / "photos", range(4))
    paths = ["DATASETS.TRAIN", [str(root)], "DATASETS.TEST", [f"{root}:all"]]
    overrides = [*CLASSIFIER, *paths, "OUTPUT_DIR", tmp_path / "run"]
    weights = train(load_config("applenet/class_folders", overrides))
    with safe_open(weights, "pt") as file:
        assert tmp_path.name not in json.dumps(file.metadata())
    assert list(load_config(weights=weights).DATASETS.TEST) == [f"{root}:all"]


def test_compare_pairs_only_identical_images(weights, tmp_path):
    for run, first_seed in ("first", 20), ("same", 20), ("other", 30):
        root = tmp_path / f"{run}_data"
        for index in range(4):
            (directory := root / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
            generate_photo(first_seed + index).save(directory / f"{index}.png")
        score(weights, tmp_path / run, night=root)
    table = compare_runs({n: [tmp_path / n] for n in ("first", "same", "other")}, tmp_path / "out")
    intervals = {row[1]: str(row[-2:]) for row in table.rows if row[0] == "night"}
    assert intervals == {"first": "[nan, nan]", "same": "[0.0, 0.0]", "other": "[nan, nan]"}


@pytest.mark.parametrize("test_path", ["all/night", "link"])
def test_test_set_inside_training_set_is_rejected(tmp_path, test_path):
    write_photos(tmp_path / "all/day", generate_photos(range(4)))
    write_photos(tmp_path / "all/night", generate_photos(range(4, 8)))
    (tmp_path / "link").symlink_to(tmp_path / "all/night")
    with pytest.raises(UserError, match="test set night is part of the training set day"):
        config_for_data({"day": tmp_path / "all"}, test={"night": tmp_path / test_path})


def test_copy_of_training_set_is_a_source_domain(tmp_path):
    for split, seeds in ("train", range(4)), ("val", [4]), ("test", [5, 6]):
        write_photos(tmp_path / "day", generate_photos(seeds), split)
    test = {"night": shutil.copytree(tmp_path / "day", tmp_path / "copy")}
    split = load_split(config_for_data({"day": tmp_path / "day"}, test=test), "night")
    assert (split.domain, len(split.samples)) == ("day", 2)


def test_attribute_filter_selects_a_domain(tmp_path):
    root = tmp_path / "bdd"
    write_bdd(root, {name: (image, BOXES) for name, image in generate_photos(range(12)).items()})
    frames = json.loads((root / "labels/det.json").read_text())
    for index, frame in enumerate(frames):
        weather = ("clear", "rainy", "partly cloudy")[index % 3]
        frame["attributes"] = {"timeofday": ("dawn/dusk", "night")[index // 6], "weather": weather}
    (root / "labels/det.json").write_text(json.dumps(frames))
    options = {"config_file": "demo", "overrides": TINY_DEMO}
    test = {
        "rain": f"{root}:timeofday=Night,weather=rainy",
        "either": f"{root}:timeofday=night,weather=rainy,weather=partly cloudy:all",
    }
    cfg = config_for_data({"dusk": f"{root}:timeofday=dawn/dusk"}, test=test, **options)
    splits = {name: load_split(cfg, name) for name in (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST)}
    numbers = {name: {int(s.path.stem) for s in split.samples} for name, split in splits.items()}
    assert numbers["dusk:train"] | numbers["dusk"] == set(range(6))
    assert (numbers["rain"], numbers["either"]) == ({7, 10}, {7, 8, 10, 11})
    assert splits["rain"].domain == "rain"
    with pytest.raises(UserError, match="is part of the training set"):
        config_for_data({"all": root}, test=test, **options)
    assert len(check_data(f"{root}:timeofday=night").dataset.records) == 6
    with pytest.raises(UserError, match="has no test split"):
        check_data(f"{root}:timeofday=night:test")
    with pytest.raises(UserError, match=r"has weather=snowy\. Its attributes: weather=clear, "):
        config_for_data({"all": f"{root}:weather=snowy"}, **options)
