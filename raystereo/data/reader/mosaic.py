"""Detection and demosaicing of raw frames from a polarization sensor, which has four analyzers per 2×2 superpixel."""

import cv2
import numpy as np

from raystereo.scene import Array

# Bilinear interpolation kernels for samples on every second row and column, and for samples on a checkerboard.
_LATTICE_KERNEL = np.outer([1, 2, 1], [1, 2, 1]).astype(np.float32) / 4
_CHECKERBOARD_KERNEL = np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]], np.float32) / 4

# Detection of raw frames.
_SECOND_DIFFERENCE = np.array([[-1, 2, -1]], np.float32) / 4
_BLOCK_SIDE = 24
_MIN_COHERENCE, _MIN_RELATIVE_AMPLITUDE = 0.38, 0.005
_MIN_PERIODIC_BLOCKS, _MIN_PERIODIC_FRACTION = 2, 0.02
_MIN_PACKING_ROUGHNESS = 20  # mean absolute difference of bytes; that of uniform noise is 85


def _interpolate_samples(samples: Array, kernel: Array) -> Array:
    """Fill the zeros between samples. `BORDER_REFLECT_101` preserves the phase of the sampling pattern."""
    return np.atleast_3d(cv2.filter2D(samples, -1, kernel, borderType=cv2.BORDER_REFLECT_101))


def _demosaic_bayer(superpixels: Array, bayer: str) -> Array:
    planes = np.zeros((3, *superpixels.shape), np.float32)
    for index, colour in enumerate(bayer):
        sites = np.s_[index // 2 :: 2, index % 2 :: 2]
        planes["rgb".index(colour)][sites] = superpixels[sites]
    kernels = _LATTICE_KERNEL, _CHECKERBOARD_KERNEL, _LATTICE_KERNEL
    return np.concatenate(list(map(_interpolate_samples, planes, kernels)), axis=-1)


def demosaic_analyzer(mosaic: Array, index: int, bayer: str | None) -> Array:
    """Interpolate one analyzer of a linear (H, W) mosaic to (H, W, 1 or 3).

    `index` is the analyzer's row-major position in the superpixel. Subsampling instead would offset I∥ and I⊥ by
    one pixel in each direction, which would produce spurious polarization at every edge.
    """
    sites = np.s_[index // 2 :: 2, index % 2 :: 2]
    superpixels = _demosaic_bayer(mosaic[sites], bayer) if bayer else mosaic[sites][..., None]
    samples = np.zeros((*mosaic.shape, superpixels.shape[2]), np.float32)
    samples[sites] = superpixels
    return _interpolate_samples(samples, _LATTICE_KERNEL)


def has_mosaic_pattern(frame: Array) -> bool:
    """Return whether an (H, W) frame has the 2-pixel period of a mosaic along both axes.

    The second difference is demodulated at the Nyquist frequency. In a block that shows polarized light, its mean
    is a large fraction of its RMS; texture, noise and edges have no constant phase. Interlacing and column noise
    affect only one axis.
    """
    rows, columns = (side // _BLOCK_SIDE for side in frame.shape)
    if rows * columns < _MIN_PERIODIC_BLOCKS:
        return False
    values = frame[: rows * _BLOCK_SIDE, : columns * _BLOCK_SIDE].astype(np.float32)

    def average_blocks(image: Array) -> Array:
        return cv2.resize(image, (columns, rows), interpolation=cv2.INTER_AREA)

    min_amplitude = _MIN_RELATIVE_AMPLITUDE * np.abs(average_blocks(values))
    for odd_lines, kernel in ((np.s_[:, 1::2], _SECOND_DIFFERENCE), (np.s_[1::2], _SECOND_DIFFERENCE.T)):
        demodulated = cv2.filter2D(values, -1, kernel)
        demodulated[odd_lines] *= -1
        threshold = np.maximum(min_amplitude, _MIN_COHERENCE * np.sqrt(average_blocks(demodulated**2)))
        periodic_count = (np.abs(average_blocks(demodulated)) > threshold).sum()
        if periodic_count < max(_MIN_PERIODIC_BLOCKS, _MIN_PERIODIC_FRACTION * rows * columns):
            return False
    return True


def has_packed_pixels(frame: Array) -> bool:
    """Return whether an (H, W) frame holds the bytes of packed 12-bit or 10-bit pixels.

    Every third or fifth byte then holds low-order bits, which are noise.
    """
    if frame.dtype != np.uint8 or min(frame.shape) < _BLOCK_SIDE:
        return False
    # Rows are compared 4 apart, which is the period of a colour polarization mosaic.
    roughness = cv2.absdiff(frame[4:], frame[:-4]).mean(axis=0)
    for group_bytes in (3, 5):
        by_phase = [np.median(roughness[phase::group_bytes]) for phase in range(group_bytes)]
        if max(by_phase) > 2 * min(by_phase) + _MIN_PACKING_ROUGHNESS:
            return True
    return False
