"""Small videos for tests, and the plain decode that their frames are compared with."""

import av
import numpy as np

X265_QUIET = "log-level=none:pools=none:frame-threads=1"


def moving_frames(count, size=(48, 64), seed=0):
    """`[count, H, W, 3]`: smooth colours that move, so that a codec predicts them and no two frames are alike."""
    t, y, x, channel = np.ogrid[:count, : size[0], : size[1], :3]
    return (127 + 100 * np.sin((x + 3 * t) / 9 + seed + 2 * channel) * np.cos((y - 2 * t) / 7)).astype(np.uint8)


def write_video(path, frames, codec="libx264", options=None, *, fps=10, pix_fmt="yuv420p", times=None, **more):
    """`times` count frames. `more` may have the `container`'s options, a `prepare` for the stream, and a `format`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", more.get("format"), container_options=more.get("container")) as container:
        stream = container.add_stream(codec, fps, options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.codec_context.thread_count = pix_fmt, 1
        more.get("prepare", id)(stream)
        for pixels, time in zip(frames, range(len(frames)) if times is None else times, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def plain_decode(path):
    """`[T, 3, H, W]`, from the start and upright."""
    # PyAV keeps its converter. If that had threads, freeing it would hang a child that another thread forks.
    with av.open(path) as container:
        frames = [
            np.rot90(frame.to_ndarray(format="rgb24", threads=1), frame.rotation // 90)
            for frame in container.decode(video=0)
        ]
    return np.stack(frames).transpose(0, 3, 1, 2)
