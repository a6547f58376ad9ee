"""Settings of the simulated rig. A `Range` is one value, or `[low, high]` from which each scene samples a value."""

import math
import re
from dataclasses import dataclass, field

from raystereo.errors import SettingsError, require, require_choice
from raystereo.scene import POLARIZED_RIGS, Rig

MIN_IMAGE_SIDE = 32
MAX_IMAGE_SIDE = 4096

Range = list[float]

_RANGE_LIMITS = {
    "field_of_view_deg": (10, 120),
    "baseline_m": (0.001, 2),
    "working_distance_m": (0.05, 50),
    "tilt_deg": (0, 80),
    "lamp_width_m": (0.005, 5),
    "lamp_offset_m": (0, 5),
    "lamp_strength": (0, 1e5),
    "extinction_ratio": (1, 1e9),
    "analyzer_error_deg": (-45, 45),
    "exposure": (0.001, 10),
    "full_well_e": (100, 1e12),
    "read_noise_e": (0, 1000),
    "gain_mismatch": (-0.5, 0.5),
    "blur_px": (0, 5),
    "daylight_polarization": (0, 1),
    "dust": (0, 1),
    "colour_mismatch": (-0.5, 0.5),
    "vignetting": (0, 0.8),
    "vignetting_mismatch": (-0.2, 0.2),
    "row_offset_px": (-10, 10),
    "roll_deg": (-2, 2),
    "defocus_px": (0, 10),
    "light_level": (0.001, 1),
    "black_level": (0, 0.25),
}
OBJECT_NAMES = ("framed_pane", "frameless_pane", "stacked_panes", "door", "glass_wall", "bottle", "cup", "sphere")


def make_range_field(*bounds: float) -> Range:
    return field(default_factory=lambda: list(bounds))


def parse_size(setting: str, size: str) -> tuple[int, int]:
    """Parse `WxH` into (width, height). `setting` is the key to name in error messages."""
    match = re.fullmatch(r"\s*(\d+)\s*[xX×]\s*(\d+)\s*", size)
    if not match:
        raise SettingsError(f"{setting} is '{size}'; write it as WIDTHxHEIGHT, such as 160x96")
    width, height = map(int, match.groups())
    require(
        min(width, height) >= MIN_IMAGE_SIDE and max(width, height) <= MAX_IMAGE_SIDE,
        f"{setting} is {width}x{height}; each side must be from {MIN_IMAGE_SIDE} to {MAX_IMAGE_SIDE} pixels",
    )
    return width, height


def compute_focal_length(width: int, field_of_view_deg: float) -> float:
    return width / 2 / math.tan(math.radians(field_of_view_deg) / 2)


@dataclass
class RigSettings:
    kind: str = "asymmetric"
    size: str = "160x96"
    colour: bool = True
    field_of_view_deg: Range = make_range_field(55.0, 65.0)  # horizontal
    baseline_m: Range = make_range_field(0.065)
    working_distance_m: Range = make_range_field(0.35, 1.0)  # to the glass; the background is farther
    tilt_deg: Range = make_range_field(0.0, 60.0)  # of panes, relative to the optical axis
    objects: list[str] = field(default_factory=lambda: list(OBJECT_NAMES))

    glossy_probability: float = 0.4  # for a floor or a table; half of it for a wall or an object
    metal_probability: float = 0.1  # for an object
    mirror_probability: float = 0.06  # for a scene
    screen_probability: float = 0.25  # for a scene
    daylight_polarization: Range = make_range_field(0.0, 0.5)  # degree of polarization of a window's light
    dust: Range = make_range_field(0.0, 0.2)  # fraction of the light that the densest smudges scatter

    lamp_width_m: Range = make_range_field(0.2, 0.6)  # its height is two thirds of its width
    lamp_offset_m: Range = make_range_field(0.0, 0.2)  # from the cameras' midpoint, in any direction
    lamp_strength: Range = make_range_field(4.0, 12.0)  # radiance relative to a white wall in room light

    polarization: bool = True  # False makes every light and surface unpolarized: a null experiment
    extinction_ratio: Range = make_range_field(100.0, 1000.0)  # of the analyzers and the lamp's polarizer
    analyzer_error_deg: Range = make_range_field(-1.5, 1.5)

    exposure: Range = make_range_field(0.3, 0.7)  # the twin's 98th percentile, as a fraction of full scale
    full_well_e: Range = make_range_field(5000.0, 12000.0)  # electrons at full scale; sets the shot noise
    read_noise_e: Range = make_range_field(2.0, 6.0)
    bit_depth: int = 12
    gain_mismatch: Range = make_range_field(-0.07, 0.07)  # the right camera's gain, relative to the left's
    blur_px: Range = make_range_field(0.3, 0.6)
    defocus_px: Range = make_range_field(0.0, 0.4)  # additional Gaussian blur, sampled for each camera
    colour_mismatch: Range = make_range_field(-0.03, 0.03)  # the right camera's red and blue gains, relative to green
    vignetting: Range = make_range_field(0.0, 0.3)  # fraction of the light lost in the corners
    vignetting_mismatch: Range = make_range_field(-0.03, 0.03)  # added to the right camera's vignetting
    row_offset_px: Range = make_range_field(-0.3, 0.3)  # of the right view
    roll_deg: Range = make_range_field(-0.05, 0.05)  # of the right view
    light_level: Range = make_range_field(0.3, 1.0)  # fraction of full_well_e at full scale; sampled log-uniformly
    black_level: Range = make_range_field(0.0, 0.005)  # fraction of full scale
    jpeg_probability: float = 0.0
    border_probability: float = 0.0
    projector_probability: float = 0.0
    twin_light_gain: float = 1.0  # 2 compensates the twin for the light lost in the analyzers

    def __post_init__(self) -> None:
        require_choice("rig.kind", self.kind, POLARIZED_RIGS)
        self.size = "{}x{}".format(*parse_size("rig.size", self.size))
        require(4 <= self.bit_depth <= 16, f"rig.bit_depth is {self.bit_depth}; it must be from 4 to 16")
        require(
            1 <= self.twin_light_gain <= 100, f"rig.twin_light_gain is {self.twin_light_gain}; it must be from 1 to 100"
        )
        require(bool(self.objects), f"rig.objects is empty; list one or more of {', '.join(OBJECT_NAMES)}")
        for name in self.objects:
            if name not in OBJECT_NAMES:
                require_choice("rig.objects", name, OBJECT_NAMES)
        for name, value in vars(self).items():
            if name.endswith("_probability"):
                require(0 <= value <= 1, f"rig.{name} is {value}; it must be from 0 to 1")
        for name, (minimum, maximum) in _RANGE_LIMITS.items():
            bounds = getattr(self, name)
            require(
                len(bounds) in (1, 2) and minimum <= bounds[0] <= bounds[-1] <= maximum,
                f"rig.{name} is {bounds}; give one value or [low, high], from {minimum:g} to {maximum:g}",
            )
        max_disparity_fraction = (
            compute_focal_length(1, self.field_of_view_deg[0]) * self.baseline_m[-1] / self.working_distance_m[0]
        )
        require(
            max_disparity_fraction <= 0.5,
            f"at {self.working_distance_m[0]:g} m the two views would share less than half their width; "
            "raise rig.working_distance_m or rig.field_of_view_deg, or lower rig.baseline_m",
        )

    def as_rig(self) -> Rig:
        width, _ = parse_size("rig.size", self.size)
        angles, baselines = self.field_of_view_deg, self.baseline_m
        return Rig(
            self.kind,
            compute_focal_length(width, angles[0]) if angles[0] == angles[-1] else None,
            baselines[0] if baselines[0] == baselines[-1] else None,
        )
