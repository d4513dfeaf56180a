# The model writes small Python functions, and a sandbox runs them against assertions. See docs/sandboxes.md.
# It needs no GPU. A script wrote the rows from a few patterns, and the validation rows use other numbers.
# To run it without a cluster: rljob run examples/sandboxes/code.yaml --output runs/code
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: functions
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: float32
  data:
    systemPrompt: Reply with Python code only.
    train: {uri: functions-train.jsonl}
    validation:
      - {name: held-out, uri: functions-validation.jsonl}
  rewards:
    - code: {timeoutSeconds: 2}
  grpo: {promptsPerStep: 4, generationsPerPrompt: 8, maxNewTokens: 24}
  optimizer: {learningRate: 1.0e-5}
  validation: {everySteps: 4}
  stop: {metric: accuracy, threshold: 0.8}
  checkpoint: {keepBest: 0}
  maxSteps: 40
  trainer: {gpus: 0}
  generation: {engine: transformers, gpus: 0}
