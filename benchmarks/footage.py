"""Time the sampling of a long video for `--unlabelled`, against PyAV's decoding of its keyframes.

python benchmarks/footage.py [--video FILE] [--minutes N] [--gop FRAMES] [--slices N]

Without --video, a few generated seconds of 1080p H.264 are repeated to the requested length.
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import av
import numpy as np

from benchmarks.generated import generate_frame
from clipgap.adaptation.footage import FootageSampler

SIZE, FPS, MAX_FRAMES = (1920, 1080), 30, 3000


def write_video(path, minutes, gop, slice_count):
    """Alternate between the packets of two different groups of pictures."""
    clip_path, rng = path.with_name("clip.mp4"), np.random.default_rng(0)
    with av.open(clip_path, "w") as container:
        parameters = f"scenecut=0:sliced-threads=0:slices={slice_count}"
        options = {"g": str(gop), "preset": "superfast", "x264-params": parameters}
        stream = container.add_stream("libx264", FPS, options)
        stream.cctx.width, stream.cctx.height = SIZE
        for scene in (generate_frame(rng, SIZE) for _ in range(2)):
            for shift in range(gop):
                frame = av.VideoFrame.from_ndarray(np.roll(scene, shift, axis=1), format="rgb24")
                container.mux(stream.encode(frame))
        container.mux(stream.encode())
    with av.open(path, "w") as container:
        for index in range(round(minutes * 60 * FPS / (2 * gop))):
            with av.open(clip_path) as clip:
                source = clip.streams.video[0]
                stream = stream if index else container.add_stream_from_template(source)
                for packet in filter(lambda packet: packet.size, clip.demux(source)):
                    packet.pts += index * source.duration
                    packet.dts += index * source.duration
                    packet.stream = stream
                    container.mux(packet)


def count_keyframes(path):
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.cctx.skip_frame = "NONKEY"
        return sum(1 for _ in container.decode(stream))


def count_samples(path, directory):
    """Also print the range of the resident memory in each quarter of the video."""
    samples = FootageSampler(directory, 1).sample_videos({"0": path}, MAX_FRAMES)
    sizes = [int(Path("/proc/self/statm").read_text().split()[1]) for _ in samples]
    quarters = np.array_split(np.array(sizes) * resource.getpagesize() // 10**6, min(4, len(sizes)))
    print("Resident MB:", ", ".join(f"{x.min()} to {x.max()}" for x in quarters))
    return len(sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--video", type=Path)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--gop", type=int, default=60, help="frames per keyframe")
    parser.add_argument("--slices", type=int, default=1, help="PyAV decodes them in parallel")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if not (path := args.video):
            write_video(path := Path(name, "video.mp4"), args.minutes, args.gop, args.slices)
        seconds = {}
        for title, function in (
            ("PyAV", lambda: count_keyframes(path)),
            ("clipgap", lambda: count_samples(path, Path(name, "frames"))),
        ):
            start_time, count = time.perf_counter(), function()
            seconds[title] = time.perf_counter() - start_time
            print(f"{title}: {count} frames in {seconds[title]:.1f} s")
    print(f"Speedup: {seconds['PyAV'] / seconds['clipgap']:.2f}")


if __name__ == "__main__":
    main()
