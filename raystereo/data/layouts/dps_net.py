"""DPS-Net: colour stereo pairs with polarization maps. Each directory is one video.

The real dataset (RPS) stores all files of a frame in one directory. The synthetic dataset (IPS) mirrors its tree
of views under `Render` for the labels and under `Render1` for the polarization maps.
"""

import re

from raystereo.data.layouts.base import DirectoryListing, DiscoveredScene, Layout
from raystereo.data.reader import roles

_FILE_TEMPLATES = {
    "left": "l_{}.png",
    "right": "r_{}.png",
    "left_polarization": "lpL_{}.png",
    "right_polarization": "lpR_{}.png",
    "disparity": "disp_{}.pfm",
    "valid": "v_{}.png",
}
# Keyed by the lowercase file name without its frame number.
_ROLE_BY_FILE_NAME = {template.format("").lower(): role for role, template in _FILE_TEMPLATES.items()} | {
    "clpl_.png": "left_polarization",
    "clpr_.png": "right_polarization",
    "d_.pfm": "disparity",
}


def find_scenes(listing: DirectoryListing) -> list[DiscoveredScene]:
    scenes: dict[str, DiscoveredScene] = {}
    pattern = r"(?P<directory>(?:.*/)?)(?P<prefix>l|r|c?lp[lr]|disp|d|v)_(?P<frame>\d+)(?P<suffix>\.png|\.pfm)"
    for match, path in listing.claim_files(pattern):
        if role := _ROLE_BY_FILE_NAME.get(f"{match['prefix']}_{match['suffix']}".lower()):
            video = re.sub(r"(?<![^/])Render1?/", "", match["directory"], count=1)
            name = video + match["frame"]
            scene = scenes.setdefault(name, DiscoveredScene(name, video, has_known_unit=True))
            scene.add_file(role, path)
            if match["prefix"].lower().startswith("clp"):
                # IPS renders each room under several lightings, in directories named ROOM or ROOM_VARIANT.
                scene.capture = video.rstrip("/").rpartition("/")[2].partition("_")[0]
    if not any(scene.files.keys() & roles.POLARIZATION_MAPS for scene in scenes.values()):
        return []
    # IPS has maps and labels for only a subset of the frames in its tree of views.
    annotated_scenes = [
        scene for scene in scenes.values() if scene.files.keys() & {*roles.POLARIZATION_MAPS, "disparity"}
    ]
    for scene in annotated_scenes:
        scene.extra_required_roles = roles.POLARIZATION_MAPS
    return annotated_scenes


def _describe_missing_file(scene_name: str, role: str) -> str:
    return _FILE_TEMPLATES[role].format(scene_name.rpartition("/")[2])


LAYOUT = Layout("DPS-Net (l_N.png, lpL_N.png)", find_scenes, _describe_missing_file)
