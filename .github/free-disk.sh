#!/usr/bin/env bash
# A hosted runner promises 14 GB, which is less than vLLM's image or two CUDA builds of torch take.
set -euo pipefail
[ "${RUNNER_ENVIRONMENT:-}" = github-hosted ] || exit 0
sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /usr/share/swift /opt/hostedtoolcache/CodeQL
