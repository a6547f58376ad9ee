"""A dataset as a list of entries that are decoded on demand. Decoding is the same for all layouts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from raystereo.data.reader import geometry, labels, roles, views
from raystereo.data.reader.scene_files import SceneFiles, read_verified_bytes
from raystereo.data.rig_config import read_rig_config
from raystereo.scene import Rig, Scene
from raystereo.storage.paths import StoragePath


@dataclass(frozen=True)
class DatasetEntry:
    """One scene, fully determined by `files` (keyed by role) and `settings`."""

    name: str
    files: dict[str, StoragePath]
    capture: str  # scenes of one capture are correlated, so they must be in the same split
    settings: dict[str, Any] = field(default_factory=dict)  # RigConfig fields that override rig.json
    has_known_unit: bool = False  # the layout defines the disparity unit, so its plausibility is not checked
    is_independent: bool = False  # rig.json states that overlapping views do not make it part of another capture

    def open_files(self, digests: Mapping[str, str] | None = None) -> SceneFiles:
        for role, digest in (digests or {}).items():
            if role == "rig" or roles.is_calibration(role):
                read_verified_bytes(self.files[role], digest)
        return SceneFiles(self.files, replace(read_rig_config(self.files.get("rig")), **self.settings), digests or {})

    def has_glass(self) -> bool:
        """Return whether any pixel is labelled as glass. Decodes only the mask."""
        return "glass_mask" in self.files and bool(labels.read_label(self.open_files(), "glass_mask").any())

    def read(self, digests: Mapping[str, str] | None = None) -> Scene:
        """Decode the scene. Raise `DataError` if a file does not match its SHA-256 in `digests` (keyed by role)."""
        scene_files = self.open_files(digests)
        decoded = views.decode_views(scene_files)
        label_roles = (role for role in (*roles.SURFACE, *roles.LABELS, *roles.MASKS) if role in self.files)
        label_arrays = {role: labels.read_label(scene_files, role, decoded.header) for role in label_roles}
        aligned_scene = geometry.align_scene(
            scene_files, views.group_views_by_light(scene_files, decoded), label_arrays
        )
        fields = labels.build_scene_fields(scene_files, aligned_scene, not self.has_known_unit)
        return Scene(self.name, aligned_scene.views, from_srgb=decoded.from_srgb, **fields)


@dataclass(frozen=True)
class Dataset:
    source: StoragePath  # the path that the user passed: `directory`, or a CSV list in it
    directory: StoragePath
    rig: Rig
    lights: tuple[str, ...]  # the lights available in every scene
    entries: tuple[DatasetEntry, ...]
    withheld_count: int = 0  # number of pairs skipped because their ground truth is not published
