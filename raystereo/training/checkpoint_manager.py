"""Resume checkpoints. Two files are written alternately, so that a run survives the corruption of either."""

from contextlib import suppress

from raystereo.errors import DataError
from raystereo.model.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from raystereo.storage.paths import StoragePath


class CheckpointManager:
    def __init__(self, path: StoragePath) -> None:
        self._primary_path, self._secondary_path = path, path.with_name(f"{path.stem}-2{path.suffix}")
        self.latest_path = self._secondary_path  # so that the first save writes the primary file

    def load_latest(self) -> Checkpoint | None:
        """Return the readable checkpoint with the highest step, or None: restarting gives the same result."""
        checkpoints = {}
        for path in (self._primary_path, self._secondary_path):
            with suppress(DataError):
                checkpoints[path] = load_checkpoint(path)
        if not checkpoints:
            return None
        self.latest_path = max(checkpoints, key=lambda path: checkpoints[path].progress["step"])
        return checkpoints[self.latest_path]

    def save(self, checkpoint: Checkpoint) -> None:
        self.latest_path = self._secondary_path if self.latest_path == self._primary_path else self._primary_path
        save_checkpoint(self.latest_path, checkpoint)

    def save_final(self, checkpoint: Checkpoint) -> None:
        """Keep only `checkpoint`, from which a lost model or scores file can be rebuilt without retraining."""
        save_checkpoint(self._primary_path, checkpoint)
        self._secondary_path.unlink(missing_ok=True)
