# A cluster of your own machines. Fill in the four lines marked YOURS, then, from this directory:
#   ray up cluster-ssh.yaml
#   python tune_ablation.py --cluster cluster-ssh.yaml
#   ray down cluster-ssh.yaml
# Each machine needs rsync, make, and the same version of Python, 3.11 or newer, as `python3`.
# Keep them on a private network: Ray's ports require a token, but are not encrypted. See docs/cluster.md.
cluster_name: raystereo-ssh
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: local
  head_ip: HEAD_ADDRESS  # YOURS
  worker_ips: [WORKER_ADDRESS]  # YOURS

auth:
  ssh_user: USER  # YOURS
  # The head gets a copy of this key, to connect to the workers, so create a dedicated key.
  ssh_private_key: ~/.ssh/raystereo

# Listed individually: Ray hashes every file below a mount, and `.` would include .venv and the studies.
# A directory named ~/raystereo would shadow the package for any Python started in the home directory.
file_mounts:
  ~/raystereo-src/raystereo: ./raystereo
  ~/raystereo-src/tune_configs: ./tune_configs
  ~/raystereo-src/tune_ablation.py: ./tune_ablation.py
  ~/raystereo-src/pyproject.toml: ./pyproject.toml
  ~/raystereo-src/constraints.txt: ./constraints.txt
  ~/raystereo-src/Makefile: ./Makefile
  ~/raystereo-src/README.md: ./README.md
  ~/raystereo-src/LICENSE: ./LICENSE
rsync_exclude: ["**/__pycache__"]

setup_commands:
  # A bucket, or a directory that every machine has mounted at the same path.
  - make -C ~/raystereo-src node STUDIES=SHARED_STORAGE  # YOURS

# A cuDNN in LD_LIBRARY_PATH can shadow PyTorch's.
head_start_ray_commands:
  - ray stop
  # Autoscaler v2 treats the head of a `local` provider as dead, and never starts the workers.
  - unset LD_LIBRARY_PATH; RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - unset LD_LIBRARY_PATH; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
  - python -m raystereo.cluster.reaper  # `ray down` stops Ray only on the head
