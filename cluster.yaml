# A cluster on AWS. From this directory, with AWS credentials configured:
#   make install && . .venv/bin/activate
#   ray up cluster.yaml
#   python tune_ablation.py --cluster cluster.yaml
#   ray down cluster.yaml
# It has been tested against a mock of AWS only. See docs/cluster.md.
cluster_name: raystereo
max_workers: 10
idle_timeout_minutes: 5
upscaling_speed: 10
auth_mode: token

provider:
  # Ray's AWS provider, extended to create a private bucket and the IAM roles that access it.
  type: external
  module: raystereo.cluster.aws.Provider
  region: us-west-2
  cache_stopped_nodes: false
  # bucket: my-bucket          # an existing bucket for the studies; default: raystereo-ACCOUNT-REGION
  # data_buckets: [my-scenes]  # other buckets that the nodes may read
  # check_account: false       # skips the check of permissions and quotas before the head is launched

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  # With CPU: 0, no training or rendering is scheduled on the head.
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &ubuntu resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
      BlockDeviceMappings: &small_disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 60, VolumeType: gp3, Encrypted: true}}]
      MetadataOptions: &metadata {HttpTokens: required}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    labels: {raystereo/render: "false"}  # rendering waits for the `cpu` nodes, and launches none of these
    node_config:
      InstanceType: g6.2xlarge
      InstanceMarketOptions: &spot {MarketType: spot}
      # Also Ubuntu 24.04, since Ray needs the same Python version on every node.
      ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # Each node caches the scenes of its trials on this disk.
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 250, VolumeType: gp3, Encrypted: true}}]
      MetadataOptions: *metadata
  cpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 16}
    node_config:
      InstanceType: m6i.4xlarge
      InstanceMarketOptions: *spot
      ImageId: *ubuntu
      BlockDeviceMappings: *small_disk
      MetadataOptions: *metadata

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
cluster_synced_files: []
file_mounts_sync_continuously: false

initialization_commands: []
setup_commands:
  - cloud-init status --wait >/dev/null || true
  - sudo apt-get -qq update && sudo DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 install make g++ python3-dev python3-venv
  - make -C ~/raystereo-src node PYTHON=/usr/bin/python3 STUDIES=s3://{bucket}/studies
head_setup_commands: []
worker_setup_commands: []

# Only the SSH port is public. `ray dashboard cluster.yaml` tunnels to the dashboard through it.
# The GPU image's LD_LIBRARY_PATH has a cuDNN that can shadow PyTorch's.
head_start_ray_commands:
  - ray stop
  - unset LD_LIBRARY_PATH; ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - unset LD_LIBRARY_PATH; ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
