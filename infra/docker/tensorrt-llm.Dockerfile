# The TensorRT-LLM worker: NVIDIA's image, with tunelathe in an environment of its own, since their pins conflict.
#   docker build -f infra/docker/tensorrt-llm.Dockerfile -t tunelathe-tensorrt-llm .
ARG TENSORRT_LLM=1.2.1
FROM nvcr.io/nvidia/tensorrt-llm/release:${TENSORRT_LLM}

RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv && rm -r /var/lib/apt/lists/*

# The image's own pip constraints are for its environment, not ours.
COPY . /src
RUN python3 -m venv /opt/tunelathe \
    && env -u PIP_CONSTRAINT /opt/tunelathe/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[modelopt]" \
    && ln -s /opt/tunelathe/bin/prefect /opt/tunelathe/bin/tunelathe /usr/local/bin/ \
    && rm -r /src

# Every image has this uid, since they may share a cache volume. Prefect copies the working folder for each run, so it
# is an empty one.
RUN useradd --create-home --uid 10001 worker && install --directory --owner worker /var/lib/tunelathe
USER 10001
WORKDIR /srv/empty
ENV TUNELATHE_HOME=/var/lib/tunelathe HF_HOME=/var/lib/tunelathe/huggingface DO_NOT_TRACK=1 TRTLLM_NO_USAGE_STATS=1
# GKE only mounts the driver in these two folders, and tells neither the shell nor the linker.
ENV PATH=${PATH}:/usr/local/nvidia/bin LD_LIBRARY_PATH=${LD_LIBRARY_PATH}:/usr/local/nvidia/lib64
