# One image for the server and for a site. compose.yaml shows how to run each.
FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends nginx-light \
    && rm -rf /var/lib/apt/lists/*

# By default pip takes PyTorch's CUDA build, which is several GB. For the CPU build, set
# PIP_EXTRA_INDEX_URL to PyTorch's index of CPU wheels.
ARG PIP_EXTRA_INDEX_URL
ARG TORCH=torch
RUN pip install --no-cache-dir "$TORCH"

# Such as "[hf]".
ARG EXTRAS=""
COPY . /src
RUN pip install --no-cache-dir "/src$EXTRAS" && rm -rf /src

# It runs as the owner of the kit, who has no name and no home in the image.
ENV HOME=/tmp USER=fedlab
USER 1000:1000
WORKDIR /work
ENTRYPOINT ["fedlab"]
CMD ["--help"]
