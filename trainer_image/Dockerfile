# One image for trainer and generation pods, so both sides have the same torch, NCCL and vLLM.
# Build from the repository's root: docker build -f trainer_image/Dockerfile .
ARG BASE=docker.io/vllm/vllm-openai:v0.32.0
FROM ${BASE}
# A pod's root is read-only, so Python would compile every module again at each start.
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
# The dependencies are a layer of their own, which a change of our code leaves alone.
COPY pyproject.toml /source/
# s3fs holds botocore back. The boto3 that vLLM brought is named, so that it is changed to match.
RUN uv pip install --python "$(command -v python3)" --requirements /source/pyproject.toml --extra trainer --extra sinks boto3
COPY README.md LICENSE /source/
COPY crds /source/crds
COPY operator /source/operator
COPY trainer_image /source/trainer_image
COPY cli /source/cli
RUN uv pip install --python "$(command -v python3)" --no-deps /source && rm -r /source
# A crash in native code leaves the stack of every thread in the log.
ENV PYTHONFAULTHANDLER=1
USER 65532:65532
ENTRYPOINT ["rljob-trainer"]
