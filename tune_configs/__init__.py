"""The preset studies, installed as the package `raystereo_presets`."""
