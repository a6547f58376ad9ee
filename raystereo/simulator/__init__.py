"""A deterministic polarized ray tracer, and the seeded procedural scenes that it renders."""

# Increment this whenever a rendered scene changes: it is part of the key of stored scenes.
REVISION = 2
