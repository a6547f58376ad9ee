"""ETH3D two-view: Middlebury's file names, with labels next to the views or in a sibling tree named `*_gt`."""

import re

from raystereo.data.layouts import middlebury
from raystereo.data.layouts.base import DirectoryListing, DiscoveredScene, Layout, is_in_test_split

_FILE_PATTERN = rf"(?P<scene>(?:(?:.*/)?(?P<parent>[^/]+)/)?{middlebury.ETH3D_SCENE_PATTERN})/{middlebury.FILE_PATTERN}"
_LABEL_TREE_SUFFIX = re.compile(r"_gt(?=/)", re.IGNORECASE)


def _has_eth3d_structure(listing: DirectoryListing, scene_directory: str) -> bool:
    """Return whether the scene is in a `two_view_*` or `*_gt` tree, or has ETH3D's COLMAP files.

    The directory name alone is ambiguous: `bottle_2l` may be a user's scene in the Middlebury layout.
    """
    return bool(
        "/two_view_" in f"/{listing.directory.name}/{scene_directory}".lower()
        or _LABEL_TREE_SUFFIX.search(scene_directory)
        or all(listing.find_first(f"{scene_directory}/{name}") for name in ("cameras.txt", "images.txt"))
    )


def _is_test_scene(listing: DirectoryListing, parent_name: str | None, location: str) -> bool:
    if location in middlebury.ETH3D_TEST_LOCATIONS:
        return True
    if parent_name:
        return is_in_test_split(f"{parent_name}/")
    # The user names the root directory, so a name such as `my_test` must not suppress missing-label errors.
    return listing.directory.name.lower().startswith("two_view_test")


def find_scenes(listing: DirectoryListing) -> list[DiscoveredScene]:
    if not any(_has_eth3d_structure(listing, match["scene"]) for match in listing.match_files(_FILE_PATTERN)):
        return []
    scenes: dict[str, DiscoveredScene] = {}
    for match, path in listing.claim_files(_FILE_PATTERN):
        name, location = _LABEL_TREE_SUFFIX.sub("", match["scene"]), match["location"].lower()
        is_test_scene = _is_test_scene(listing, match["parent"], location)
        scene = scenes.setdefault(name, DiscoveredScene(name, location, labels_withheld=is_test_scene))
        scene.files.setdefault(middlebury.ROLE_BY_FILE_NAME[match["file"].lower()], path)
    return list(scenes.values())


def _describe_missing_file(scene_name: str, role: str) -> str:
    if role == "disparity":
        return "disp0GT.pfm; pass the directory that contains both two_view_training and two_view_training_gt"
    return middlebury.REQUIRED_FILES[role]


LAYOUT = Layout("ETH3D (two_view_training, two_view_training_gt)", find_scenes, _describe_missing_file)
