# One image for Ray's nodes and the MLflow server. torch brings CUDA's libraries, and the host brings the driver.
#   docker build --file cluster/Dockerfile --tag REGISTRY/xlm-platform:0.1.0 .
FROM python:3.11-slim-bookworm

# g++ is for fastBPE and torch.compile, rsync and ssh for Ray's VM launcher, and wget for KubeRay's probes.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# No virtual environment: the launcher's login shells would drop it from PATH.
# fastBPE does not declare what it needs to build. boto3 serves the launcher and MLflow's artifacts.
COPY constraints.txt /src/
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint /src/constraints.txt \
        cython setuptools wheel torch 'ray[default]' 'mlflow[auth]' boto3 psycopg2-binary \
    && pip install --no-cache-dir --constraint /src/constraints.txt --no-build-isolation fastbpe
COPY . /src/
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[xlm,demo]'

# The launcher copies the token with the owner that it has on the VM, user 1000, to the HOME that the image declares.
RUN useradd --create-home --uid 1000 xlm && install --directory --owner xlm /home/xlm/.ray
USER 1000
WORKDIR /home/xlm
ENV HOME=/home/xlm

# Where some Kubernetes services mount the GPU driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Ray would kill a stopped job after 3 s, in the middle of its save.
ENV RAY_JOB_STOP_WAIT_TIME_S=300
ENV RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI=""
