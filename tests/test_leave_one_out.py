"""Leave-one-domain-out training."""

import json

import torch

from clipgap import load_model, train
from clipgap.cli import main
from tests.classification_data import (
    build_linear_config,
    build_tiny_overrides,
    evaluate_model,
)
from tests.helpers import (
    drop_unused_overrides,
)


def test_leave_one_out_reports_each_fold_and_saves_their_ensemble(tmp_path, capsys):
    settings = "SOLVER.MAX_ITER 60  SOLVER.CHECKPOINT_PERIOD 99  SOLVER.IMS_PER_BATCH 8"
    settings += "  OPTIMIZER.NAME adamw  DATASETS.TRAIN [shapes]  DATASETS.TEST [shapes]"
    overrides = build_tiny_overrides(
        *settings.split(), "MIXSTYLE.STAGES", "[res2]", "SOLVER.BASE_LR", 0.003
    )
    overrides = drop_unused_overrides("mixstyle/pacs", overrides)
    main(["train", "--config-file", "mixstyle/pacs", "--output", str(tmp_path), *overrides])
    results = json.loads((tmp_path / "results.json").read_text())
    assert "unseen mean" in capsys.readouterr().out and results["unseen_mean"] > 60
    for domain, row in results["domains"].items():
        fold_path = tmp_path / f"without_{domain}.safetensors"
        fold_domains = evaluate_model(fold_path, "OUTPUT_DIR", tmp_path / "fold").domains
        assert row["unseen"] and [
            (domain.name, domain.score.value) for domain in fold_domains if domain.unseen
        ] == [(domain, row["score"])]

    inputs = [{"image": torch.randint(256, (3, 64, 64))}]
    fold_probabilities = [
        load_model(path)(inputs)[0]["probabilities"] for path in tmp_path.glob("without*.s*")
    ]
    actual = load_model(tmp_path / "model.safetensors")(inputs)[0]["probabilities"]
    torch.testing.assert_close(actual, torch.stack(fold_probabilities).mean(dim=0))


def test_leave_one_out_marks_domain_outside_held_out_as_seen(tmp_path):
    overrides = "DATASETS.TRAIN [shapes]  DATASETS.TEST [shapes]  CLASSIFIER.LEAVE_ONE_OUT True"
    model = train(
        build_linear_config(tmp_path, *overrides.split(), "CLASSIFIER.HELD_OUT", "[Dark,light]")
    )
    rows = [(row.unseen, row.training_images) for row in evaluate_model(model).domains]
    assert rows == [(True, 0), (False, 16), (True, 0)]
