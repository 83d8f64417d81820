"""Makes sound files, and decodes them the plain way."""

import io
import wave

import av
import numpy as np

_CODECS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame"}


def noise(length, channels=1, seed=0):
    """int16 `[length, channels]` whose loudness swells and fades, so that an MP3's frames borrow each other's bits."""
    swell = np.sin(np.arange(length)[:, None] / 1500) ** 8
    return (np.random.default_rng(seed).uniform(-9000, 9000, (length, channels)) * swell).astype(np.int16)


def wav(samples, rate):
    """The file that the standard library writes."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return file.getvalue()


def encoded(samples, rate, format, codec=None, bit_rate=None, **options):
    file, layout = io.BytesIO(), ("mono", "stereo")[samples.shape[1] - 1]
    with av.open(file, "w", format=format, options=options) as container:
        stream = container.add_stream(codec or _CODECS[format], rate=rate, layout=layout)
        stream.bit_rate = bit_rate or stream.bit_rate or 0
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="s16", layout=layout)
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def plain_decode(data, rate=None):
    """float32 `[n, channels]`, from the start and by FFmpeg's own conversions."""
    with av.open(io.BytesIO(data), container_options={"max_probe_packets": "1"}) as container:
        resampler = av.AudioResampler("fltp", rate=rate)
        frames = [out for frame in [*container.decode(audio=0), None] for out in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray() for frame in frames], 1).T
