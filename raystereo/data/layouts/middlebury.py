"""Middlebury 2014, 2021 and evaluation v3: one directory per scene, with im0.png, im1.png and a PFM label."""

import re

from raystereo.data.layouts.base import DirectoryListing, DiscoveredScene, Layout, is_in_test_split

ROLE_BY_FILE_NAME = {
    "im0.png": "left",
    "im1.png": "right",
    "disp0.pfm": "disparity",
    "disp0gt.pfm": "disparity",
    "mask0nocc.png": "visibility",
    "calib.txt": "calibration",
}
FILE_PATTERN = f"(?P<file>{'|'.join(map(re.escape, ROLE_BY_FILE_NAME))})"
REQUIRED_FILES = {"left": "im0.png", "right": "im1.png", "disparity": "disp0GT.pfm or disp0.pfm"}
# ETH3D's LOCATION_N[ls]: N identifies the video frame and the letter identifies the camera pair.
ETH3D_SCENE_PATTERN = r"(?P<location>[^/]+?)(?:_\d+)+[ls]"

# Suffixes for alternative rectification, exposure and lighting, and for the three resolutions of evaluation v3.
_VARIANT_SUFFIX = re.compile(r"-(im)?perfect$|(?<=[a-z\d])[ELP]$|(?<=training)[QHF](?=/)")

# Layout detection never uses the name lists below. They record facts that the directory structure does not show.

# 2021 setups with up to three numbered viewpoints. In other names the number distinguishes unrelated scenes (Sword1
# and Sword2, or a user's scene0 and scene1), so removing every trailing number would merge their captures.
_MULTI_VIEWPOINT_SCENE = re.compile(
    r"\b(artroom|bandsaw|chess|curule|ladder|octogons|pendulum|podium|skates|skiboots|traproom)\d$"
)
# 2014 scenes with unpublished ground truth, which may share a directory with labelled scenes. For any other scene
# outside a test directory, a missing label must remain an error.
_UNLABELLED_SCENE = re.compile(
    r"\b(Australia|Bicycle2|Classroom2|Computer|Crusade|Djembe|Hoops|Livingroom|Newkuba|Plants|Staircase)$"
)
# ETH3D locations with unpublished ground truth. Their scenes may be unpacked next to the training scenes.
ETH3D_TEST_LOCATIONS = ("lakeside", "sand_box", "storage_room", "tunnel")
# ETH3D scenes copied out of their tree without the COLMAP files have the Middlebury layout, but frames of one
# location must still share a capture.
_ETH3D_TRAINING_LOCATIONS = ("delivery_area", "electro", "facade", "forest", "playground", "terrace", "terrains")


def _create_scene(name: str, is_root: bool) -> DiscoveredScene:
    eth3d_match = None if is_root else re.fullmatch(ETH3D_SCENE_PATTERN, name.rpartition("/")[2].lower())
    if eth3d_match and (location := eth3d_match["location"]) in _ETH3D_TRAINING_LOCATIONS + ETH3D_TEST_LOCATIONS:
        capture, is_unlabelled = location, location in ETH3D_TEST_LOCATIONS
    else:
        capture = _MULTI_VIEWPOINT_SCENE.sub(r"\1", _VARIANT_SUFFIX.sub("", name))
        is_unlabelled = is_in_test_split(name) or bool(_UNLABELLED_SCENE.search(capture))
    return DiscoveredScene(name, capture, labels_withheld=is_unlabelled)


def find_scenes(listing: DirectoryListing) -> list[DiscoveredScene]:
    scenes: dict[str, DiscoveredScene] = {}
    for match, path in listing.claim_files(f"(?:(?P<scene>.*)/)?{FILE_PATTERN}"):
        if (name := match["scene"] or listing.directory.name) not in scenes:
            scenes[name] = _create_scene(name, is_root=not match["scene"])
        scenes[name].files[ROLE_BY_FILE_NAME[match["file"].lower()]] = path
    return [scene for scene in scenes.values() if scene.files.keys() & REQUIRED_FILES.keys()]


LAYOUT = Layout("Middlebury (im0.png, im1.png)", find_scenes, lambda scene_name, role: REQUIRED_FILES[role])
