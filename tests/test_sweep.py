"""`clipgap sweep`: its files, shared stages, resuming and tables, and `compare` on its seeds."""

import csv
import json
import statistics
import subprocess
import sys
import time

import pytest
import yaml

from clipgap.cli import main
from clipgap.engine.trainer import Trainer
from clipgap.errors import UserError
from clipgap.evaluation.table_writers import Spread, Table
from clipgap.sweep.definition import read_sweep
from tests.classification_data import (
    build_few_shot_config,
    build_linear_config,
    build_styler_config,
)
from tests.helpers import assert_same_tensors, get_error_message


def write_sweep(directory, cfg, **fields):
    (directory / "base.yaml").write_text(cfg.dump())
    content = {"config": "base.yaml", "seeds": [0, 1]} | fields
    (directory / "test.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return ["sweep", str(directory / "test.yaml"), "--output"]


def write_mixstyle_sweep(directory):
    rows = {"plain": {"MODEL.ENCODER.HOOKS": []}, "mixed": {"MIXSTYLE.PROBABILITY": 1}}
    cfg = build_linear_config(directory, "SOLVER.BASE_LR", 0.05)
    return write_sweep(directory, cfg, rows=rows)


def read_table(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def count_steps(monkeypatch, interrupt_at=None):
    steps, run_step = [], Trainer.run_step

    def run_counted_step(trainer):
        if len(steps) == interrupt_at:
            raise KeyboardInterrupt
        steps.append(type(trainer.model).__name__)
        run_step(trainer)

    monkeypatch.setattr(Trainer, "run_step", run_counted_step)
    return steps


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    main([*write_mixstyle_sweep(directory), str(directory / "output")])
    return directory / "output"


def read_scores(directory):
    paths = sorted(directory.glob("seed_*/results.json"))
    return [json.loads(path.read_text())["unseen_mean"] for path in paths]


def test_table_has_the_mean_and_deviation_of_the_runs(finished_sweep):
    plain, mixed = (read_scores(finished_sweep / name) for name in ("plain", "mixed"))
    _, row = read_table(finished_sweep / "sweep.csv")
    assert (row["row"], row["baseline"], row["seeds"]) == ("mixed", "plain", "2")
    changes = [a - b for a, b in zip(mixed, plain, strict=True)]
    for column, values in ("unseen mean", mixed), ("change in unseen mean", changes):
        assert float(row[column]) == pytest.approx(statistics.mean(values), abs=0.006)
        assert float(row[f"{column} std"]) == pytest.approx(statistics.stdev(values), abs=0.006)


def test_table_omits_the_unseen_mean_if_the_rows_have_different_unseen_domains(tmp_path):
    rows = {name: {"DATASETS.TRAIN": [f"shapes/{name}"]} for name in ("dark", "grey")}
    cfg = build_linear_config(tmp_path, "DATASETS.TEST", "[shapes]")
    main([*write_sweep(tmp_path, cfg, rows=rows, seeds=[0]), str(tmp_path / "output")])
    baseline, row = read_table(tmp_path / "output/sweep.csv")
    assert "unseen mean" not in row
    expected = float(row["light"]) - float(baseline["light"])
    assert float(row["change in light"]) == pytest.approx(expected, abs=0.011)


def test_interrupted_sweep_resumes_to_the_same_table(finished_sweep, tmp_path):
    command = [*write_mixstyle_sweep(tmp_path), str(tmp_path / "output")]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        count_steps(patch, interrupt_at=9)
        main(command)
    with pytest.MonkeyPatch.context() as patch:
        steps = count_steps(patch)
        main(command)
        main(command)
    assert len(steps) == 4 * 6 - 8  # The last checkpoint was after 8 steps.
    assert_same_results(tmp_path / "output", finished_sweep)


def assert_same_results(directory, expected_directory):
    for name in ("sweep.csv", "sweep.md", "sweep.tex"):
        assert (directory / name).read_bytes() == (expected_directory / name).read_bytes()
    for path in expected_directory.glob("*/*/model.safetensors"):
        assert_same_tensors(directory / path.relative_to(expected_directory), path)


@pytest.mark.slow
def test_killed_sweep_resumes_in_parallel_to_the_same_table(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Rounding depends on the thread count.
    command = [sys.executable, "-m", "clipgap", *write_mixstyle_sweep(tmp_path)]
    subprocess.run([*command, tmp_path / "expected"], check=True)
    with subprocess.Popen([*command, tmp_path / "output"]) as process:
        while process.poll() is None and not (tmp_path / "output/mixed/seed_0/classifier").exists():
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "output/sweep.csv").exists()
    subprocess.run([*command, tmp_path / "output", "--num-gpus", "2"], check=True)
    assert_same_results(tmp_path / "output", tmp_path / "expected")


def test_rows_share_equal_stages_and_image_features(tmp_path, monkeypatch):
    command = write_sweep(tmp_path, build_styler_config(tmp_path), seeds=[3])
    steps = count_steps(monkeypatch)
    main([*command, str(tmp_path / "output"), "--grid", "ARCFACE.SCALE", "[5, 9]"])
    assert steps.count("StyleLearner") == 9 and steps.count("HeadTrainer") == 12
    assert len(list(tmp_path.glob("output/*/seed_3/styles/tsne.png"))) == 2
    assert not list(tmp_path.glob("output/*/*/features"))
    rows = read_table(tmp_path / "output/sweep.csv")
    assert [(x["row"], x["unseen mean std"]) for x in rows] == [
        ("ARCFACE.SCALE=5", ""),
        ("ARCFACE.SCALE=9", ""),
    ]


def test_a_row_that_only_changes_testing_trains_nothing(tmp_path, monkeypatch):
    rows = {"light": {}, "grey": {"DATASETS.TEST": ["shapes/grey"]}}
    command = write_sweep(tmp_path, build_linear_config(tmp_path), rows=rows, seeds=[0])
    steps = count_steps(monkeypatch)
    main([*command, str(tmp_path / "output")])
    assert len(steps) == 6 and (tmp_path / "output/grey/seed_0/config.yaml").exists()
    assert [row["light"] != "" for row in read_table(tmp_path / "output/sweep.csv")] == [
        True,
        False,
    ]


def test_a_failed_run_does_not_stop_the_others(tmp_path, capsys):
    rows = {"diverged": {"SOLVER.BASE_LR": 1e30}, "stable": {}}
    command = write_sweep(tmp_path, build_linear_config(tmp_path), rows=rows, seeds=[0])
    with pytest.raises(SystemExit, match="2"):
        main([*command, str(tmp_path / "output")])
    assert "1 of 2 runs failed: (diverged, seed 0)" in capsys.readouterr().err
    assert [row["row"] for row in read_table(tmp_path / "output/sweep.csv")] == ["stable"]


@pytest.mark.parametrize(
    ("fields", "args", "expected"),
    [
        ({"seed": 1}, "", "has the field seed, but"),
        ({"seeds": 3}, "", "seeds is 3, but must be a list"),
        ({"seeds": [1, 1]}, "", "list of unique values"),
        ({"rows": {"a": {"base": "b"}}}, "", "not an earlier row"),
        ({"rows": {"a": {"SOLVER.LR": 1}}}, "", "Unknown config key SOLVER.LR in the row a"),
        ({"rows": {"a": {}, "b": {"SOLVER.BASE_LR": -1}}}, "", "Row b: SOLVER.BASE_LR"),
        ({"rows": {"a": {"ARCFACE.SCALE": 2}}}, "", "Row a: ARCFACE.SCALE has no effect"),
        ({}, "ARCFACE.SCALE 2", "no effect on any row"),
        ({}, "SEED 2", "Use --seeds"),
        ({"rows": {"a": {"config": "demo"}}}, "--config-file demo", "has its own config"),
        ({}, "--rows a", "has no row a"),
        ({}, "--grid SOLVER.BASE_LR 0.1", "list of unique values"),
        ({"grid": {key: list(range(99)) for key in ("A.B", "C.D")}}, "", "the limit is 10,000"),
    ],
)
def test_invalid_sweep_fails_before_any_run(fields, args, expected, tmp_path, capsys):
    command = write_sweep(tmp_path, build_linear_config(tmp_path), **fields)
    assert expected in get_error_message(capsys, [*command, tmp_path / "output", *args.split()])
    assert not (tmp_path / "output").exists()


def test_rows_inherit_from_their_base_at_each_point_of_the_grid(tmp_path):
    text = """Config: demo\r\n\r\noverrides: {A.B: 1}\r\ngrid: {C: {D: [1, 2]}}\r\nrows:\r
      a:\r\n      ../b: {A.B: 2}\r\n      c: {base: ../b, E.F: 3}\r\n"""
    (path := tmp_path / "test.yaml").write_text(text, "utf-8-sig")
    variants = read_sweep(path).list_variants()
    assert (variants[5].name, variants[5].baseline) == ("c C.D=2", "../b C.D=2")
    assert variants[5].values == {"A.B": 2, "E.F": 3, "C.D": 2}
    assert [x.baseline for x in variants[:3]] == ["a C.D=1"] * 3
    assert variants[2].directory_name.startswith("b_C.D=1-")
    with pytest.raises(UserError, match="Shipped sweeps: applenet"):
        read_sweep(tmp_path / "missing.yaml")


def test_tables_format_a_spread_and_escape_names():
    table = Table(
        ["row", "x"], [["=a_b", Spread.from_values([1, 3])], ["c", Spread.from_values([])]]
    )
    assert table.to_csv() == "row,x,x std\r\n'=a_b,2.0,1.41\r\nc,,\r\n"
    assert r"| =a\_b | 2.0 ± 1.4 |" in table.to_markdown()
    assert r"=a\_b & 2.0 $\pm$ 1.4 \\" in table.to_latex()


def test_compare_accepts_groups_of_seeds(finished_sweep, tmp_path):
    groups = [f"b={path}" for path in (finished_sweep / "mixed").glob("seed_*")]
    main(["compare", f"a={finished_sweep / 'plain'}", *groups, "--output", str(tmp_path)])
    row, expected = (
        read_table(tmp_path / "comparison.csv")[-1],
        read_table(finished_sweep / "sweep.csv")[-1],
    )
    assert (row["run"], row["seeds"], row["seed std"]) == ("b", "2", expected["unseen mean std"])
    assert (row["top-1"], row["change"]) == (
        expected["unseen mean"],
        expected["change in unseen mean"],
    )


def test_compare_accepts_seeds_that_exclude_different_shots(tmp_path):
    command = write_sweep(tmp_path, build_few_shot_config(tmp_path), rows={"a": {}})
    main([*command, str(tmp_path / "output")])
    groups = [f"{name}={tmp_path / 'output/a'}" for name in ("first", "second")]
    main(["compare", *groups, "--output", str(tmp_path)])
    rows = {row["domain"]: row for row in read_table(tmp_path / "comparison.csv")}
    (expected,) = read_table(tmp_path / "output/sweep.csv")
    for name, has_interval in ("base", False), ("new", True):
        assert rows[name]["top-1"] == expected[name] and float(rows[name]["change"]) == 0
        assert bool(rows[name]["95% low"]) == has_interval


def test_interval_of_a_group_is_the_t_interval_if_the_images_add_no_variance(tmp_path):
    for name, scores in {"a": [50], "b": [51, 53, 55, 57, 59]}.items():
        for seed, score in enumerate(scores):
            (directory := tmp_path / name / f"seed_{seed}").mkdir(parents=True)
            domain = {"score": score, "unseen": False, "images": "", "scores": [score] * 20_000}
            content = {"model": "", "metric": "m", "protocol": "", "domains": {"d": domain}}
            for file_name in ("results.json", "resamples.json"):
                (directory / file_name).write_text(json.dumps(content))
    main(["compare", str(tmp_path / "a"), str(tmp_path / "b"), "--output", str(tmp_path / "c")])
    row, margin = read_table(tmp_path / "c/comparison.csv")[1], 2.776 * 2**0.5
    assert float(row["change low"]) == pytest.approx(5 - margin, abs=0.15)
    assert float(row["change high"]) == pytest.approx(5 + margin, abs=0.15)
