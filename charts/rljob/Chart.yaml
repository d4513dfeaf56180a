apiVersion: v2
name: rljob
description: A Kubernetes operator for reinforcement-learning post-training of language models
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
