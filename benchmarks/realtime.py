"""`detect_realtime`: `detector_nano` against ultralytics' nano models, from a frame to its boxes.

All models have random weights, the same classes, a 384×640 input and the same thread count. Each
gets the threshold that CANDIDATE_COUNT of its candidates exceed, so that the post-processing load
is equal. `detector_nano` runs in OpenVINO, and a peer's time is that of its fastest variant at the
same precision. The peers' exports take a minute, so they are kept in PEER_DIRECTORY.
"""

import os
import statistics
import tempfile
import time
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

from benchmarks import random_nano
from clipgap import Predictor, export
from clipgap.runtimes.sessions import SessionOptions, get_thread_count, open_session

PRECISIONS, RUNTIMES = ("fp32", "int8"), ("openvino", "onnxruntime")
CANDIDATE_COUNT = 100
FRAMES_PER_ROUND = 8
PEER_DIRECTORY = Path(__file__).resolve().parents[1] / "output/detect_realtime"
SPIN_SECONDS = 0.05  # A runtime's threads busy-wait after a run, which would slow the next model.


def choose_threshold(scores):
    return float(np.sort(scores)[-CANDIDATE_COUNT - 1])


def load_nano(weights, precision, frame, data_path):
    """Return functions that run the full path, which returns boxes, and the network alone."""
    path = weights.with_name(f"{precision}.xml")
    data = {"frames": data_path} if precision == "int8" else None
    export(weights, path, input_size=random_nano.INPUT_SIZE, precision=precision, data=data)
    predictor = Predictor(path)
    session = open_session(path, options=SessionOptions(batch_size=1))
    run_network = partial(session.run, predictor.prepare(frame)[1]["source"].pixels)
    predictor.threshold = choose_threshold(run_network()["scores"][0])
    return lambda: predictor(frame).boxes, run_network


def load_variants(directory, overrides, thread_count):
    """Map each (model, precision, variant) to its two functions."""
    from benchmarks import ultralytics_peers as peers

    version = peers.import_ultralytics(directory)
    frames = random_nano.generate_frames(3)
    weights, classes = random_nano.write_nano_model(directory, frames, overrides)
    data_path = random_nano.write_calibration_data(directory / "data", frames, classes)
    variants = {}
    for precision in PRECISIONS:
        functions = load_nano(weights, precision, frames[0], data_path)
        variants["ours", precision, "openvino"] = functions
    for name, is_nms_free in peers.PEERS:
        peer = peers.build_peer(name, len(classes), frames, directory)
        for precision, runtime in product(PRECISIONS, RUNTIMES):
            key = name, precision, runtime + "-nms-free" * is_nms_free
            cache = PEER_DIRECTORY / "-".join([version, f"{len(classes)}classes", *key])
            path = peers.export_peer(peer, runtime, precision, is_nms_free, data_path, cache)
            variants[key] = peers.load_peer(path, frames[0], thread_count, choose_threshold)
    return variants


def measure_milliseconds(variants, round_count):
    """Alternate between the variants. Map each to the median time of its two functions."""
    samples = defaultdict(list)
    for _, (key, functions) in product(range(round_count), variants.items()):
        for index, function in enumerate(functions):
            time.sleep(SPIN_SECONDS)
            function()  # Warms the caches.
            for _ in range(FRAMES_PER_ROUND):
                start = time.perf_counter()
                function()
                samples[key, index].append(1000 * (time.perf_counter() - start))
    return {key: [statistics.median(samples[key, index]) for index in (0, 1)] for key in variants}


def measure_detect_realtime(round_count, overrides):
    thread_count = get_thread_count()
    os.environ["OMP_NUM_THREADS"] = str(thread_count)  # ultralytics would set it to 1.
    with tempfile.TemporaryDirectory() as directory:
        variants = load_variants(Path(directory), overrides, thread_count)
        torch.set_num_threads(1)  # ultralytics' default for its pre- and post-processing.
        milliseconds = measure_milliseconds(variants, round_count)
    results = {"threads": thread_count}
    for key, (total_ms, network_ms) in sorted(milliseconds.items()):
        name, precision, variant = key
        times = f"{total_ms:6.1f} ms, network {network_ms:6.1f} ms"
        print(f"  {name:8} {precision} {variant:20} {times}, {len(variants[key][0]()):3} boxes")
        for suffix, value in (("ms", total_ms), ("network_ms", network_ms)):
            field = f"{name}_{precision}_{suffix}"
            results[field] = min(value, results.get(field, value))
    for name, precision, _ in milliseconds:
        if name != "ours":
            speedup = results[f"{name}_{precision}_ms"] / results[f"ours_{precision}_ms"]
            results[f"speedup_{name}_{precision}"] = speedup
    return results
