# A task of benchmarks.cost: reasoning-gym's needle_haystack (Apache-2.0).
# Each row has three statements about people, and asks for the name in one of them.
# needle_rows.py writes the rows.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: needles
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    systemPrompt: Extract the name.
    train: {uri: train.jsonl}
    validation: [{name: held-out, uri: validation.jsonl}]
  grpo:
    promptsPerStep: 8
    generationsPerPrompt: 4
    maxNewTokens: 5
  rewards:
    - exactMatch: {}
  optimizer:
    learningRate: 1.0e-5
  validation:
    everySteps: 4
  stop:
    metric: accuracy
    threshold: 0.6
  maxSteps: 60
  trainer:
    gpus: 0
  generation:
    engine: transformers
    gpus: 0
