# A game of three turns that a 135M model learns on two CPU cores, in a few minutes.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: doors
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: float32
  data:
    systemPrompt: Answer with one word.
    train:
      seeds: {count: 10000}
    validation:
      - name: held-out
        seeds: {first: 10000, count: 64}
  environment: {gym: "doors:Doors", configMap: doors, maxTurns: 3}
  grpo: {promptsPerStep: 8, generationsPerPrompt: 8, maxNewTokens: 3}
  optimizer: {learningRate: 1.0e-5}
  validation: {everySteps: 4}
  stop: {metric: accuracy, threshold: 0.8}
  checkpoint: {keepBest: 0}
  maxSteps: 60
  trainer: {gpus: 0}
  generation: {engine: transformers, gpus: 0}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: doors
data:
  doors.py: |
    import random
    import re

    COLOURS = ["red", "blue", "green", "white", "black", "yellow"]
    ROOMS = 3


    class Doors:
        """Each room has a safe door and a trap. The first colour in a reply is the door that is taken."""

        def reset(self, seed):
            self.random = random.Random(seed)
            self.rooms_left = ROOMS
            return self.enter()

        def enter(self):
            self.safe, trap = self.random.sample(COLOURS, 2)
            signs = [f"The {self.safe} door is safe.", f"The {trap} door is a trap."]
            self.random.shuffle(signs)
            return " ".join([*signs, "Which colour do you take?"])

        def step(self, reply):
            taken = re.search("|".join(COLOURS), reply.lower())
            if not taken or taken[0] != self.safe:
                return "You fall.", 0, True
            self.rooms_left -= 1
            if not self.rooms_left:
                return "You are out.", 1 / ROOMS, True
            return self.enter(), 1 / ROOMS, False
