"""Studies, datasets and predictions in object storage, against a mock S3 server."""

import hashlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest

import raystereo
from raystereo.errors import SettingsError, TrainingError
from raystereo.storage.cache import download_to_cache, get_cache_directory
from raystereo.storage.checksums import hash_file
from raystereo.storage.files import write_json
from raystereo.storage.paths import RemotePath, resolve_path
from raystereo.study import lock
from raystereo.study.interrupts import interrupt_on_signal
from raystereo.study.lock import get_active_run_id, lock_study, require_study_visible
from raystereo.study.store import Store
from tests.support.studies import TINY, read_comparable_tables, read_study_table, run_cli, wait_until

STUDY_URI = "s3://studies/my study é"


@pytest.fixture(scope="module")
def remote_study(aws):
    raystereo.train("smoke", TINY, STUDY_URI)
    return STUDY_URI


def test_remote_study_matches_local_study_and_downloads_each_shard_once(remote_study, study, aws):
    assert read_comparable_tables(remote_study) == read_comparable_tables(study)
    download_counts = Counter(
        match[1] for line in aws.read_requests() if (match := re.search(r"GET (.*my.*\.arrow)", line))
    )
    assert list(download_counts.values()) == [1] * len(list(study.glob("scenes/*")))


def test_remote_study_resumes_from_its_config_and_rewrites_truncated_checkpoint(remote_study, study):
    model = resolve_path(remote_study) / read_study_table(remote_study)[0]["checkpoint"]
    original_bytes = model.read_bytes()
    model.write_bytes(original_bytes[:100])
    raystereo.train(f"{remote_study}/config.yaml")
    assert (model.read_bytes(), read_comparable_tables(remote_study)) == (original_bytes, read_comparable_tables(study))


def test_report_status_and_evaluate_read_remote_study(remote_study, study, glass_directory, tmp_path):
    assert raystereo.answer_from(remote_study, tmp_path) == json.loads((study / "answer.json").read_text())
    assert "Worst" in (tmp_path / "report.html").read_text()
    assert "4 done, 0 running, 0 failed" in run_cli("status", remote_study).stdout
    assert raystereo.evaluate(remote_study, glass_directory)[1] == raystereo.evaluate(study, glass_directory)[1]


def test_train_error_names_missing_bucket(aws):
    process = run_cli("train", "smoke", "--out", "s3://no-such-bucket/study")
    assert process.returncode != 0 and "no-such-bucket" in process.stderr and "Traceback" not in process.stderr


def test_cache_downloads_changed_file_and_evicts_expired_file(aws):
    path = resolve_path("s3://studies/changing.bin")
    path.write_bytes(b"one")
    old_copy = download_to_cache({0: path})[0]
    os.utime(old_copy, (0, 0))
    path.write_bytes(b"another")
    assert (download_to_cache({0: path})[0].read_bytes(), old_copy.exists()) == (b"another", False)
    assert get_cache_directory() in old_copy.parents


def test_cache_evicts_least_recently_used_file_that_is_not_in_use(aws, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSTEREO_CACHE", str(tmp_path))
    monkeypatch.setenv("RAYSTEREO_CACHE_GB", "0.0000035")  # three files
    paths = {name: resolve_path(f"s3://studies/limited/{name}.bin") for name in "abcd"}
    for path in paths.values():
        path.write_bytes(bytes(1000))
    in_use = download_to_cache({"a": paths["a"]})
    for name in "bcbd":
        download_to_cache({name: paths[name]})
    assert {path.stem for path in tmp_path.rglob("*.bin")} == set("abd")
    monkeypatch.setenv("RAYSTEREO_CACHE_GB", "0")
    download_to_cache({"c": paths["c"]})
    assert {path.stem for path in tmp_path.rglob("*.bin")} == {*in_use, "c"}


@pytest.mark.parametrize(("size", "request_count"), [(0, 0), (1000, 1), (2**23 + 2**20, 2)])
def test_hash_file_reads_remote_file_in_8_mib_requests(aws, size, request_count):
    path, content = resolve_path(f"s3://studies/hashed-{size}.bin"), os.urandom(size)
    path.write_bytes(content)
    assert hash_file(path) == hashlib.sha256(content).hexdigest()
    assert sum(f"GET /studies/{path.name}" in line for line in aws.read_requests()) == request_count


def test_interrupted_writes_leave_no_damaged_object(aws):
    path, content, rng = resolve_path("s3://studies/interrupted.bin"), os.urandom(1000), random.Random(0)
    path.write_bytes(content)
    damaged_count = 0
    with interrupt_on_signal(signal.SIGUSR1):
        for _ in range(200):
            timer = threading.Timer(rng.uniform(0, 0.01), os.kill, (os.getpid(), signal.SIGUSR1))
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                while True:
                    path.write_bytes(content)
            damaged_count += path.read_bytes() != content
    assert damaged_count == 0


def test_run_that_was_suspended_until_another_took_over_writes_nothing(aws, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_INTERVAL_S", 100)
    store, wake_time = Store("s3://studies/suspended"), time.time() + 1000
    with pytest.raises(TrainingError, match="lost its lease"), lock_study(store):
        write_json(store.root / ".launches" / "rival", {"machine": "another", "at": wake_time})
        monkeypatch.setattr(time, "time", lambda: wake_time)
        write_json(store.root / "plan.json", {})
    assert not (store.root / "plan.json").exists()
    assert [path.name for path in (store.root / ".launches").iterdir()] == ["rival"]


def test_run_that_was_suspended_continues_if_none_took_over(aws, monkeypatch):
    store, wake_time = Store("s3://studies/resumed"), time.time() + 1000
    with lock_study(store):
        monkeypatch.setattr(time, "time", lambda: wake_time)
        write_json(store.root / "plan.json", {})
        assert get_active_run_id(store) == store.run_id


def test_run_whose_lease_is_deleted_is_interrupted(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_INTERVAL_S", 0.05)
    with pytest.raises(TrainingError, match="lost its lease"), lock_study(store := Store(tmp_path)):
        # A renewal that is in progress writes the lease again.
        wait_until(lambda: (tmp_path / ".launches" / store.run_id).unlink(missing_ok=True), 60)


LOCK_HOLDER_SCRIPT = """
import sys, time
from raystereo.study import lock, store
lock.HEARTBEAT_INTERVAL_S = 0.1
with lock.lock_study(store.Store(sys.argv[1])):
    time.sleep(600)
"""


@pytest.mark.parametrize("machine", ["this", "another"])
def test_lock_rejects_second_run_until_holder_is_killed(aws, machine, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_INTERVAL_S", 0.5)
    store = Store(f"s3://studies/held-by-{machine}")
    env = os.environ | ({"RAYSTEREO_CACHE": str(tmp_path)} if machine == "another" else {})
    holder = subprocess.Popen([sys.executable, "-c", LOCK_HOLDER_SCRIPT, str(store.root)], env=env)
    try:
        holder_run_id = wait_until(lambda: get_active_run_id(store), while_running=holder)
        with pytest.raises(SettingsError, match="another run"), lock_study(store):
            pass
        assert get_active_run_id(store) == holder_run_id
    finally:
        holder.kill()
        holder.wait()
    monkeypatch.setattr(lock, "LEASE_TIMEOUT_S", 1.0)
    with lock_study(store):
        assert [path.name for path in (store.root / ".launches").iterdir()] == [store.run_id]
    assert get_active_run_id(store) is None


@pytest.mark.parametrize("renewed_by", ["x", "a longer name"])
def test_lease_renewed_during_read_stays_active(aws, monkeypatch, renewed_by):
    store = Store(f"s3://studies/renewed by {renewed_by}")
    lease, original_open, renewals = store.get_path(".launches", "rival"), RemotePath.open, [renewed_by]
    write_json(lease, {"machine": "another", "at": int(time.time())})

    def open_then_renew(path, mode):
        file = original_open(path, mode)
        if renewals:
            write_json(lease, {"machine": renewals.pop(), "at": int(time.time())})
        return file

    monkeypatch.setattr(RemotePath, "open", open_then_renew)
    assert get_active_run_id(store) == "rival" and not renewals


def test_require_study_visible_rejects_copy_without_current_lease(tmp_path):
    store = Store(tmp_path)
    with lock_study(store):
        require_study_visible(store)
    write_json(tmp_path / ".launches" / "earlier", {"machine": "", "at": time.time()})
    with pytest.raises(SettingsError, match="a worker cannot see"):
        require_study_visible(store)


def test_train_and_predict_on_remote_data_match_local_data(remote_study, study, glass_directory, tmp_path):
    data = resolve_path("s3://studies/my data")
    for path in glass_directory.iterdir():
        (data / path.name).upload_file(path)
    local_study = shutil.copytree(study, tmp_path / "study")
    for source, out in ((data, "s3://studies/on-data"), (glass_directory, local_study)):
        raystereo.train("smoke", [*TINY, f"stage2.data={source}", "space.scenes=3", "space.light=polarized"], str(out))
    assert read_comparable_tables("s3://studies/on-data") == read_comparable_tables(local_study)

    for model, source, out in ((remote_study, data, "s3://studies/predicted"), (study, glass_directory, tmp_path)):
        pair = [source / f"scene_00001_{role}.exr" for role in ("left_parallel", "right_cross")]
        assert run_cli("predict", model, *pair, "--out", out).returncode == 0
    assert (
        resolve_path("s3://studies/predicted/disparity.pfm").read_bytes() == (tmp_path / "disparity.pfm").read_bytes()
    )
