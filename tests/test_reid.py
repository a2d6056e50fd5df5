"""Re-identification: the Market-1501 layout, its protocol, and the embedding model."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import average_precision_score

from clipgap import Predictor, evaluate, export, load_config, train
from clipgap.engine.task import load_split
from clipgap.errors import UserError
from clipgap.reid import evaluator
from clipgap.reid.datasets import PersonSample
from tests.reid_data import TINY_REID, write_market


def build_config(output_directory, *overrides):
    tokens = [*TINY_REID, "OUTPUT_DIR", output_directory, *overrides]
    return load_config("reid/market_to_duke", tokens)


def build_custom_config(directory):
    datasets = [{"name": "own", "path": str(directory)}]
    return build_config(directory.parent / "output", "DATA.SETS", datasets)


@given(st.integers(0, 10**6))
def test_ranking_matches_a_plain_implementation(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers([5, 3, 2], size=(30, 3)).tolist()
    samples = [PersonSample("", Path(), 1, 1, True, i, (), c, bool(q)) for i, c, q in labels]
    embeddings = rng.normal(size=(30, 4))
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    expected = []
    for (identity, camera, is_query), query in zip(labels, embeddings, strict=True):
        gallery = sorted(
            (np.linalg.norm(query - embedding), label[0] == identity)
            for label, embedding in zip(labels, embeddings, strict=True)
            if not label[2] and label[:2] != [identity, camera]
        )
        matches = [is_match for _, is_match in gallery]
        if is_query and any(matches):
            precision = average_precision_score(matches, [-distance for distance, _ in gallery])
            expected.append((precision, 1 + matches.index(True)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluator, "QUERIES_PER_CHUNK", 4)
        actual = evaluator.rank_gallery(samples, embeddings)
    np.testing.assert_allclose(np.transpose(actual), np.reshape(expected, (-1, 2)))


def test_reader_drops_junk_and_keeps_distractors(tmp_path):
    write_market(root := tmp_path / "data", 0)
    (root / "query").rename(root / "Query")
    (root / "Query/Thumbs.db").write_text("text")
    (root / "Query/0009_C2s1_0.JPG").write_text("text")
    split = load_split(build_custom_config(root), "own")
    labels = [tuple(sample.serialize_labels()) for sample in split.samples]
    assert labels[:4] == [(7, 1, True), (7, 1, False), (7, 2, False), (7, 3, False)]
    assert len(labels) == 17 and labels[-1] == (0, 1, False)
    assert len(split.skipped) == 1 and "0009_C2s1_0.JPG" in split.skipped[0]


def test_reader_names_an_invalid_file_or_directory(tmp_path):
    write_market(root := tmp_path / "data", 0)
    (root / "query/photo.jpg").touch()
    with pytest.raises(UserError, match=r"photo\.jpg: the name must start with IDENTITY_cCAMERA"):
        load_split(build_custom_config(root), "own")
    with pytest.raises(UserError, match="has no query directory"):
        load_split(build_custom_config(root / "query"), "own")


def test_model_retrieves_new_identities_and_exports(tmp_path):
    weights = train(build_config(tmp_path, "SOLVER.MAX_ITER", 30, "SOLVER.BASE_LR", 0.01))
    results = evaluate(load_config(overrides=["OUTPUT_DIR", tmp_path], weights=weights))
    assert [domain.unseen for domain in results.domains] == [False, True]
    score = results.domains[0].score
    assert score.value > 60 and score.subsets["rank-10"] == 100  # Chance is about 30.

    pixels = np.random.default_rng(0).integers(256, size=(90, 40, 3), dtype=np.uint8)
    expected = Predictor(weights)(Image.fromarray(pixels)).embedding
    session = onnxruntime.InferenceSession(export(weights, tmp_path / "model.onnx"))
    np.testing.assert_allclose(session.run(None, {"image": pixels})[0], expected, atol=1e-4)
    assert np.linalg.norm(expected) == pytest.approx(1)
