"""File roles. Layouts assign a role to each file of a scene, and the reader decodes the file according to it.

Role names enter job hashes.
"""

from collections.abc import Collection

from raystereo.scene import ANALYZER_ANGLES, POLARIZED, UNPOLARIZED

SIDES = ("left", "right")
PARALLEL_CROSS, CROSS_PARALLEL = ("left_parallel", "right_cross"), ("left_cross", "right_parallel")
# In the field order of `Views`. If a scene has polarized views, its unpolarized views are their twin.
VIEWS = {POLARIZED: (*PARALLEL_CROSS, *CROSS_PARALLEL), UNPOLARIZED: SIDES}
ANGLE_VIEWS = tuple(f"{side}_{angle}" for side in SIDES for angle in ANALYZER_ANGLES)
ALL_VIEWS = (*VIEWS[POLARIZED], *SIDES, *ANGLE_VIEWS)
# Maps of the degree and angle of linear polarization of `left` and `right`.
POLARIZATION_MAPS = ("left_polarization", "right_polarization")

# The two alternative ground-truth labels of the nearest surface.
SURFACE = ("disparity", "depth")
# Maps each optional label role to its `Scene` field.
LABELS = {
    "glass_mask": "glass",
    "see_through": "see_through",
    "occlusion": "occluded",
    "kind": "kind",
    "incidence": "incidence",
}
# `valid` is 0 where the ground truth is unknown. `visibility` is Middlebury's occlusion mask.
MASKS = ("valid", "visibility")


def is_calibration(role: str) -> bool:
    """A calibration that spans several files uses the roles `calibration`, `calibration_2` and so on."""
    return role.startswith("calibration")


def get_left_role(roles: Collection[str]) -> str:
    return "left_parallel" if "left_parallel" in roles else "left"


def get_surface_role(roles: Collection[str]) -> str:
    return "depth" if "depth" in roles else "disparity"
