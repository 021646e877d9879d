"""Audio through ONNX Runtime and numpy's FFT, a frame at a time. Nothing here uses rnncell."""

import numpy as np
import onnxruntime


class Stepper:
    """A file whose other inputs continue from its other outputs, in order."""

    def __init__(self, file, **constants):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(file, options)
        self.constants = {name: np.array(value) for name, value in constants.items()}
        self.main, *others = (i for i in self.session.get_inputs() if i.name not in constants)
        self.states = {
            each.name: np.zeros([s if isinstance(s, int) else 1 for s in each.shape], np.float32)
            for each in others
        }

    def __call__(self, frame):
        shape = [size if isinstance(size, int) else 1 for size in self.main.shape]
        if np.prod(shape) != frame.size:
            shape[-1] = frame.size
        feeds = {self.main.name: frame.astype(np.float32).reshape(shape)}
        out, *states = self.session.run(None, feeds | self.states | self.constants)
        self.states = dict(zip(self.states, states, strict=True))
        return out.ravel()


def hann(size):
    return 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(size) / size)


def frames_of(x, frame, hop, extra=0):
    """Enough of them for every sample of x and `extra` more."""
    padded = np.pad(x, (frame - hop, extra + -(len(x) + extra) % hop))
    return [padded[start : start + frame] for start in range(0, len(x) + extra, hop)]


def overlap_added(x, frame, hop, change, window=None):
    """`change` makes a frame of a windowed frame."""
    frames = frames_of(x, frame, hop, extra=frame - hop)
    sums = np.zeros(len(frames) * hop + frame)
    cover = np.zeros_like(sums)
    for index, samples in enumerate(frames):
        place = slice(index * hop, index * hop + frame)
        if window is None:
            sums[place] += change(samples)
        else:
            sums[place] += change(samples * window) * window
            cover[place] += window**2
    kept = slice(frame - hop, frame - hop + len(x))
    return sums[kept] if window is None else sums[kept] / cover[kept]


def pairs(spectrum):
    return np.stack([spectrum.real, spectrum.imag], -1)


def through_spectra(model, x, window):
    def change(samples):
        out = model(pairs(np.fft.rfft(samples)))
        return np.fft.irfft(out[0::2] + 1j * out[1::2])

    return overlap_added(x, 512, 256, change, window)


def gtcrn(files, x):
    return through_spectra(Stepper(*files), x, np.sqrt(hann(512)))


def fastenhancer_spec(files, x):
    return through_spectra(Stepper(*files), x, hann(512))


def fastenhancer(files, x):
    model = Stepper(*files)
    hops = [model(frame) for frame in frames_of(x, 512, 256, extra=256)]
    return np.concatenate(hops)[256 : 256 + len(x)]


def dtln(files, x):
    first, second = map(Stepper, files)

    def change(samples):
        spectrum = np.fft.rfft(samples)
        return second(np.fft.irfft(spectrum * first(np.abs(spectrum))))

    return overlap_added(x, 512, 128, change)


def silero(files, x, hop=512, context=64, **constants):
    model = Stepper(*files, **constants)
    return np.array([model(frame) for frame in frames_of(x, context + hop, hop)])
