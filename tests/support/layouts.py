"""Synthetic datasets in each publisher's file layout, written without the project's image writers."""

import json
from typing import NamedTuple

import cv2
import numpy as np

HEIGHT, WIDTH, DISPARITY_PX = 32, 48, 5


class Capture(NamedTuple):
    left: np.ndarray  # uint8 RGB
    right: np.ndarray
    disparity: np.ndarray  # 0 where unknown
    glass: np.ndarray


def make_capture(seed, size=(HEIGHT, WIDTH)):
    """Make a textured fronto-parallel plane.

    Its invalid and glass regions depend on `seed`
    and are asymmetric, so a flipped label or one from another scene is detected.
    """
    height, width = size
    texture = np.random.default_rng(seed).integers(30, 200, (height, width + DISPARITY_PX, 3), np.uint8)
    disparity, glass = np.full(size, DISPARITY_PX, np.float32), np.zeros(size, bool)
    disparity[:2, : seed % width + 1] = 0
    glass[height // 2 :, : seed % width + 1] = True
    return Capture(texture[:, :width], texture[:, DISPARITY_PX:], disparity, glass)


def write_files(directory, files):
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            content = json.dumps(content)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif path.suffix == ".npy":
            np.save(path, content)
        else:
            cv2.imencode(path.suffix, content[..., ::-1] if content.ndim == 3 else content)[1].tofile(path)
    return directory


def _encode_inf_disparity(sample):
    return np.where(sample.disparity > 0, sample.disparity, np.inf).astype(np.float32)


def _encode_uint16_disparity(sample):
    return (sample.disparity * 256).astype(np.uint16)


def _make_class_map(sample):
    stripes = np.arange(sample.glass.shape[1]) % 2
    return (2 * sample.glass + stripes).astype(np.uint8)


# Each builder returns {relative path: content} for one frame, in the order left view, right view, label, other files.


def build_scene_directory_files(capture_index, frame_index, sample):
    name = f"room {capture_index}/{frame_index:04}"
    files = {
        "left.png": sample.left,
        "right.png": sample.right,
        "disparity.pfm": sample.disparity,
        "glass_mask.png": sample.glass * np.uint8(255),
    }
    return {f"{name}_{role}": content for role, content in files.items()} | {"rig.json": {"capture": "folder"}}


def _build_middlebury_files(scene, sample, label="disp0.pfm"):
    files = {
        "im0.png": sample.left,
        "im1.png": sample.right,
        label: _encode_inf_disparity(sample),
        "calib.txt": "ndisp=16\n",
    }
    return {f"{scene}/{name}": content for name, content in files.items()}


def build_middlebury_2014_files(capture_index, frame_index, sample):
    scene = f"{['Pipes', 'Sword1', 'Sword2'][capture_index]}-{['perfect', 'imperfect'][frame_index]}"
    return _build_middlebury_files(scene, sample) | {
        f"{scene}/im1E.png": sample.left,
        f"{scene}/disp1.pfm": sample.disparity + 1,
    }


def build_middlebury_2021_files(capture_index, frame_index, sample):
    scene = f"data/{['artroom', 'chess', 'ladder'][capture_index]}{frame_index + 1}"
    return _build_middlebury_files(scene, sample) | {f"{scene}/ambient/L0/im0e0.png": sample.right}


def build_middlebury_v3_files(capture_index, frame_index, sample):
    return _build_middlebury_files(
        f"trainingQ/{['Piano', 'Playtable', 'Teddy'][capture_index]}{['', 'P'][frame_index]}", sample, "disp0GT.pfm"
    )


def build_eth3d_files(capture_index, frame_index, sample, label_directory="two_view_training_gt"):
    scene = f"{['delivery_area', 'terrace', 'terrains'][capture_index]}_{frame_index + 1}{'ls'[frame_index]}"
    return {
        f"two_view_training/{scene}/im0.png": sample.left,
        f"two_view_training/{scene}/im1.png": sample.right,
        f"{label_directory}/{scene}/disp0GT.pfm": _encode_inf_disparity(sample),
        f"{label_directory}/{scene}/mask0nocc.png": np.full(sample.glass.shape, 255, np.uint8),
    }


def build_eth3d_single_tree_files(capture_index, frame_index, sample):
    return build_eth3d_files(capture_index, frame_index, sample, "two_view_training")


def build_kitti_2012_files(capture_index, frame_index, sample):
    """KITTI 2012 has one frame per capture."""
    name = f"{capture_index:06}_10.png"
    files = {
        "colored_0": sample.left,
        "colored_1": sample.right,
        "disp_occ": _encode_uint16_disparity(sample),
        "disp_noc": _encode_uint16_disparity(sample) // 2,
    }
    files |= {"image_0": sample.left[..., 0], "image_1": sample.right[..., 0]}
    return {f"training/{directory}/{name}": content for directory, content in files.items()}


def build_kitti_2015_files(capture_index, frame_index, sample):
    clip = f"{2 * capture_index + frame_index + 1:06}"
    drives = "".join(f"2011_09_26 2011_09_26_drive_000{n // 2}_sync 000000001{n}\n" for n in range(6))
    return {
        f"training/image_2/{clip}_10.png": sample.left,
        f"training/image_3/{clip}_10.png": sample.right,
        f"training/disp_occ_0/{clip}_10.png": _encode_uint16_disparity(sample),
        f"training/disp_occ_1/{clip}_10.png": _encode_uint16_disparity(sample) // 2,
        f"training/image_2/{clip}_11.png": sample.right,
        "devkit/mapping/train_mapping.txt": "\n" + drives,
    }


def _build_scene_flow_files(view_directory, label_directory, frame_index, sample, sign=1):
    return {
        f"{view_directory}/left/{frame_index}.png": sample.left,
        f"{view_directory}/right/{frame_index}.png": sample.right,
        f"{label_directory}/left/{frame_index}.pfm": sign * sample.disparity,
        f"{label_directory}/right/{frame_index}.pfm": sample.disparity + 1,
    }


def build_flying_things_files(capture_index, frame_index, sample):
    sequence = f"{['TRAIN/A', 'TRAIN/B', 'TEST/A'][capture_index]}/0000"
    return _build_scene_flow_files(
        f"frames_{['clean', 'final'][frame_index]}pass/{sequence}", f"disparity/{sequence}", f"000{frame_index}", sample
    )


def build_driving_files(capture_index, frame_index, sample):
    variant = ["15mm_focallength/scene_forwards/fast", "35mm_focallength/scene_backwards/slow"][frame_index]
    sequence = f"town{capture_index}/{variant}"
    return _build_scene_flow_files(
        f"driving_frames_cleanpass/{sequence}", f"driving_disparity/{sequence}", "0001", sample
    )


def build_monkaa_files(capture_index, frame_index, sample):
    sequence = [
        ["eating_x2", "eating_naked_camera2_x2"],
        ["lonetree_augmented0_x2", "lonetree_winter_x2"],
        ["treeflight_x2", "treeflight_difftex2_x2"],
    ][capture_index][frame_index]
    return _build_scene_flow_files(
        f"Monkaa/frames_finalpass/{sequence}", f"Monkaa/disparity/{sequence}", f"000{frame_index}", sample
    )


def build_scene_flow_sampler_files(capture_index, frame_index, sample):
    subset = f"Sampler/{['Driving', 'FlyingThings3D', 'Monkaa'][capture_index]}"
    return {
        f"{subset}/RGB_cleanpass/left/040{frame_index}.png": sample.left,
        f"{subset}/RGB_cleanpass/right/040{frame_index}.png": sample.right,
        f"{subset}/disparity/040{frame_index}.pfm": sample.disparity,
    }


def build_scene_flow_subset_files(capture_index, frame_index, sample):
    return _build_scene_flow_files(
        "train/image_clean", "train/disparity", f"{100 * capture_index + frame_index:07}", sample, sign=-1
    )


def build_booster_files(capture_index, frame_index, sample):
    scene = ["Bottle", "Mirror", "Washer"][capture_index]
    return {
        f"train/balanced/{scene}/camera_00/im{frame_index}.png": sample.left,
        f"train/balanced/{scene}/camera_02/im{frame_index}.png": sample.right,
        f"train/balanced/{scene}/disp_00.npy": sample.disparity,
        f"train/balanced/{scene}/mask_cat.png": _make_class_map(sample),
        f"train/unbalanced/{scene}/camera_00/im{frame_index}.png": sample.left,
        f"train/unbalanced/{scene}/camera_01/im{frame_index}.png": sample.right[::2, ::2],
        f"train/unbalanced/{scene}/disp_00.npy": sample.disparity,
    }


def make_polarization_map(degree, angle, size=(HEIGHT, WIDTH)):
    return np.full((*size, 3), np.rint([0, 1e4 * angle, 1e4 * degree]), np.uint16)


def _build_dps_net_files(view_directory, label_prefix, map_prefix, frame_index, sample):
    return {
        f"{view_directory}/l_{frame_index}.png": sample.left,
        f"{view_directory}/r_{frame_index}.png": sample.right,
        f"{label_prefix}_{frame_index}.pfm": np.full_like(sample.disparity, DISPARITY_PX),
        f"{label_prefix.rpartition('/')[0]}/v_{frame_index}.png": (sample.disparity > 0) * np.uint8(255),
        **{f"{map_prefix}{side}_{frame_index}.png": make_polarization_map(0, 0, sample.glass.shape) for side in "LR"},
    }


def build_dps_net_real_files(capture_index, frame_index, sample):
    video = f"RPS/Office{capture_index}"
    return _build_dps_net_files(video, f"{video}/disp", f"{video}/lp", frame_index, sample)


def build_dps_net_synthetic_files(capture_index, frame_index, sample):
    video = f"IRS/Home/Kitchen{capture_index}{['', '_Night'][frame_index]}"
    not_rendered = {f"{video}/l_9.png": sample.left, f"{video}/r_9.png": sample.right}
    return _build_dps_net_files(video, f"Render/{video}/d", f"Render1/{video}/clp", frame_index, sample) | not_rendered


def build_file_list_files(capture_index, frame_index, sample):
    rows = [f"a/{i}{j}.png,b/{i}{j}.png,gt/{i}{j}.npy,m/{i}{j}.png,take {i}\n" for i in range(3) for j in range(2)]
    name = f"{capture_index}{frame_index}"
    files = {f"a/{name}.png": sample.left, f"b/{name}.png": sample.right, f"gt/{name}.npy": sample.disparity}
    return files | {
        f"m/{name}.png": sample.glass * np.uint8(1),
        "pairs.csv": "left,right,disparity,glass_mask,capture\n" + "".join(rows),
    }


FILE_BUILDERS = [
    build_scene_directory_files,
    build_middlebury_2014_files,
    build_middlebury_2021_files,
    build_middlebury_v3_files,
    build_eth3d_files,
    build_eth3d_single_tree_files,
    build_kitti_2012_files,
    build_kitti_2015_files,
    build_flying_things_files,
    build_driving_files,
    build_monkaa_files,
    build_scene_flow_sampler_files,
    build_scene_flow_subset_files,
    build_booster_files,
    build_dps_net_real_files,
    build_dps_net_synthetic_files,
    build_file_list_files,
]
BUILDERS_WITH_GLASS = (build_scene_directory_files, build_booster_files, build_file_list_files)
TEST_SPLIT_FILES = {
    build_middlebury_2014_files: ("Crusade-perfect/im0.png", "Crusade-perfect/im1.png"),
    build_middlebury_v3_files: ("testQ/Mine/im0.png", "testQ/Mine/im1.png"),
    build_eth3d_files: ("two_view_test/storage_room_2_1l/im0.png", "two_view_test/storage_room_2_1l/im1.png"),
    build_kitti_2012_files: ("testing/colored_0/000000_10.png", "testing/colored_1/000000_10.png"),
    build_kitti_2015_files: ("testing/image_2/000001_10.png", "testing/image_3/000001_10.png"),
    build_booster_files: ("test/balanced/Cup/camera_00/im0.png", "test/balanced/Cup/camera_02/im0.png"),
}


def write_dataset(directory, build_files):
    """Write three captures of two frames each. Return {left view path: (capture index, sample)}."""
    samples_by_left_path = {}
    for capture_index in range(3):
        for frame_index in range(2):
            sample = make_capture(2 * capture_index + frame_index)
            if build_files is build_booster_files:
                sample = make_capture(2 * capture_index)._replace(left=sample.left, right=sample.right)
            files = build_files(capture_index, frame_index, sample)
            write_files(directory, files)
            samples_by_left_path[directory / next(iter(files))] = capture_index, sample
    return samples_by_left_path
