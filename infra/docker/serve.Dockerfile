# Serves an ONNX or GGUF export or version, without torch, transformers or Prefect. From the repository's root:
#   docker build -f infra/docker/serve.Dockerfile -t tunelathe-serve .
# `--target onnx` leaves out llama-server, which only GGUF needs and whose libraries are the larger part.
FROM python:3.11-slim-bookworm AS onnx

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt --requirement /src/infra/requirements-serve.txt \
    && pip install --no-cache-dir --no-deps /src && rm -r /src

# Every image has this uid, since they may share a volume.
RUN useradd --create-home --uid 10001 worker && install --directory --owner worker /var/lib/tunelathe
USER 10001
WORKDIR /srv/empty
ENV TUNELATHE_HOME=/var/lib/tunelathe DO_NOT_TRACK=1

FROM condaforge/miniforge3:latest AS llama
RUN conda create --yes --prefix /opt/llama "llama.cpp=*=cpu*"

FROM onnx
COPY --from=llama /opt/llama /opt/llama
ENV PATH=${PATH}:/opt/llama/bin
