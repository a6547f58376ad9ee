"""The stereo network, its injection modes, plugins and checkpoints."""
