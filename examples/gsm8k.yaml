# Grade-school mathematics on two GPUs: one trains, and one generates a step ahead.
# The data is OpenAI's GSM8K (MIT licence). This example has not been run on a GPU yet.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: gsm8k}
spec:
  model: {name: Qwen/Qwen2.5-1.5B-Instruct}
  data:
    systemPrompt: Reason step by step, and put the final answer in \boxed{}.
    maxPromptTokens: 512
    train: {uri: "hf://datasets/openai/gsm8k/main/train-*.parquet"}
    validation: [{name: test, uri: "hf://datasets/openai/gsm8k/main/test-*.parquet"}]
  grpo: {promptsPerStep: 64, generationsPerPrompt: 8, maxNewTokens: 512, maxStaleness: 1}
  rewards: [{math: {}}]
  stop: {metric: accuracy, threshold: 0.75, confidence: 0.95}
  budget: {gpuHours: 20}
  maxSteps: 500
