# MinIO for the compose file, from conda-forge: its own images are reported to be gone.
FROM condaforge/miniforge3:latest

RUN conda install --yes minio-server && conda clean --all --yes
