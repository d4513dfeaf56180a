# Build from the repository's root: docker build -f operator/Dockerfile .
ARG BASE=docker.io/library/python:3.12-slim
FROM ${BASE}
COPY pyproject.toml README.md LICENSE /source/
COPY crds /source/crds
COPY operator /source/operator
COPY trainer_image /source/trainer_image
COPY cli /source/cli
RUN python3 -m venv /opt/rljob && /opt/rljob/bin/pip install --no-cache-dir '/source[operator]' && rm -r /source
ENV PATH=/opt/rljob/bin:$PATH
USER 65532:65532
ENTRYPOINT ["rljob-operator"]
