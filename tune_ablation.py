"""python tune_ablation.py [CONFIG] [key=value ...] [--out DIR|URI] [--cluster FILE|URL]: as `raystereo ablate`."""

import sys

if __name__ == "__main__":
    try:
        from raystereo.cli.main import app
    except ModuleNotFoundError as error:
        sys.exit(f"{error.name} is not installed. Run `make install`, then `. .venv/bin/activate`.")
    app(["ablate", *sys.argv[1:]], prog_name="raystereo")
