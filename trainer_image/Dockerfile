# One image for trainer and generation pods, so both sides have the same torch, NCCL and vLLM.
# Build from the repository's root: docker build -f trainer_image/Dockerfile .
ARG BASE=docker.io/vllm/vllm-openai:v0.32.0
FROM ${BASE}
COPY pyproject.toml README.md LICENSE /source/
COPY crds /source/crds
COPY operator /source/operator
COPY trainer_image /source/trainer_image
COPY cli /source/cli
RUN uv pip install --no-cache --python "$(command -v python3)" '/source[trainer,sinks]' && rm -r /source
USER 65532:65532
ENTRYPOINT ["rljob-trainer"]
