# Kinoloom for a machine with NVIDIA GPUs. docs/install.md says how to run it.
# torch's wheels bring CUDA, cuDNN and NCCL, so the base needs none of them.
FROM python:3.11-slim-bookworm

# Triton and torch.compile build their launchers at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

# torch is most of the image, so it has a layer that a change to the source leaves alone.
WORKDIR /opt/kinoloom
COPY constraints.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt torch
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir --constraint constraints.txt '.[s3,gcs,wandb]'

# Downloads and compiled kernels stay in the mounted folder. torch asks for a user's name, which `--user` does not give.
ENV HOME=/work USER=kinoloom
WORKDIR /work
CMD ["kinoloom", "--help"]
