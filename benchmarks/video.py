"""Compare the frame rate of `clipgap predict` on a video with that of its network alone.

python benchmarks/video.py [--weights FILE] [--video FILE] [--runtime NAME] [--json FILE]

By default, it exports a `detector_nano` with random weights, and generates a 640×360 video. That
model has the load of a trained one: 100 detections in each frame, of which about 10 are drawn.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
DRAWN_COUNT, FPS = 10, 30
NETWORK_SECONDS = 2  # For each measurement of the network's frame rate.


def write_panning_video(path, frame_count):
    """Write H.264 with x264's default tools, whose noisy frames move by 2 px each."""
    import av
    import numpy as np

    from benchmarks import random_nano

    scene, (width, height) = np.hstack(random_nano.generate_frames(2)), random_nano.FRAME_SIZE
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, {"preset": "veryfast"})
        stream.cctx.width, stream.cctx.height = width, height
        for index in range(frame_count):
            left = abs(2 * index % (2 * width) - width)
            pixels = np.ascontiguousarray(scene[:, left : left + width])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def export_random_nano(directory, video, precision):
    import numpy as np

    from benchmarks import random_nano
    from clipgap import Predictor, export

    frames = random_nano.generate_frames(3)
    weights, classes = random_nano.write_nano_model(directory, frames)
    predictions = islice(Predictor(weights, threshold=0).stream(video), 0, 30, 10)
    drawn_score = float(np.mean([prediction.scores[DRAWN_COUNT] for prediction in predictions]))
    data = {"frames": random_nano.write_calibration_data(directory / "data", frames, classes)}
    options = {"precision": precision, "data": data if precision == "int8" else None}
    overrides = ["EVAL.THRESHOLD", drawn_score]
    return export(weights, directory / "nano.xml", threshold=0, overrides=overrides, **options)


def measure_network_fps(weights, runtime, video, stream_count):
    """Return the frame rate of `stream_count` concurrent loops over one prepared frame."""
    from clipgap.data.video import Video
    from clipgap.runtimes.pipelines import build_pipeline
    from clipgap.runtimes.sessions import SessionOptions, open_session

    options = SessionOptions(batch_size=1, stream_count=stream_count)
    session = open_session(weights, runtime, options)
    with Video(video) as frames:
        pipeline = build_pipeline(session.metadata, weights)
        pixels = pipeline.preprocess(frames.first_frame.pixels, video).pixels

    def run_loop(_):
        session.run(pixels)
        start, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < NETWORK_SECONDS:
            session.run(pixels)
            count += 1
        return count / seconds

    with ThreadPoolExecutor(stream_count) as pool:
        return sum(pool.map(run_loop, range(stream_count)))


def run_predict(weights, runtime, video, output_directory, *flags):
    """Return the seconds that the whole command takes, and the number of frames."""
    command = [sys.executable, "-m", "clipgap", "predict", "--weights", weights, video, *flags]
    command += ["--runtime", runtime, "--output", output_directory]
    start = time.perf_counter()
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    seconds = time.perf_counter() - start
    (record,) = json.loads((output_directory / "predictions.json").read_bytes())["videos"]
    return seconds, len(record["frames"])


def measure_video(args, directory):
    from clipgap.runtimes.sessions import get_thread_count

    video, short_video = args.video or directory / "video.mp4", directory / "short.mp4"
    write_panning_video(short_video, 2)
    if not args.video:
        write_panning_video(video, args.frames)
    weights = args.weights or export_random_nano(directory, video, args.precision)
    run_args = weights.resolve(), args.runtime
    results = {
        "network_sequential_fps": measure_network_fps(*run_args, video, 1),
        "network_concurrent_fps": measure_network_fps(*run_args, video, get_thread_count()),
    }
    network_fps = max(results.values())
    results["startup_s"], _ = run_predict(*run_args, short_video, directory / "short")
    for name, flags in (("json", ["--no-visualization"]), ("drawn", [])):
        seconds, frame_count = run_predict(*run_args, video.resolve(), directory / name, *flags)
        results[f"{name}_fps"] = frame_count / seconds
        results[f"{name}_ratio"] = frame_count / seconds / network_fps
        steady_fps = (frame_count - 2) / (seconds - results["startup_s"])
        results[f"{name}_ratio_after_startup"] = steady_fps / network_fps
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", type=Path, metavar="FILE", help="an exported file")
    parser.add_argument("--video", type=Path, metavar="FILE")
    parser.add_argument("--runtime", default="auto")
    parser.add_argument("--precision", default="fp32", help="of the model, without --weights")
    parser.add_argument("--frames", type=int, default=900, help="of the video, without --video")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()

    from clipgap.errors import exit_on_user_error

    with exit_on_user_error(), tempfile.TemporaryDirectory() as directory:
        results = measure_video(args, Path(directory))
    print(*(f"{key:26} {value:.3g}" for key, value in results.items()), sep="\n")
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
