"""Dataset layout detection. To add a layout, add a module to this package and an entry to `LAYOUTS`."""

from raystereo.data.dataset import Dataset
from raystereo.data.layouts import booster, dps_net, eth3d, file_list, kitti, middlebury, scene_directory, scene_flow
from raystereo.data.layouts.assembly import add_rig_configs, build_dataset
from raystereo.data.layouts.base import DirectoryListing, DiscoveredScene, Layout, drop_linked_copies
from raystereo.data.reader import images
from raystereo.errors import DataError
from raystereo.storage.paths import StoragePath, resolve_path

# In priority order: a file belongs to the first layout that claims it.
LAYOUTS = [
    file_list.LAYOUT,
    scene_directory.LAYOUT,
    booster.LAYOUT,
    eth3d.LAYOUT,
    middlebury.LAYOUT,
    kitti.LAYOUT,
    scene_flow.LAYOUT,
    dps_net.LAYOUT,
]


def _format_no_scenes_error(listing: DirectoryListing) -> str:
    image_names = [name for name in listing.names if name.lower().endswith(images.SUFFIXES)]
    table_names = file_list.list_top_level_tables(listing)
    if image_names:
        cause = f"no two of its images, such as {image_names[0]}, are named as a stereo pair"
    else:
        cause = "it has no images"
    return (
        f"{listing.directory} holds no scenes: {cause}. "
        + (f"If {table_names[0]} lists the scenes, pass that file. " if table_names else "")
        + f"Supported layouts: {'; '.join(layout.description for layout in LAYOUTS)}."
    )


def detect_layouts(source: StoragePath) -> tuple[StoragePath, list[tuple[Layout, list[DiscoveredScene]]]]:
    """Return the root directory of `source` (a directory or a CSV list) and each matching layout with its scenes."""
    try:
        if source.is_dir():
            listing = DirectoryListing(source)
        elif not source.exists():
            raise DataError(f"{source} does not exist")
        elif source.suffix.lower() in file_list.SUFFIXES:
            return source.parent, [(file_list.LAYOUT, file_list.read_file_list(source))]
        else:
            raise DataError(f"{source} is not a directory or a CSV list")
        detected = [(layout, scenes) for layout in LAYOUTS if (scenes := layout.find_scenes(listing))]
    except OSError as error:
        raise DataError(f"{source} cannot be listed: {error}") from error
    if not detected:
        raise DataError(_format_no_scenes_error(listing))
    for layout, scenes in detected:
        if layout is not file_list.LAYOUT:
            scenes[:] = drop_linked_copies(scenes)
            add_rig_configs(scenes, listing)
    return source, detected


def open_dataset(path: str | StoragePath) -> Dataset:
    """Detect the layout of a local or remote directory or CSV list, and list its scenes. Decodes no image."""
    source = resolve_path(path)
    root, detected = detect_layouts(source)
    if len(detected) > 1:
        first, second = (f"{layout.description}, as in {scenes[0].name}" for layout, scenes in detected[:2])
        raise DataError(f"{source} contains both {first}, and {second}. Pass a directory that has only one layout.")
    return build_dataset(source, root, *detected[0])
