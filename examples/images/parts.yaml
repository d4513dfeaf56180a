# A small vision-language model learns to sort parts into bins. See docs/images.md. It needs no GPU.
#   python examples/images/draw.py
#   rljob run examples/images/parts.yaml --output runs/parts
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: parts
spec:
  model:
    name: HuggingFaceTB/SmolVLM-256M-Instruct
  data:
    train: {uri: train.jsonl}
    validation:
      - {name: held-out, uri: validation.jsonl}
    maxImagePixels: 262144  # This is one tile of 512 by 512. The model would otherwise make 17 tiles of each picture.
  rewards:
    - exactMatch: {}
  grpo: {promptsPerStep: 8, generationsPerPrompt: 8, maxNewTokens: 4}
  optimizer: {learningRate: 1.0e-5}
  validation: {everySteps: 4}
  stop: {metric: accuracy, threshold: 0.8}
  checkpoint: {keepBest: 0}
  maxSteps: 60
  trainer: {gpus: 0}
  generation: {engine: transformers, gpus: 0}
