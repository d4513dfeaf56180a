# A model with a shell solves Harbor tasks, and each task's own tests give the reward. See docs/sandboxes.md.
# On a cluster, copy the tasks to a bucket, and give its address as environment.harbor.
# To try it without a cluster: rljob check examples/sandboxes/harbor.yaml
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: terminal
spec:
  model:
    name: Qwen/Qwen2.5-1.5B-Instruct
    lora: {}
  environment: {harbor: tasks, maxTurns: 6, maxTokens: 2048}
  sandbox: {concurrency: 16}
  grpo: {promptsPerStep: 2, generationsPerPrompt: 8, maxNewTokens: 200}
  maxSteps: 20
