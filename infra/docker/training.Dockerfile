# The GPU training worker. torch's wheel brings CUDA, so the host needs only NVIDIA's driver and container toolkit.
#   docker build -f infra/docker/training.Dockerfile -t tunelathe-training .
FROM python:3.11-slim-bookworm

# Triton compiles a launcher for its kernels when they first run.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -r /var/lib/apt/lists/*

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[qlora]" && rm -r /src

# Every image has this uid, since they may share a cache volume. Prefect copies the working folder for each run, so it
# is an empty one.
RUN useradd --create-home --uid 10001 worker && install --directory --owner worker /var/lib/tunelathe
USER 10001
WORKDIR /srv/empty
ENV TUNELATHE_HOME=/var/lib/tunelathe HF_HOME=/var/lib/tunelathe/huggingface DO_NOT_TRACK=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE only mounts the driver in these two folders, and tells neither the shell nor the linker.
ENV PATH=${PATH}:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64
