"""The format-independent camera parameters that every format's parser returns."""

from dataclasses import dataclass, replace
from typing import Self

from raystereo.data.calibration.lens import Lens
from raystereo.errors import DataError
from raystereo.scene import Array

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Camera:
    """One camera's parameters. A field is None if the files do not specify it."""

    lens: Lens | None = None
    raw_size: Size | None = None
    pose: Array | None = None  # (4, 4), from a reference frame common to all cameras to this camera's frame
    rotation: Array | None = None  # (3, 3), from this camera's frame to its rectified frame
    projection: Array | None = None  # (3, 4), of the rectified view; a NaN principal point means the image centre
    rectified_size: Size | None = None


@dataclass(frozen=True)
class CameraSet:
    """The cameras of one calibration."""

    source: str  # the file names, for error messages
    by_name: dict[str, Camera]
    metres_per_unit: float | None  # None if lengths are in the unit of the calibration board
    # The default (left, right) camera names, for formats with more than two cameras.
    colour_pair: tuple[str, str] | None = None
    grey_pair: tuple[str, str] | None = None
    size_hint: str = ""  # how to add the image size to the file, for formats in which it is optional
    rectification_error: str = ""  # why the files cannot rectify raw images, although they describe raw cameras

    def select_pair(self, camera_names: str | None, grey: bool) -> Self:
        """Return only the left and the right camera, in that order. `camera_names` is `LEFT,RIGHT`."""
        available = list(self.by_name)
        if len(available) < 2:
            raise DataError(f"{self.source} describes only one camera ({available[0]}), and a stereo pair needs two")
        default = (grey and self.grey_pair) or self.colour_pair or available
        selected = list(default) if camera_names is None else [name.strip().lower() for name in camera_names.split(",")]
        if len(selected) != 2 or len(set(selected) & set(available)) != 2:
            raise DataError(
                f"{self.source} has the cameras {', '.join(available)}. "
                f"Select the left and the right camera, as in --cameras {default[0]},{default[1]}"
            )
        return replace(self, by_name={name: self.by_name[name] for name in selected})
