"""Measures the check's false positive rate on valid scenes, and its detection rate for each injected fault.

python -m tests.data_check.rates SCENE_COUNT CORRUPTED_COUNT SOURCE...

A source is a dataset directory, `plain=WxH` for opaque scenes, or `glass=WxH` followed by any `,rig.KEY=VALUE`.
"""

import sys
import time
from collections import Counter

from raystereo.data.layouts import open_dataset
from raystereo.data_check.diagnosis import Verdict, diagnose_scene
from raystereo.data_check.downsampling import downsample_scene
from raystereo.data_check.duplicates import compute_fingerprint, find_similar_pairs
from raystereo.data_check.scene_stats import compute_scene_stats
from raystereo.simulator.scenes import render_glass_scene, render_opaque_scene
from raystereo.study.config import load_settings
from tests.data_check.corruptions import CORRUPTIONS


def iterate_scenes(source, count):
    kind, _, arguments = source.partition("=")
    size, *overrides = arguments.split(",")
    if kind == "plain":
        return (render_opaque_scene(size, "rates", index) for index in range(count))
    if kind == "glass":
        rig = load_settings(None, [f"rig.size='{size}'", *overrides]).rig
        return (render_glass_scene(rig, "rates", index) for index in range(count))
    return (entry.read() for entry in open_dataset(source).entries[:count])


def main(scene_count, corrupted_count, *sources):
    for source in sources:
        verdicts, detections, fingerprints, seconds = Counter(), Counter(), [], 0.0
        for index, scene in enumerate(iterate_scenes(source, int(scene_count))):
            start = time.process_time()
            downsampled = downsample_scene(scene)
            verdicts[compute_scene_stats(scene, downsampled).verdict] += 1
            fingerprints.append(compute_fingerprint(downsampled))
            seconds += time.process_time() - start
            for name, (corrupt, _) in CORRUPTIONS.items() if index < int(corrupted_count) else ():
                verdict = diagnose_scene(downsample_scene(corrupt(scene))).verdict
                detections[name] += verdict not in (Verdict.CONSISTENT, Verdict.UNCERTAIN)
        total = len(fingerprints)
        duplicate_count = sum(pair.is_duplicate for pair in find_similar_pairs(fingerprints, [range(total)]))
        print(f"{source}: {dict(verdicts)}, {duplicate_count} duplicates, {1000 * seconds / total:.0f} ms per scene")
        for name, count in detections.items():
            print(f"  {name}: {count / min(total, int(corrupted_count)):.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
