"""KITTI 2012 and 2015: one directory per role, with 16-bit labels for frame 10 of each clip."""

from raystereo.data.layouts.base import DirectoryListing, DiscoveredScene, Layout, is_in_test_split
from raystereo.storage.paths import StoragePath

# In order of preference: colour before grey, and labels of all pixels before those of non-occluded pixels only.
_VIEW_DIRECTORIES = (("image_2", "image_3"), ("colored_0", "colored_1"), ("image_0", "image_1"))
_LABEL_DIRECTORIES = ("disp_occ_0", "disp_occ", "disp_noc_0", "disp_noc")
_DIRECTORIES = (*(directory for pair in _VIEW_DIRECTORIES for directory in pair), *_LABEL_DIRECTORIES)
_DRIVE_MAPPING_FILE = "devkit/mapping/train_mapping.txt"


def _read_drive_mapping(path: StoragePath | None) -> dict[int, str]:
    """Map clip indices to drive names. The 2015 devkit has one line per clip: `date drive frame`, or empty."""
    lines = path.read_text(encoding="utf-8", errors="replace").splitlines() if path else []
    return {clip: line.split()[1] for clip, line in enumerate(lines) if len(line.split()) == 3}


def find_scenes(listing: DirectoryListing) -> list[DiscoveredScene]:
    files_by_clip: dict[tuple[str, str], dict[str, StoragePath]] = {}
    pattern = rf"(?P<split>(?:.*/)?)(?P<directory>{'|'.join(_DIRECTORIES)})/(?P<clip>\d+)_10\.png"
    for match, path in listing.claim_files(pattern):
        files_by_clip.setdefault((match["split"], match["clip"]), {})[match["directory"].lower()] = path
    splits = {split for split, _ in files_by_clip}
    drives = {split: _read_drive_mapping(listing.find_nearest(_DRIVE_MAPPING_FILE, split)) for split in splits}
    scenes = []
    for (split, clip), files in files_by_clip.items():
        name = f"{split}{clip}_10"
        drive = drives[split].get(int(clip)) if "image_2" in files else None
        scene = DiscoveredScene(
            name, drive or name, settings={"disparity_unit_px": 1 / 256}, labels_withheld=is_in_test_split(split)
        )
        left_directory, right_directory = max(_VIEW_DIRECTORIES, key=lambda pair: len(files.keys() & pair))
        label_path = next((files[directory] for directory in _LABEL_DIRECTORIES if directory in files), None)
        scene.add_file("left", files.get(left_directory))
        scene.add_file("right", files.get(right_directory))
        scene.add_file("disparity", label_path)
        scenes.append(scene)
    return scenes


def _describe_missing_file(scene_name: str, role: str) -> str:
    directories = {
        "left": "image_2 or colored_0",
        "right": "image_3 or colored_1",
        "disparity": "disp_occ_0 or disp_occ",
    }
    return f"{scene_name.rpartition('/')[2]}.png in {directories[role]}"


LAYOUT = Layout("KITTI (image_2 or colored_0)", find_scenes, _describe_missing_file)
