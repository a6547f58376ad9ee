"""Stereo pairs of a periodic board in front of a textured wall."""

import cv2
import numpy as np

_WIDTH, _HEIGHT = 320, 200  # at scale 1; the lengths below are in these pixels
_MARGIN = 5


def render_periodic_pair(seed, scale=1):
    """Return the 8-bit left and right views, the disparity, and the mask of the pattern.

    The board is a slanted plane with a blank margin. `seed % 3` selects a chessboard, stripes or tiles.
    """
    rng = np.random.default_rng(seed)
    y, x = np.indices((2 * scale * _HEIGHT, 2 * scale * _WIDTH), np.float32) / (2 * scale)
    octaves = [rng.random((side, 2 * side), np.float32) for side in (8, 24, 96)]
    wall = np.mean([cv2.resize(octave, (1024, 512), interpolation=cv2.INTER_CUBIC) for octave in octaves], axis=0)
    wall_disparity, centre_disparity = rng.uniform(4, 20), rng.uniform(30, 65)
    slope_x, slope_y = rng.uniform(-0.04, 0.04, 2)
    width, height = rng.uniform(110, 200), rng.uniform(70, 150)
    origin_x, origin_y = rng.uniform(80, _WIDTH - 10 - width), rng.uniform(10, _HEIGHT - 10 - height)
    period, rotation = rng.uniform(10, 44), rng.uniform(-0.05, 0.05) * (seed % 2)
    row_disparity = centre_disparity + slope_y * (y - _HEIGHT / 2) - slope_x * _WIDTH / 2

    def render_view(is_right):
        left_x = (x + is_right * row_disparity) / (1 - is_right * slope_x)
        board_x, board_y = left_x - origin_x, y - origin_y
        u, v = (board_x + rotation * board_y) / period, (board_y - rotation * board_x) / period
        patterns = (np.floor(2 * u) + np.floor(2 * v)) % 2, np.floor(2 * u) % 2, (u % 1 > 0.2) & (v % 1 > 0.2)
        edge_distance = np.min([board_x, width - board_x, board_y, height - board_y], axis=0)
        board = np.where(edge_distance > _MARGIN, 0.1 + 0.75 * patterns[seed % 3], 0.85)
        background = cv2.remap(wall, np.float32(2 * (x + is_right * wall_disparity)), 2 * y, cv2.INTER_LINEAR)
        image = np.where(edge_distance > 0, board, background)
        image = cv2.GaussianBlur(cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), (0, 0), 0.6)
        pixels = np.uint8(255 * np.clip(image + rng.normal(0, 0.008, image.shape), 0, 1))
        disparity = scale * np.where(edge_distance > 0, row_disparity + slope_x * left_x, wall_disparity)
        return pixels, np.float32(disparity[::2, ::2]), edge_distance[::2, ::2] > _MARGIN

    (left, disparity, mask), (right, *_) = render_view(False), render_view(True)
    return left, right, disparity, mask
