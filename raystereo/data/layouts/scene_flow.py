"""Scene Flow (FlyingThings3D, Driving, Monkaa): one tree of views per render pass, and one tree of labels."""

import re

from raystereo.data.layouts.base import DirectoryListing, DiscoveredScene, Layout

_RENDER_PASS = re.compile(
    r"(?:frames|rgb)_(?:clean|final)pass(?:_webp)?(?=/)|image_(?:clean|final)(?=/)", re.IGNORECASE
)
# Variants of one scene, which form one capture: Driving's focal lengths, directions and speeds, and Monkaa's suffixes.
_VARIANT = re.compile(
    r"\d+mm_focallength/|scene_(?:for|back)wards/(?:fast/|slow/)?|_(?:augmented|difftex|x2|camera2|naked|winter)[^/]*(?=/$)"
)
_SUBSET_FRAMES_PER_CAPTURE = 100


def _create_scene(listing: DirectoryListing, sequence: str, frame: str) -> DiscoveredScene:
    label_directory = _RENDER_PASS.sub("disparity", sequence)
    scene = DiscoveredScene(sequence + frame, _VARIANT.sub("", label_directory), has_known_unit=True)
    if _RENDER_PASS.findall(sequence)[-1].lower().startswith("image"):
        # The FlyingThings3D subset negates the left disparity and numbers frames consecutively across sequences.
        scene.settings["disparity_unit_px"] = -1
        scene.capture = f"{label_directory}{int(frame) // _SUBSET_FRAMES_PER_CAPTURE}"
    # The Sampler archive has only left labels, with no `left` subdirectory.
    label_path = listing.find_first(f"{label_directory}left/{frame}.pfm", f"{label_directory}{frame}.pfm")
    scene.add_file("disparity", label_path)
    return scene


def find_scenes(listing: DirectoryListing) -> list[DiscoveredScene]:
    scenes: dict[str, DiscoveredScene] = {}
    pattern = rf"(?P<sequence>.*(?:{_RENDER_PASS.pattern})/(?:.*/)?)(?P<side>left|right)/(?P<frame>\d+)\.(?:png|webp)"
    for match, path in listing.claim_files(pattern):
        if (name := match["sequence"] + match["frame"]) not in scenes:
            scenes[name] = _create_scene(listing, match["sequence"], match["frame"])
        scenes[name].add_file(match["side"].lower(), path)
    return list(scenes.values())


def _describe_missing_file(scene_name: str, role: str) -> str:
    sequence, _, frame = scene_name.rpartition("/")
    if role == "disparity":
        return f"{_RENDER_PASS.sub('disparity', sequence + '/')}left/{frame}.pfm"
    return f"{sequence}/{role}/{frame}.png"


LAYOUT = Layout("Scene Flow (frames_cleanpass or frames_finalpass, and disparity)", find_scenes, _describe_missing_file)
