"""Booster: one directory per setup, with stereo pairs under several illuminations that share one label."""

from raystereo.data.layouts.base import DirectoryListing, DiscoveredScene, Layout, is_in_test_split

_SIDE_BY_CAMERA = {"00": "left", "02": "right"}
_GLASS_CLASSES = (2, 3)  # transparent and mirror surfaces in mask_cat.png


def find_scenes(listing: DirectoryListing) -> list[DiscoveredScene]:
    pattern = r"(?P<directory>(?:.*/)?)camera_(?P<camera>0[012])/(?P<illumination>im\d+)\.png"
    view_files = list(listing.claim_files(pattern))
    # Unbalanced pairs are skipped: their right view, from camera 01, differs in size from the left view.
    unbalanced_directories = {match["directory"] for match, _ in view_files if match["camera"] == "01"}
    unbalanced_directories -= {match["directory"] for match, _ in view_files if match["camera"] == "02"}
    scenes: dict[str, DiscoveredScene] = {}
    for match, path in view_files:
        directory, name = match["directory"], match["directory"] + match["illumination"]
        if directory in unbalanced_directories or match["camera"] not in _SIDE_BY_CAMERA:
            continue
        settings = {"glass_values": _GLASS_CLASSES}
        scene = scenes.setdefault(
            name, DiscoveredScene(name, directory, settings=settings, labels_withheld=is_in_test_split(directory))
        )
        scene.add_file(_SIDE_BY_CAMERA[match["camera"]], path)
        scene.add_file("disparity", listing.find_first(f"{directory}disp_00.npy"))
        scene.add_file("glass_mask", listing.find_first(f"{directory}mask_cat.png"))
    return list(scenes.values())


def _describe_missing_file(scene_name: str, role: str) -> str:
    file_name = f"{scene_name.rpartition('/')[2]}.png"
    return {"left": f"camera_00/{file_name}", "right": f"camera_02/{file_name}", "disparity": "disp_00.npy"}[role]


LAYOUT = Layout("Booster (camera_00, camera_02)", find_scenes, _describe_missing_file)
