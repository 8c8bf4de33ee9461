# The CPU worker: parent flows, data, merging, ONNX and GGUF. From the repository's root:
#   docker build -f infra/docker/worker.Dockerfile -t tunelathe-worker .
FROM condaforge/miniforge3:latest

# conda-forge has torch without CUDA's gigabytes, and llama.cpp's programs.
RUN conda install --yes python=3.11 "pytorch-cpu=2.13" "llama.cpp=*=cpu*" && conda clean --all --yes

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src && rm -r /src

RUN useradd --create-home worker && install --directory --owner worker /var/lib/tunelathe
USER worker
ENV TUNELATHE_HOME=/var/lib/tunelathe HF_HOME=/var/lib/tunelathe/huggingface DO_NOT_TRACK=1
