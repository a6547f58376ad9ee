"""An example of a custom injection mode. Run from this directory:

raystereo ablate quick 'space.injection=[aligned,my_modes:Gate]'
"""

from torch import Tensor, nn

from raystereo.extend import Injection, Pair, contrast, warp, zeroed


class Gate(Injection):
    """Like `aligned`, with the polarization cue multiplied by a gate that is predicted from the left view."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.cue = nn.Sequential(nn.Conv2d(3, width, 4, stride=4), nn.ReLU())
        self.gate = nn.Sequential(nn.Conv2d(3, width, 4, stride=4), nn.Sigmoid())
        # Zero-initialize the last layer, so that every mode has the same output before training.
        self.out = zeroed(nn.Conv2d(width, 2 * width, 3, padding=1))

    def at_refinement(self, pair: Pair, see_through: Tensor) -> Tensor:
        """Views are (B, 3, H, W); the result is (B, 2·width, H/4, W/4)."""
        cross, inside = warp(pair.right, see_through)
        return self.out(self.cue(contrast(pair.left, cross) * inside) * self.gate(pair.left))
