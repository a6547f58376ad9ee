"""Exports simulated scenes as a scene directory with a contact sheet."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import cv2
import numpy as np

from raystereo import visualization
from raystereo.cpu import count_scene_threads
from raystereo.data import rig_config
from raystereo.data.layouts.scene_directory import write_scene
from raystereo.data.reader.images import write_image
from raystereo.errors import require
from raystereo.scene import POLARIZED, UNPOLARIZED, UNPOLARIZED_RIG, Array, Rig, Scene
from raystereo.simulator.scenes import render_glass_scene, render_opaque_scene
from raystereo.simulator.settings import RigSettings
from raystereo.storage.files import check_disk_space, write_json
from raystereo.storage.outputs import OutputDirectory
from raystereo.storage.paths import resolve_path
from raystereo.study.config import load_settings
from raystereo.study.grid import MAX_SCENES

CONTACT_SHEET_FILE = "contact_sheet.png"
_CONTACT_SHEET_SCENE_COUNT = 12
_TILE_WIDTH = 192


def _build_tiles(scene: Scene) -> dict[str, Array]:
    views, max_disparity = scene.views[scene.main_light], float(np.nanmax(scene.disparity))
    tiles = {"left": visualization.visualize_view(views.left), "right": visualization.visualize_view(views.right)}
    if scene.main_light == POLARIZED and scene.glass is not None and scene.see_through is not None:
        parallel, mean = views.left.mean(-1), scene.views[UNPOLARIZED].left.mean(-1)
        tiles |= {
            "polarization, left": visualization.visualize_cue((parallel - mean) / (mean + 1e-3)),
            "glass": visualization.visualize_fraction(scene.glass),
            "see-through": visualization.visualize_disparity(scene.see_through, max_disparity),
        }
    tiles["disparity"] = visualization.visualize_disparity(scene.disparity, max_disparity)
    height, width = scene.disparity.shape
    size = (_TILE_WIDTH, max(_TILE_WIDTH * height // width, 1))
    return {name: cv2.resize(tile, size, interpolation=cv2.INTER_AREA) for name, tile in tiles.items()}


def _build_contact_sheet(rows: list[dict[str, Array]]) -> Array:
    columns = {name: [np.pad(row[name], ((1, 1), (1, 1), (0, 0))) for row in rows] for name in rows[0]}
    return np.hstack([visualization.add_caption(np.vstack(tiles), name) for name, tiles in columns.items()])


def export_scenes(
    out: str | Path,
    scene_count: int,
    glass: bool = False,
    size: str | None = None,
    seed: int = 0,
    overrides: Sequence[str] = (),
) -> None:
    """Write `scene_count` scenes to `out`. See `raystereo.api.render` for the arguments."""
    directory = resolve_path(out)
    require(isinstance(directory, Path), f"{out} is a URI; render to a local directory, and upload that")
    require(1 <= scene_count <= MAX_SCENES, f"the number of scenes is {scene_count}; it must be from 1 to {MAX_SCENES}")
    for override in overrides:
        require(
            glass and override.startswith("rig."),
            f"'{override}' has no effect: only rig.* settings apply, and only with --glass",
        )
    rig = load_settings(None, [*overrides, *([f"rig.size='{size}'"] if size else [])]).rig
    output = OutputDirectory(directory, "render")
    output.require_exclusive()
    with output.replace_files() as staging_directory:
        _write_scenes(staging_directory, scene_count, glass, rig, seed)


def _write_scenes(out: Path, scene_count: int, glass: bool, rig: RigSettings, seed: int) -> None:
    # A separate random stream, so that a study's models are never evaluated on their training scenes.
    stream = f"render/{seed}"

    def export_scene(index: int) -> dict[str, Array] | None:
        scene = render_glass_scene(rig, stream, index) if glass else render_opaque_scene(rig.size, stream, index)
        write_scene(out, scene)
        return _build_tiles(scene) if index < _CONTACT_SHEET_SCENE_COUNT else None

    rows = [export_scene(0)]
    check_disk_space(out, (scene_count - 1) * sum(path.stat().st_size for path in out.iterdir()))
    rig_fields = asdict(rig.as_rig() if glass else Rig(UNPOLARIZED_RIG))
    write_json(
        out / rig_config.FILE_NAME, {"version": rig_config.FORMAT_VERSION, "rig": rig_fields.pop("kind"), **rig_fields}
    )
    thread_count = count_scene_threads()
    with ThreadPoolExecutor(thread_count) as pool:
        # Submit in chunks, so that memory use does not grow with scene_count.
        for start in range(1, scene_count, 8 * thread_count):
            rows += filter(None, pool.map(export_scene, range(start, min(start + 8 * thread_count, scene_count))))
    write_image(out / CONTACT_SHEET_FILE, _build_contact_sheet([row for row in rows if row]))
