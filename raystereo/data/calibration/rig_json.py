"""raystereo's rig.json: a rectified pair whose principal point is the image centre."""

import numpy as np

from raystereo.data import rig_config
from raystereo.data.calibration.cameras import Camera, CameraSet
from raystereo.data.calibration.documents import Document, get_single_document
from raystereo.errors import DataError


def matches_format(document: Document) -> bool:
    is_rig = document.path.name.lower() == rig_config.FILE_NAME or document.tree.keys() & {"focal_px", "baseline_m"}
    return bool(is_rig) and document.path.suffix.lower() == ".json"


def parse_cameras(documents: list[Document]) -> CameraSet:
    path = get_single_document(documents).path
    config = rig_config.read_rig_config(path)
    if config.focal_px is None or config.baseline_m is None:
        raise DataError(f'{path} needs "focal_px" and "baseline_m" to be used as a calibration')
    focal = config.focal_px
    cameras = {
        name: Camera(projection=np.array([[focal, 0, np.nan, -focal * x], [0, focal, np.nan, 0], [0, 0, 1, 0]]))
        for name, x in (("left", 0.0), ("right", config.baseline_m))
    }
    return CameraSet(str(path), cameras, metres_per_unit=1.0)
