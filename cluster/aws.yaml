# For `ray up`: a head and one to eight nodes of eight GPUs, with private addresses only.
# Replace REGISTRY, IMAGE, SUBNET and GROUP.
cluster_name: xlm
auth_mode: token  # `ray up` sends this machine's token to every node, and makes one if there is none.
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  use_internal_ips: true
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/xlm-platform:0.1.0
  container_name: xlm
  run_options: ["--ulimit nofile=65536:65536"]
  worker_run_options: ["--gpus all"]
initialization_commands: []  # Log in to a private registry here.

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # The head runs the command, and neither tasks nor training workers.
    node_config:
      InstanceType: r6i.2xlarge
      IamInstanceProfile: {Name: xlm-head}  # Uses the bucket, starts and ends instances, and passes on xlm-worker.
      <<: &machine
        ImageId: ami-IMAGE  # Ubuntu with Docker, NVIDIA's driver and its container toolkit.
        NetworkInterfaces:
          - DeviceIndex: 0
            AssociatePublicIpAddress: false
            SubnetId: subnet-SUBNET
            # It admits its own members, and SSH from your network. Ray's default group opens SSH to everyone.
            Groups: [sg-GROUP]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, VolumeType: gp3, Encrypted: true}}
  gpu:
    min_workers: 1  # So that a job finds GPUs when it starts.
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: p5.48xlarge
      IamInstanceProfile: {Name: xlm-worker}  # Uses the bucket.
      <<: *machine

# Shell assignments of MLFLOW_TRACKING_URI, MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD.
file_mounts:
  ~/xlm.env: ~/.config/xlm/cluster.env

# The image has everything, and Ray's defaults would install more.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - >-
    set -a && . ~/xlm.env &&
    ray start --head --port=6379 --dashboard-host=0.0.0.0 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - set -a && . ~/xlm.env && ray start --address=$RAY_HEAD_IP:6379
