# The CPU worker: parent flows, data, merging, ONNX and GGUF. From the repository's root:
#   docker build -f infra/docker/worker.Dockerfile -t tunelathe-worker .
FROM condaforge/miniforge3:latest

# conda-forge has torch without CUDA's gigabytes, and llama.cpp's programs.
RUN conda install --yes python=3.11 "pytorch-cpu=2.13" "llama.cpp=*=cpu*" && conda clean --all --yes

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[mlflow]" && rm -r /src

# Every image has this uid, since they may share a cache volume. Prefect copies the working folder for each run, so it
# is an empty one.
RUN useradd --create-home --uid 10001 worker && install --directory --owner worker /var/lib/tunelathe
USER 10001
WORKDIR /srv/empty
ENV TUNELATHE_HOME=/var/lib/tunelathe HF_HOME=/var/lib/tunelathe/huggingface DO_NOT_TRACK=1
