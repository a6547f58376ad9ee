"""The input of the view and label decoders: a scene's files, rig config and expected digests."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from raystereo.data.reader import images
from raystereo.data.rig_config import RigConfig
from raystereo.errors import DataError
from raystereo.scene import Array
from raystereo.storage.files import read_file_bytes
from raystereo.storage.paths import StoragePath


def read_verified_bytes(path: StoragePath, digest: str) -> bytes:
    """Read `path` and verify it against `digest`, the SHA-256 computed when the study was planned."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DataError(
            f"{path} existed when the study was planned, but this worker cannot read it ({error}). "
            "The data must be in a bucket, or in a directory mounted at the same path on every node."
        ) from error
    if hashlib.sha256(content).hexdigest() != digest:
        raise DataError(f"{path} has changed since the study was planned, or differs on this worker. Rerun the study.")
    return content


@dataclass(frozen=True)
class SceneFiles:
    files: Mapping[str, StoragePath]
    rig_config: RigConfig
    digests: Mapping[str, str] = field(default_factory=dict)

    def read_image(self, role: str) -> images.DecodedImage:
        path, digest = self.files[role], self.digests.get(role)
        if not digest:
            images.validate_header(path)
        return images.decode_image(path, read_verified_bytes(path, digest) if digest else read_file_bytes(path))

    def read_pixels(self, role: str) -> Array:
        """Decode the file for `role` to (H, W, 1 or 3), upright, in the stored dtype."""
        return self.read_image(role).pixels

    def require_same_size(self, by_role: Mapping[str, Array]) -> None:
        (first_role, first_array), *other_arrays = by_role.items()
        images.require_same_size(
            {self.files[first_role].name: first_array} | {self.files[role]: array for role, array in other_arrays}
        )
