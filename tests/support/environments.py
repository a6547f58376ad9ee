"""Virtual environments in which raystereo can be installed offline."""

import subprocess
import sys
import sysconfig
from pathlib import Path

OFFLINE_PIP = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # pip inverts the second: 0 disables isolation


def create_venv(venv):
    """Create a venv with this environment's packages, except its editable raystereo. Return its `bin` directory."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (site_packages,) = venv.glob("lib/*/site-packages")
    (site_packages / "outer.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("pip", "ray"):
        _, script = Path(sys.executable).with_name(name).read_text().split("\n", 1)
        (venv / "bin" / name).write_text(f"#!{venv}/bin/python\n{script}")
        (venv / "bin" / name).chmod(0o755)
    return venv / "bin"
