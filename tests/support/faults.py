"""A study that fault injection tests interrupt, and the damage that a crash leaves on disk."""

from tests.support.breakpoints import CHECKPOINT_EVERY_STEP
from tests.support.studies import TINY

# Two trials, with enough steps for several interruptions. Stage 1 is that of the `study` fixture.
INTERRUPTIBLE = [*TINY, "space.scenes=[3]", "stage2.steps=12", "stage2.validations=4", CHECKPOINT_EVERY_STEP]


def simulate_partial_writes(job):
    """Truncate the newest checkpoint of the paused `job`, and leave a temporary file in its directory."""
    newest = job.checkpoints[job.step]
    newest.write_bytes(newest.read_bytes()[:50_000])
    (job.directory / ".0123abcd.resume.safetensors").write_bytes(b"partially written")
