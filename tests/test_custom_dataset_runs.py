"""Training and evaluation on custom datasets, and the reports."""

import csv
import json
import os
import shutil
import subprocess
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from clipgap import Predictor, config_for_data, load_config, train
from clipgap.cli import main
from clipgap.data import catalog
from clipgap.detection.evaluator import DetectionEvaluator
from clipgap.engine.task import load_split
from tests.classification_data import VIT, write_classes
from tests.detection_data import (
    WRITERS,
    add_formatting_noise,
    generate_scenes,
    write_coco,
    write_text_file,
    write_voc,
    write_yolo,
)
from tests.helpers import TINY_CLIP, get_error_message
from tests.segmentation_data import generate_scene, save_image

UNSAFE_NAMES = {"car": "<script>", "bus": "=1+1", "truck": "a_b & c"}
SCENES = generate_scenes(8)
FAST_OVERRIDES = ["MODEL.DEVICE", "cpu", "DATALOADER.NUM_WORKERS", 0, "EVAL.RESAMPLES", 20]
DETECTOR_OVERRIDES = [
    *FAST_OVERRIDES,
    *TINY_CLIP,
    "MODEL.ENCODER.SOURCE",
    "clip",
    "SOLVER.MAX_ITER",
    3,
]
SEGMENTER_OVERRIDES = [*FAST_OVERRIDES, "MODEL.TIMM.WEIGHTS", "random", "SOLVER.MAX_ITER", 2]
CLASSIFIER_OVERRIDES = [*FAST_OVERRIDES, *TINY_CLIP, *VIT, "SOLVER.MAX_ITER", 3]


def run_cli(*args):
    main([str(arg) for arg in args])


def read_results(output_directory):
    return json.loads((output_directory / "results.json").read_text())


@pytest.fixture(scope="module")
def custom_run(tmp_path_factory):
    """Return a directory with `day`, a dataset with unsafe class names, and a `run` on it."""
    root = tmp_path_factory.mktemp("custom_run")
    write_yolo(root / "day", generate_scenes(8, UNSAFE_NAMES))
    args = ["--prompt", "=1+1=a photo of a bus", "--conditions", "at night", "--image-size", 96]
    run_cli(
        "train", "--output", root / "run", *args, "--data", f"day={root}/day", *DETECTOR_OVERRIDES
    )
    return root


@pytest.fixture
def mock_inference(monkeypatch):
    """Replace inference with jittered ground-truth boxes and one false positive per image."""

    def run_inference(self, cfg, model, split):
        for sample in split.samples:
            rng = np.random.default_rng(int(sample.read().sum()))
            boxes = np.vstack([sample.boxes.round(3), [[5, 5, 40, 40]]])
            boxes += rng.normal(0, 3, boxes.shape)
            classes = np.r_[sample.classes, 1]
            yield {"boxes": boxes, "scores": rng.random(len(boxes)), "classes": classes}, []

    monkeypatch.setattr(DetectionEvaluator, "run_inference", run_inference)


def test_eval_scores_same_boxes_equally_in_every_format(detector_path, mock_inference, tmp_path):
    for label_format, writer in WRITERS.items():
        for name in (label_format, f"noisy_{label_format}"):
            writer(tmp_path / name, SCENES)
        add_formatting_noise(tmp_path / f"noisy_{label_format}")
    datasets = [f"{path.name}={path}" for path in tmp_path.iterdir()]
    run_cli(
        "eval",
        "--weights",
        detector_path,
        "--output",
        tmp_path / "out",
        "--data",
        *datasets,
        *FAST_OVERRIDES,
    )
    rows = read_results(tmp_path / "out")["domains"].values()
    assert len(rows) == 10 and {row["images"] for row in rows} == {8}
    (score,) = {round(row["score"], 6) for row in rows}
    assert 20 < score < 100


def test_eval_coco_metrics_and_threshold_match_pycocotools(detector_path, mock_inference, tmp_path):
    write_coco(tmp_path / "set", SCENES, labels="labels.json")
    run_cli(
        "eval",
        "--weights",
        detector_path,
        "--output",
        tmp_path,
        "--coco",
        "--data",
        tmp_path / "set",
    )
    results, ground_truth = read_results(tmp_path), COCO(tmp_path / "set/labels.json")
    cfg = load_config(
        overrides=["DATA.SETS", [{"name": "a", "path": str(tmp_path / "set")}]],
        weights=detector_path,
    )
    split = load_split(cfg, "a")
    samples = split.samples
    image_ids = {image["file_name"]: key for key, image in ground_truth.imgs.items()}
    category_ids = {record["name"]: key for key, record in ground_truth.cats.items()}
    detections = [
        {
            "image_id": image_ids[sample.path.name],
            "category_id": category_ids[cfg.DATA.CLASSES[index]],
        }
        | {"score": score, "bbox": [*box[:2], *(box[2:] - box[:2])]}
        for sample, (columns, _) in zip(
            samples, DetectionEvaluator().run_inference(cfg, None, split), strict=True
        )
        for box, score, index in zip(*columns.values(), strict=True)
    ]
    reference = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()
    row = results["domains"]["set"]
    assert [row[f"COCO {name}"] for name in ("AP", "AP50", "APs")] == pytest.approx(
        100 * reference.stats[[0, 1, 3]]
    )

    all_area_records = [
        record for record in reference.evalImgs if record and record["aRng"] == [0, 1e10]
    ]
    scores, matches = (
        np.concatenate([np.atleast_2d(record[key])[0] for record in all_area_records])
        for key in ("dtScores", "dtMatches")
    )

    def count_outcomes(threshold):
        true_positives, false_positives = (
            int(np.sum(mask & (scores > threshold))) for mask in (matches > 0, matches == 0)
        )
        return {
            "found": true_positives,
            "misses": len(ground_truth.anns) - true_positives,
            "false_alarms": false_positives,
        }

    def compute_f1(threshold):
        true_positives, false_negatives, false_positives = count_outcomes(threshold).values()
        return 2 * true_positives / (2 * true_positives + false_negatives + false_positives)

    suggested = results["threshold"]["suggested"]
    assert results["threshold"]["domains"]["set"] == count_outcomes(suggested)
    assert compute_f1(suggested) == max(map(compute_f1, np.arange(1, 100) / 100))


def test_train_applies_prompt_and_size_flags_and_evaluates(custom_run):
    cfg = load_config(weights=custom_run / "run/model.safetensors")
    prompts = dict(zip(cfg.DATA.CLASSES, cfg.MODEL.CLASSIFIER.PROMPTS, strict=True))
    assert prompts["=1+1"] == "a photo of a bus" and prompts["a_b & c"] == "a photo of a a b & c"
    assert cfg.MODEL.CLASSIFIER.CONDITIONS == ["at night"] and cfg.INPUT.MIN_SIZE_TEST == 96
    assert "is expected to take about" in (custom_run / "run/log.txt").read_text()
    (row,) = read_results(custom_run / "run")["domains"].values()
    assert not row["unseen"] and 0 < row["images"] < 4


def test_train_scans_each_path_once_per_workflow_call(tmp_path, monkeypatch):
    detect_format, scan_counts = catalog.detect_format, Counter()

    def count_scan(path, label_type):
        scan_counts[path.name] += 1
        return detect_format(path, label_type)

    monkeypatch.setattr(catalog, "detect_format", count_scan)
    for name in ("day", "night"):
        write_voc(tmp_path / name, SCENES)
    args = ["--data", tmp_path / "day", "--test"]
    args += [f"night_{split}={tmp_path}/night:{split}" for split in ("train", "val")]
    run_cli("train", "--output", tmp_path / "run", "--image-size", 96, *args, *DETECTOR_OVERRIDES)
    assert list(read_results(tmp_path / "run")["domains"]) == ["day", "night_train", "night_val"]
    # Each path has two splits. `config_for_data`, `train` and `evaluate` each scan it once.
    assert scan_counts == {"day": 3, "night": 3}


def test_eval_uses_validation_split_of_training_dataset(custom_run, tmp_path):
    copied_dataset = shutil.copytree(custom_run / "day", tmp_path / "copy")
    args = [
        "--data",
        f"original={custom_run}/day",
        f"full={custom_run}/day:all",
        copied_dataset,
        *FAST_OVERRIDES,
    ]
    run_cli("eval", "--weights", custom_run / "run/model.safetensors", "--output", tmp_path, *args)
    rows = read_results(tmp_path)["domains"]
    assert (
        rows["original"]["images"] == read_results(custom_run / "run")["domains"]["day"]["images"]
    )
    assert rows["copy"]["images"] == rows["original"]["images"] and not rows["copy"]["unseen"]
    assert rows["full"]["images"] == 8 and not rows["original"]["unseen"]


def test_eval_does_not_overwrite_unrelated_results_file(detector_path, tmp_path, capsys):
    write_text_file(tmp_path / "results.md", "My notes")
    assert "results.md" in get_error_message(
        capsys, ["eval", "--weights", detector_path, "--output", tmp_path]
    )
    assert (tmp_path / "results.md").read_text() == "My notes"


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.sources = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text.strip())


def assert_names_are_escaped(directory, stem="results", page="report.html"):
    page = ParsedPage((directory / page).read_text())
    assert "script" not in page.tags and set(UNSAFE_NAMES.values()) <= set(page.texts)
    assert all(source.startswith("data:image/jpeg") for source in page.sources)
    cells = {
        cell
        for row in csv.reader((directory / f"{stem}.csv").open(encoding="utf-8-sig"))
        for cell in row
    }
    assert {"<script>", "'=1+1", "a_b & c"} <= cells
    latex, markdown = ((directory / f"{stem}.{suffix}").read_text() for suffix in ("tex", "md"))
    assert r"\textless{}script\textgreater{}" in latex and r"a\_b \& c" in latex
    assert "&lt;script&gt;" in markdown and r"a\_b &amp; c" in markdown


def test_reports_escape_unsafe_class_names(custom_run):
    assert_names_are_escaped(custom_run / "run")


@pytest.mark.slow
def test_browser_renders_html_report(custom_run, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-quic --disable-component-update" + " --no-sandbox" * (os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path}", "--dump-dom"]
    process = subprocess.run(
        [*command, (custom_run / "run/report.html").as_uri()],
        capture_output=True,
        text=True,
        check=True,
        timeout=120,
    )
    page = ParsedPage(process.stdout)
    assert {"svg", "img", "table"} <= set(page.tags) and "script" not in page.tags
    assert set(UNSAFE_NAMES.values()) <= set(page.texts)


def test_fine_tuning_keeps_classes_and_source_domain(custom_run, tmp_path, capsys):
    write_voc(tmp_path / "night", SCENES)
    args = [
        "train",
        "--weights",
        custom_run / "run/model.safetensors",
        "--output",
        tmp_path / "run",
    ]
    args += [
        "--data",
        f"night={tmp_path}/night",
        "--test",
        f"day={custom_run}/day:val",
        *FAST_OVERRIDES,
    ]
    args += ["SOLVER.MAX_ITER", 2]
    assert "keeps its prompts" in get_error_message(capsys, [*args, "--conditions", "at dusk"])
    run_cli(*args, "--rename", "car=<script>", "--classes", "<script>")
    assert "ignoring labels that are not in DATA.CLASSES: " in capsys.readouterr().err
    rows = read_results(tmp_path / "run")["domains"]
    assert list(rows) == ["night", "day"] and not any(row["unseen"] for row in rows.values())
    assert rows["night"]["classes"]["<script>"]["boxes"] > 0


@pytest.mark.cuda
def test_config_for_data_uses_workers_on_cuda_and_model_runs_on_cpu(custom_run, tmp_path):
    args = [*DETECTOR_OVERRIDES[len(FAST_OVERRIDES) :], "OUTPUT_DIR", tmp_path]
    cfg = config_for_data({"day": custom_run / "day"}, image_size=96, overrides=args)
    assert cfg.MODEL.DEVICE == "cuda" and cfg.DATALOADER.NUM_WORKERS > 0
    model_path, image = train(cfg), next((custom_run / "day/images").iterdir())
    fp32_overrides = ["RUN.PRECISION", "fp32", "MODEL.DEVICE"]
    cuda_prediction, cpu_prediction = (
        Predictor(model_path, threshold=0, overrides=[*fp32_overrides, device])(image)
        for device in ("cuda", "cpu")
    )
    assert cuda_prediction.scores[0] == pytest.approx(cpu_prediction.scores[0], abs=0.02)


def test_config_for_data_derives_sizes_and_schedule_from_dataset(tmp_path):
    def build_config(image_count, image_size, box_size):
        boxes = [("dot", [9, 9, 9 + box_size, 9 + box_size])]
        root = tmp_path / f"{image_count}-{box_size}"
        write_voc(root, {str(i): (Image.new("L", image_size), boxes) for i in range(image_count)})
        return config_for_data({"day": root})

    small_box_cfg, large_box_cfg = (
        build_config(4, (1600, 900), 8),
        build_config(36, (300, 400), 280),
    )
    assert (small_box_cfg.INPUT.MIN_SIZE_TEST, large_box_cfg.INPUT.MIN_SIZE_TEST) == (720, 378)
    assert small_box_cfg.MODEL.VIT.CANVAS == [45, 80] and large_box_cfg.MODEL.VIT.CANVAS == [32, 24]
    assert large_box_cfg.MODEL.ANCHOR_GENERATOR.SIZES[-1][-1] > 350
    assert large_box_cfg.SOLVER.MAX_ITER == 3 * small_box_cfg.SOLVER.MAX_ITER


def write_masks(root, ids, start_index=0):
    for index in range(start_index, start_index + 4):
        image, labels = generate_scene(ids, index)
        save_image(image, root / f"images/{index}.jpg")
        save_image(labels, root / f"masks/{index}_mask.png")


def test_train_runs_proca_on_masks_and_eval_matches_classes_by_name(tmp_path):
    write_masks(tmp_path / "day", [0, 7, 100, 200])
    write_masks(tmp_path / "dusk", [0, 7, 100, 200], start_index=4)
    args = ["--data", tmp_path / "day", "--unlabelled", tmp_path / "dusk", "--void", 200]
    run_cli(
        "train",
        "--output",
        tmp_path / "run",
        *args,
        "--classes",
        *UNSAFE_NAMES.values(),
        *SEGMENTER_OVERRIDES,
    )
    assert (tmp_path / "run/pseudo_labels.safetensors").exists()
    assert_names_are_escaped(tmp_path / "run")

    # Use the predictions as ground truth, with permuted ids that classes.txt defines.
    predictor, id_permutation = (
        Predictor(tmp_path / "run/model.safetensors"),
        np.array([2, 0, 1], np.uint8),
    )
    for path in (tmp_path / "dusk/images").iterdir():
        save_image(
            id_permutation[predictor(path).labels], tmp_path / f"dusk/masks/{path.stem}_mask.png"
        )
    write_text_file(tmp_path / "dusk/classes.txt", "=1+1\nA_B & C\nother\n")
    args = [
        "--data",
        tmp_path / "dusk",
        "--rename",
        "other=<script>",
        "--output",
        tmp_path / "out",
    ]
    run_cli("eval", "--weights", tmp_path / "run/model.safetensors", *args)
    row = read_results(tmp_path / "out")["domains"]["dusk"]
    assert (row["score"], row["unseen"], row["training_images"]) == (100, False, 4)


def test_config_for_data_maps_binary_masks_to_two_classes(tmp_path):
    write_masks(tmp_path, [0, 255])
    cfg = config_for_data({"cracks": tmp_path}, classes=["wall", "crack"])
    assert cfg.DATA.LABEL_NAMES == [[0, "wall"], [255, "crack"]]


def test_train_builds_classifier_from_class_directories(tmp_path):
    write_classes(tmp_path / "day", 4, ["<script>", "=1+1", "a_b & c", "dogs", "Dog"])
    write_classes(tmp_path / "night", 2, ["<SCRIPT>", "dog"], background=20)
    args = ["--data", tmp_path / "day", "--test", tmp_path / "night", "--rename", "dogs=dog"]
    run_cli("train", "--output", tmp_path / "run", *args, *CLASSIFIER_OVERRIDES)
    rows = read_results(tmp_path / "run")["domains"]
    assert len(rows["day"]["classes"]) == 4 and rows["night"]["images"] == 4
    assert all(class_row["images"] for class_row in rows["day"]["classes"].values())
    assert_names_are_escaped(tmp_path / "run")


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        ("", "--data NAME=PATH or --config-file"),
        ("--config-file demo --rename a=b", "--rename requires --data"),
        ("--data a={0}/absent", "absent does not exist"),
        ("--data a={0} --output {0}/run", "never written to"),
        ("--data a={0} --test a={0}:all", "Two datasets are named a"),
        ("--data a={0} --task classification", "no labels. Expected one of: class directories"),
        ("--data a={0} --void 3", "--void has no effect"),
        ("--data a={0} --classes cat", "--classes has unknown classes: cat"),
        ("--data a={0} --prompt cat=tiger", "--prompt has unknown classes: cat"),
        ("--data a={0} --rename cat", "OLD=NEW"),
    ],
)
def test_train_rejects_invalid_flags(custom_run, capsys, args, expected_message):
    assert expected_message in get_error_message(
        capsys, ["train", *args.format(custom_run / "day").split()]
    )


def test_compare_uses_paired_bootstrap_resamples(detector_path, mock_inference, tmp_path, capsys):
    write_voc(tmp_path / "set", SCENES)
    args = ["eval", "--weights", detector_path, "--data", tmp_path / "set", "EVAL.RESAMPLES", 200]
    runs = dict(
        zip(UNSAFE_NAMES.values(), ([], ["EVAL.AP_RULE", "voc07"], ["--limit", 5]), strict=True)
    )
    for name, extra_args in runs.items():
        run_cli(*args, *extra_args, "--output", tmp_path / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        run_cli("compare", *runs, "--output", "both")
    assert_names_are_escaped(tmp_path / "both", "comparison", "comparison.html")
    rows = list(csv.DictReader((tmp_path / "both/comparison.csv").open(encoding="utf-8-sig")))
    baseline, identical, limited = rows[:3]
    assert float(baseline["95% high"]) - float(baseline["95% low"]) > 5
    assert (identical["change low"], identical["change high"]) == ("0.0", "0.0")
    assert limited["change"] and not limited["change low"]
    assert "no results" in get_error_message(
        capsys, ["compare", tmp_path, tmp_path / "set", "--output", tmp_path]
    )
