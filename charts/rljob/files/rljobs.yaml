# Made from crds/rljob_api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rljobs.rljob.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: rljob.dev
  scope: Namespaced
  names:
    kind: RLJob
    plural: rljobs
    singular: rljob
    shortNames:
    - rlj
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.generation.replicas
        statusReplicasPath: .status.generationReplicas
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Step
      type: integer
      jsonPath: .status.step
    - name: Metric
      type: string
      jsonPath: .spec.stop.metric
    - name: Value
      type: number
      jsonPath: .status.validation.value
    - name: Threshold
      type: number
      jsonPath: .spec.stop.threshold
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Running")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: GPU-Seconds
      type: integer
      jsonPath: .status.gpuSeconds
      priority: 1
    - name: GPU-Hours
      type: number
      jsonPath: .status.gpuHours
      priority: 1
    - name: Budget
      type: number
      jsonPath: .spec.budget.gpuHours
      priority: 1
    - name: Idle
      type: number
      jsonPath: .status.idleShare
      priority: 1
    schema:
      openAPIV3Schema:
        description: Reinforcement-learning post-training of a language model, until validation reaches a threshold.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What to train, on what, and until when.
            properties:
              model:
                description: The pretrained model to start from.
                properties:
                  name:
                    description: A name on the Hugging Face hub, a folder, or an s3:// folder. A folder may hold a LoRA adapter.
                    maxLength: 2048
                    minLength: 1
                    type: string
                  fromJob:
                    maxLength: 253
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                    description: 'In place of name: an RLJob of this namespace. This job waits for it, then starts from its best model.'
                  revision:
                    maxLength: 2048
                    minLength: 1
                    type: string
                    description: A branch, tag or commit on the hub.
                  dtype:
                    default: auto
                    description: Precision of the arithmetic; auto is what the hardware is fast at. Trained weights stay in float32.
                    enum:
                    - auto
                    - float32
                    - bfloat16
                    type: string
                    maxLength: 8
                  chatTemplate:
                    maxLength: 65536
                    minLength: 1
                    type: string
                    description: A Jinja chat template that replaces the tokenizer's.
                  chatTemplateKwargs:
                    type: object
                    description: 'Variables for the chat template, such as enable_thinking: false.'
                    x-kubernetes-preserve-unknown-fields: true
                  trustRemoteCode:
                    default: false
                    description: Run the Python code in the model's repository.
                    type: boolean
                  lora:
                    description: Train low-rank adapters and leave the model's own weights frozen.
                    properties:
                      rank:
                        default: 16
                        description: Rank of each adapter.
                        maximum: 512
                        minimum: 1
                        type: integer
                      alpha:
                        default: 32
                        description: An adapter's output is scaled by alpha / rank.
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      targets:
                        items:
                          maxLength: 2048
                          minLength: 1
                          type: string
                        maxItems: 64
                        minItems: 1
                        type: array
                        description: Names of the linear layers to adapt, such as q_proj. By default all but the output head.
                    type: object
                type: object
                x-kubernetes-validations:
                - message: set exactly one of name, fromJob
                  rule: has(self.name) != has(self.fromJob)
              data:
                description: The training and validation data, and how a row becomes a prompt.
                properties:
                  train:
                    description: A data set in JSONL, JSON, CSV, TSV or Parquet.
                    properties:
                      uri:
                        maxLength: 2048
                        minLength: 1
                        type: string
                        description: A path or glob, or an https://, s3:// or hf:// address.
                      configMap:
                        description: A file in a ConfigMap of the job's namespace.
                        properties:
                          name:
                            description: The ConfigMap.
                            maxLength: 253
                            pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                            type: string
                          key:
                            description: 'The key, which is read as a file name: train.csv.'
                            maxLength: 253
                            pattern: ^\.?[A-Za-z0-9_-][A-Za-z0-9_.-]*$
                            type: string
                        required:
                        - name
                        - key
                        type: object
                      seeds:
                        description: Rows whose only column is seed, for an environment that makes up its own tasks.
                        properties:
                          first:
                            default: 0
                            description: The first seed. Start a validation set past those that are trained on.
                            maximum: 2147483647
                            minimum: 0
                            type: integer
                          count:
                            description: Rows.
                            maximum: 1000000
                            minimum: 1
                            type: integer
                        required:
                        - count
                        type: object
                      columns:
                        description: The file's own names for its columns. Usual names are found without this.
                        properties:
                          prompt:
                            maxLength: 2048
                            minLength: 1
                            type: string
                            description: The column of prompts, as text or messages.
                          answer:
                            maxLength: 2048
                            minLength: 1
                            type: string
                            description: The column of right answers. A list holds answers that are all right.
                          system:
                            maxLength: 2048
                            minLength: 1
                            type: string
                            description: The column of each row's own system prompt. Only SFT reads it without being told.
                          tools:
                            maxLength: 2048
                            minLength: 1
                            type: string
                            description: The column of tool schemas, for the chat template. Unset, every algorithm but GRPO reads a column named tools.
                          completion:
                            maxLength: 2048
                            minLength: 1
                            type: string
                            description: The column of replies that SFT learns, as text or messages.
                          chosen:
                            maxLength: 2048
                            minLength: 1
                            type: string
                            description: The column of preferred replies.
                          rejected:
                            maxLength: 2048
                            minLength: 1
                            type: string
                            description: The column of the other replies.
                        type: object
                        default: {}
                      limit:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: Read only this many rows.
                      systemPrompt:
                        maxLength: 65536
                        minLength: 1
                        type: string
                        description: In place of data.systemPrompt, for this set.
                      promptTemplate:
                        maxLength: 65536
                        minLength: 1
                        type: string
                        description: In place of data.promptTemplate, for this set.
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of uri, configMap, seeds
                      rule: '(has(self.uri) ? 1 : 0) + (has(self.configMap) ? 1 : 0) + (has(self.seeds) ? 1 : 0) == 1'
                  mixture:
                    items:
                      description: One of several training sets.
                      properties:
                        uri:
                          maxLength: 2048
                          minLength: 1
                          type: string
                          description: A path or glob, or an https://, s3:// or hf:// address.
                        configMap:
                          description: A file in a ConfigMap of the job's namespace.
                          properties:
                            name:
                              description: The ConfigMap.
                              maxLength: 253
                              pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              type: string
                            key:
                              description: 'The key, which is read as a file name: train.csv.'
                              maxLength: 253
                              pattern: ^\.?[A-Za-z0-9_-][A-Za-z0-9_.-]*$
                              type: string
                          required:
                          - name
                          - key
                          type: object
                        seeds:
                          description: Rows whose only column is seed, for an environment that makes up its own tasks.
                          properties:
                            first:
                              description: The first seed. Start a validation set past those that are trained on.
                              maximum: 2147483647
                              minimum: 0
                              type: integer
                            count:
                              description: Rows.
                              maximum: 1000000
                              minimum: 1
                              type: integer
                          required:
                          - count
                          type: object
                        columns:
                          description: The file's own names for its columns. Usual names are found without this.
                          properties:
                            prompt:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of prompts, as text or messages.
                            answer:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of right answers. A list holds answers that are all right.
                            system:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of each row's own system prompt. Only SFT reads it without being told.
                            tools:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of tool schemas, for the chat template. Unset, every algorithm but GRPO reads a column named tools.
                            completion:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of replies that SFT learns, as text or messages.
                            chosen:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of preferred replies.
                            rejected:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of the other replies.
                          type: object
                        limit:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: Read only this many rows.
                        systemPrompt:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: In place of data.systemPrompt, for this set.
                        promptTemplate:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: In place of data.promptTemplate, for this set.
                        name:
                          description: The set's name in metrics and in a reward's datasets. A validation set may have the same.
                          maxLength: 40
                          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                          type: string
                        weight:
                          description: Its share of the prompts is its weight over the sum of all, whatever the sizes of the sets. By default 1.
                          exclusiveMinimum: true
                          type: number
                          minimum: 0
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of uri, configMap, seeds
                        rule: '(has(self.uri) ? 1 : 0) + (has(self.configMap) ? 1 : 0) + (has(self.seeds) ? 1 : 0) == 1'
                    maxItems: 16
                    minItems: 1
                    type: array
                    description: Several training sets, in place of train.
                  validation:
                    default: []
                    description: Sets that are measured and never trained on.
                    items:
                      description: A validation or test set.
                      properties:
                        uri:
                          maxLength: 2048
                          minLength: 1
                          type: string
                          description: A path or glob, or an https://, s3:// or hf:// address.
                        configMap:
                          description: A file in a ConfigMap of the job's namespace.
                          properties:
                            name:
                              description: The ConfigMap.
                              maxLength: 253
                              pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              type: string
                            key:
                              description: 'The key, which is read as a file name: train.csv.'
                              maxLength: 253
                              pattern: ^\.?[A-Za-z0-9_-][A-Za-z0-9_.-]*$
                              type: string
                          required:
                          - name
                          - key
                          type: object
                        seeds:
                          description: Rows whose only column is seed, for an environment that makes up its own tasks.
                          properties:
                            first:
                              description: The first seed. Start a validation set past those that are trained on.
                              maximum: 2147483647
                              minimum: 0
                              type: integer
                            count:
                              description: Rows.
                              maximum: 1000000
                              minimum: 1
                              type: integer
                          required:
                          - count
                          type: object
                        columns:
                          description: The file's own names for its columns. Usual names are found without this.
                          properties:
                            prompt:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of prompts, as text or messages.
                            answer:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of right answers. A list holds answers that are all right.
                            system:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of each row's own system prompt. Only SFT reads it without being told.
                            tools:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of tool schemas, for the chat template. Unset, every algorithm but GRPO reads a column named tools.
                            completion:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of replies that SFT learns, as text or messages.
                            chosen:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of preferred replies.
                            rejected:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of the other replies.
                          type: object
                        limit:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: Read only this many rows.
                        systemPrompt:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: In place of data.systemPrompt, for this set.
                        promptTemplate:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: In place of data.promptTemplate, for this set.
                        name:
                          description: The set's name in metrics and in stop.dataset.
                          maxLength: 40
                          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                          type: string
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of uri, configMap, seeds
                        rule: '(has(self.uri) ? 1 : 0) + (has(self.configMap) ? 1 : 0) + (has(self.seeds) ? 1 : 0) == 1'
                    maxItems: 8
                    type: array
                  test:
                    default: []
                    description: Sets that are measured once, on the model of the last step, and decide nothing.
                    items:
                      description: A validation or test set.
                      properties:
                        uri:
                          maxLength: 2048
                          minLength: 1
                          type: string
                          description: A path or glob, or an https://, s3:// or hf:// address.
                        configMap:
                          description: A file in a ConfigMap of the job's namespace.
                          properties:
                            name:
                              description: The ConfigMap.
                              maxLength: 253
                              pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              type: string
                            key:
                              description: 'The key, which is read as a file name: train.csv.'
                              maxLength: 253
                              pattern: ^\.?[A-Za-z0-9_-][A-Za-z0-9_.-]*$
                              type: string
                          required:
                          - name
                          - key
                          type: object
                        seeds:
                          description: Rows whose only column is seed, for an environment that makes up its own tasks.
                          properties:
                            first:
                              description: The first seed. Start a validation set past those that are trained on.
                              maximum: 2147483647
                              minimum: 0
                              type: integer
                            count:
                              description: Rows.
                              maximum: 1000000
                              minimum: 1
                              type: integer
                          required:
                          - count
                          type: object
                        columns:
                          description: The file's own names for its columns. Usual names are found without this.
                          properties:
                            prompt:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of prompts, as text or messages.
                            answer:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of right answers. A list holds answers that are all right.
                            system:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of each row's own system prompt. Only SFT reads it without being told.
                            tools:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of tool schemas, for the chat template. Unset, every algorithm but GRPO reads a column named tools.
                            completion:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of replies that SFT learns, as text or messages.
                            chosen:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of preferred replies.
                            rejected:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: The column of the other replies.
                          type: object
                        limit:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: Read only this many rows.
                        systemPrompt:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: In place of data.systemPrompt, for this set.
                        promptTemplate:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: In place of data.promptTemplate, for this set.
                        name:
                          description: The set's name in metrics and in stop.dataset.
                          maxLength: 40
                          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                          type: string
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of uri, configMap, seeds
                        rule: '(has(self.uri) ? 1 : 0) + (has(self.configMap) ? 1 : 0) + (has(self.seeds) ? 1 : 0) == 1'
                    maxItems: 8
                    type: array
                  systemPrompt:
                    maxLength: 65536
                    minLength: 1
                    type: string
                    description: A system message for every prompt that has none.
                  promptTemplate:
                    maxLength: 65536
                    minLength: 1
                    type: string
                    description: The user message. {column} is replaced by the row's value, and nothing else is evaluated.
                  maxPromptTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Longer prompts are skipped and counted. Unset, a prompt that the model has no room for is an error.
                  shuffle:
                    default: true
                    description: Go through the training rows in a new order each epoch.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - message: each validation set needs its own name
                  rule: self.validation.all(a, self.validation.exists_one(b, a.name == b.name))
                - message: each test set needs its own name
                  rule: self.test.all(a, self.test.exists_one(b, a.name == b.name))
                - message: each set of the mixture needs its own name
                  rule: '!has(self.mixture) || self.mixture.all(a, self.mixture.exists_one(b, a.name == b.name))'
                - message: set train or mixture, not both
                  rule: '!has(self.train) || !has(self.mixture)'
              grpo:
                description: Train a policy with GRPO.
                properties:
                  promptsPerStep:
                    default: 32
                    description: Data rows in a step.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  generationsPerPrompt:
                    default: 8
                    description: Completions of each row. They are compared with each other, so there must be two or more.
                    maximum: 1024
                    minimum: 2
                    type: integer
                  maxNewTokens:
                    default: 512
                    description: The longest completion.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  stopStrings:
                    items:
                      maxLength: 256
                      minLength: 1
                      type: string
                    maxItems: 16
                    type: array
                    description: A completion also ends with the token that completes one of these. The string stays in it.
                  temperature:
                    default: 1
                    description: Sampling temperature.
                    maximum: 2
                    minimum: 0.01
                    type: number
                  topP:
                    default: 1
                    description: Sample only from the likeliest tokens that make up this probability.
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    minimum: 0
                  updatesPerStep:
                    default: 1
                    description: A step's completions are split into this many optimizer updates.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxStaleness:
                    default: 0
                    description: How many steps generation may run ahead of training. 0 is synchronous.
                    maximum: 64
                    minimum: 0
                    type: integer
                  dynamicSampling:
                    description: Replace groups whose rewards are all equal, since they teach nothing.
                    properties:
                      maxRounds:
                        default: 8
                        description: A step samples at most this many times promptsPerStep groups, then trains on what it has.
                        maximum: 1000
                        minimum: 2
                        type: integer
                    type: object
                  overlong:
                    description: What happens to completions that come near maxNewTokens or are cut off there.
                    properties:
                      bufferTokens:
                        default: 0
                        description: The penalty grows linearly over this many tokens before maxNewTokens.
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                      penalty:
                        default: 1
                        description: Taken from the reward of a completion of maxNewTokens, when bufferTokens is above 0.
                        minimum: 0
                        type: number
                      filter:
                        default: false
                        description: Leave completions that were cut off out of the loss.
                        type: boolean
                    type: object
                    default:
                      bufferTokens: 0
                      penalty: 1
                      filter: false
                  advantage:
                    description: How a group's rewards become advantages.
                    properties:
                      leaveOneOut:
                        default: false
                        description: The baseline is the mean of the group's other samples, not of all.
                        type: boolean
                      normalize:
                        default: true
                        description: Divide by the group's standard deviation.
                        type: boolean
                    type: object
                    default:
                      leaveOneOut: false
                      normalize: true
                  loss:
                    description: The policy loss.
                    properties:
                      objective:
                        default: ppo
                        description: ppo clips the update; cispo clips only the weight of each token.
                        enum:
                        - ppo
                        - cispo
                        type: string
                        maxLength: 5
                      ratioLevel:
                        default: token
                        description: 'sequence is GSPO: one probability ratio for a whole completion.'
                        enum:
                        - token
                        - sequence
                        type: string
                        maxLength: 8
                      clipLow:
                        default: 0.2
                        description: The ratio is clipped below at 1 - clipLow.
                        maximum: 1
                        minimum: 0
                        type: number
                      clipHigh:
                        default: 0.2
                        description: The ratio is clipped above at 1 + clipHigh.
                        minimum: 0
                        type: number
                      dualClip:
                        exclusiveMinimum: true
                        type: number
                        description: Bounds the loss of a token with a negative advantage at this multiple of it.
                        minimum: 1
                      importanceSampling:
                        enum:
                        - none
                        - full
                        - truncate
                        - mask
                        type: string
                        description: Corrects for the engine's distribution. By default truncate when maxStaleness > 0, else none.
                        maxLength: 8
                      importanceMin:
                        minimum: 0
                        type: number
                        description: Under mask, a token with a smaller weight is left out. By default 0.5.
                      importanceMax:
                        exclusiveMinimum: true
                        type: number
                        description: The largest importance weight under truncate and mask. By default 2.
                        minimum: 0
                      klCoefficient:
                        default: 0
                        description: Weight of the KL penalty against the starting model. At 0 no reference model is loaded.
                        minimum: 0
                        type: number
                      klEstimator:
                        default: k3
                        description: The estimator of KL divergence.
                        enum:
                        - k1
                        - k2
                        - k3
                        type: string
                        maxLength: 2
                      normalize:
                        default: token
                        description: Whether every token or every completion weighs the same.
                        enum:
                        - token
                        - sequence
                        type: string
                        maxLength: 8
                    type: object
                    x-kubernetes-validations:
                    - message: 'cispo takes neither dualClip nor ratioLevel: sequence'
                      rule: self.objective != 'cispo' || (!has(self.dualClip) && self.ratioLevel == 'token')
                    - message: 'importanceMin needs importanceSampling: mask'
                      rule: "!has(self.importanceMin) || (has(self.importanceSampling) && self.importanceSampling == 'mask')"
                    - message: 'importanceMax needs importanceSampling: truncate or mask'
                      rule: "!has(self.importanceMax) || (has(self.importanceSampling) && self.importanceSampling in ['truncate', 'mask'])"
                    - message: importanceMin must be below importanceMax
                      rule: "!has(self.importanceSampling) || self.importanceSampling != 'mask' || (has(self.importanceMin) ? self.importanceMin : 0.5) < (has(self.importanceMax) ? self.importanceMax : 2.0)"
                    default:
                      objective: ppo
                      ratioLevel: token
                      clipLow: 0.2
                      clipHigh: 0.2
                      klCoefficient: 0
                      klEstimator: k3
                      normalize: token
                  teacher:
                    description: On-policy distillation from a model with the same vocabulary. With the transformers engine it has no pods.
                    properties:
                      name:
                        maxLength: 2048
                        minLength: 1
                        type: string
                        description: A name on the hub, a folder, or an s3:// folder.
                      fromJob:
                        maxLength: 253
                        pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                        type: string
                        description: An RLJob of this namespace that trains one. This job waits for it, then uses its best checkpoint.
                      revision:
                        maxLength: 2048
                        minLength: 1
                        type: string
                        description: A branch, tag or commit on the hub.
                      trustRemoteCode:
                        default: false
                        description: Run the Python code in this model's repository.
                        type: boolean
                      weight:
                        default: 1
                        description: Each token's advantage gains this times the teacher's log-probability less the sampler's.
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      replicas:
                        default: 1
                        description: vLLM pods that serve it.
                        maximum: 1000
                        minimum: 1
                        type: integer
                      gpus:
                        default: 1
                        description: GPUs of each, used with tensor parallelism. 0 is the CPU.
                        maximum: 72
                        minimum: 0
                        type: integer
                      args:
                        default: []
                        description: More arguments for vllm serve.
                        items:
                          maxLength: 2048
                          minLength: 1
                          type: string
                        maxItems: 128
                        type: array
                      template:
                        type: object
                        description: A partial pod template, merged into those pods. The container is named teacher.
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of name, fromJob
                      rule: '(has(self.name) ? 1 : 0) + (has(self.fromJob) ? 1 : 0) == 1'
                type: object
                x-kubernetes-validations:
                - message: updatesPerStep cannot exceed promptsPerStep times generationsPerPrompt
                  rule: self.updatesPerStep <= self.promptsPerStep * self.generationsPerPrompt
                - message: overlong.bufferTokens cannot exceed maxNewTokens
                  rule: self.overlong.bufferTokens <= self.maxNewTokens
              rewardModel:
                description: Train a Bradley-Terry reward model on preference pairs.
                properties:
                  pairsPerStep:
                    default: 32
                    description: Pairs in a step.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxTokens:
                    default: 2048
                    description: A longer conversation is cut here and counted. A pair that becomes equal is skipped and counted.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                type: object
              sft:
                description: Supervised fine-tuning on the assistant's turns. With rewards, a validation also generates answers.
                properties:
                  samplesPerStep:
                    default: 32
                    description: Data rows in a step.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxTokens:
                    default: 4096
                    description: A longer conversation is cut here and counted. One with nothing left to learn is skipped and counted.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxNewTokens:
                    default: 512
                    description: The longest answer of a validation that generates.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                type: object
              dpo:
                description: Direct preference optimization, against the model that the job starts from.
                properties:
                  pairsPerStep:
                    default: 32
                    description: Pairs in a step.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxTokens:
                    default: 2048
                    description: A longer conversation is cut here and counted. A pair that becomes equal is skipped and counted.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  beta:
                    default: 0.1
                    description: The higher, the nearer the model stays to its start.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  loss:
                    default: sigmoid
                    description: ipo pulls the margin of a mean token to 1 / (2 beta), and no further.
                    enum:
                    - sigmoid
                    - ipo
                    type: string
                    maxLength: 7
                  sftWeight:
                    default: 0
                    description: Adds this times the SFT loss of the chosen replies.
                    minimum: 0
                    type: number
                type: object
              rewards:
                default: []
                description: The terms of a policy's reward, which are summed.
                items:
                  description: One term of the reward.
                  properties:
                    name:
                      maxLength: 40
                      pattern: ^[A-Za-z][A-Za-z0-9_-]*$
                      type: string
                      description: The name in metrics, such as reward_NAME. By default the kind.
                    weight:
                      description: The term's factor in the sum. By default 1.
                      type: number
                    correct:
                      type: boolean
                      description: A sample counts in accuracy when all terms that have true here give 1 or more. One with false never decides.
                    extract:
                      maxLength: 2048
                      minLength: 1
                      type: string
                      description: A regular expression. The first group of its last match is graded, and without a match the term is 0.
                    datasets:
                      items:
                        maxLength: 40
                        pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                        type: string
                      maxItems: 24
                      minItems: 1
                      type: array
                      description: The training and validation sets that the term applies to. By default all. data.train is named train.
                    math:
                      description: 1 when the completion's last answer is mathematically equal to the row's.
                      properties:
                        timeoutSeconds:
                          description: A completion that takes longer to check scores 0 and is counted. By default 5.
                          exclusiveMinimum: true
                          maximum: 3600
                          type: number
                          minimum: 0
                      type: object
                    exactMatch:
                      description: 1 when the completion is the answer, apart from letter case, spaces, quotes and a sentence's punctuation.
                      properties: {}
                      type: object
                    regex:
                      description: 1 when the pattern is found in the completion.
                      properties:
                        pattern:
                          description: A Python regular expression, in which a dot also matches a line break.
                          maxLength: 2048
                          minLength: 1
                          type: string
                      required:
                      - pattern
                      type: object
                    model:
                      description: 'The score of a reward model: a sequence classifier with one output.'
                      properties:
                        name:
                          maxLength: 2048
                          minLength: 1
                          type: string
                          description: A name on the hub, a folder, or an s3:// folder.
                        fromJob:
                          maxLength: 253
                          pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          type: string
                          description: An RLJob of this namespace that trains one. This job waits for it, then uses its best checkpoint.
                        revision:
                          maxLength: 2048
                          minLength: 1
                          type: string
                          description: A branch, tag or commit on the hub.
                        trustRemoteCode:
                          description: Run the Python code in this model's repository.
                          type: boolean
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of name, fromJob
                        rule: '(has(self.name) ? 1 : 0) + (has(self.fromJob) ? 1 : 0) == 1'
                    python:
                      description: A function with TRL's or verl's reward signature, sync or async.
                      properties:
                        function:
                          description: module:function, or module.function.
                          maxLength: 253
                          pattern: ^[A-Za-z_][A-Za-z0-9_.]*[.:][A-Za-z_][A-Za-z0-9_]*$
                          type: string
                        configMap:
                          maxLength: 253
                          pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          type: string
                          description: A ConfigMap whose keys are Python files. Unset, the module comes from the image.
                        kwargs:
                          type: object
                          description: Keywords that every call is given.
                          x-kubernetes-preserve-unknown-fields: true
                        env:
                          items:
                            maxLength: 253
                            pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                            type: string
                          maxItems: 64
                          type: array
                          description: The variables with secrets that the function may read. It gets no other variable that looks like a secret.
                        timeoutSeconds:
                          description: A call, which scores one group, fails if it takes longer. errorPolicy says what happens then. By default 120.
                          exclusiveMinimum: true
                          maximum: 86400
                          type: number
                          minimum: 0
                        concurrency:
                          maximum: 4096
                          minimum: 1
                          type: integer
                          description: Calls in flight. By default 64 in one process if the function is async, and else up to 8, one a process.
                      required:
                      - function
                      type: object
                    judge:
                      description: A language model's verdict on each completion, divided by maxScore.
                      properties:
                        apiKeyEnv:
                          maxLength: 253
                          pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                          type: string
                          description: The variable that holds a bearer token. Set it from a Secret, in trainer.template.
                        concurrency:
                          description: Calls in flight. By default 64.
                          maximum: 4096
                          minimum: 1
                          type: integer
                        timeoutSeconds:
                          description: A request fails if it takes longer. A call also waits this long, at most, for a busy server. By default 120.
                          exclusiveMinimum: true
                          maximum: 86400
                          type: number
                          minimum: 0
                        url:
                          description: The base of an OpenAI-compatible API, such as https://example.com/v1.
                          maxLength: 2048
                          pattern: ^https?://[^/ ]
                          type: string
                        model:
                          description: The model's name there.
                          maxLength: 2048
                          minLength: 1
                          type: string
                        prompt:
                          description: What the judge is asked. {completion}, {prompt}, {answer} and any {column} are replaced.
                          maxLength: 65536
                          minLength: 1
                          type: string
                        maxScore:
                          description: The top of the scale that the prompt asks for. By default 1.
                          exclusiveMinimum: true
                          type: number
                          minimum: 0
                        parameters:
                          type: object
                          description: More fields for the request, such as max_tokens. temperature is 0 unless it is set here.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - url
                      - model
                      - prompt
                      type: object
                      x-kubernetes-validations:
                      - message: prompt must have {completion}, or the judge would not see what it grades
                        rule: self.prompt.contains('{completion}')
                    http:
                      description: The scores that a server gives a group.
                      properties:
                        apiKeyEnv:
                          maxLength: 253
                          pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                          type: string
                          description: The variable that holds a bearer token. Set it from a Secret, in trainer.template.
                        concurrency:
                          description: Calls in flight. By default 64.
                          maximum: 4096
                          minimum: 1
                          type: integer
                        timeoutSeconds:
                          description: A request fails if it takes longer. A call also waits this long, at most, for a busy server. By default 120.
                          exclusiveMinimum: true
                          maximum: 86400
                          type: number
                          minimum: 0
                        url:
                          description: It is sent a POST of a Python function's keywords as JSON, and answers with a list of scores.
                          maxLength: 2048
                          pattern: ^https?://[^/ ]
                          type: string
                      required:
                      - url
                      type: object
                  type: object
                  x-kubernetes-validations:
                  - message: set exactly one of math, exactMatch, regex, model, python, judge, http
                    rule: '(has(self.math) ? 1 : 0) + (has(self.exactMatch) ? 1 : 0) + (has(self.regex) ? 1 : 0) + (has(self.model) ? 1 : 0) + (has(self.python) ? 1 : 0) + (has(self.judge) ? 1 : 0) + (has(self.http) ? 1 : 0) == 1'
                maxItems: 16
                type: array
              environment:
                description: What the policy acts in, over many turns. Python names are module:name.
                properties:
                  tools:
                    items:
                      maxLength: 253
                      pattern: ^[A-Za-z_][A-Za-z0-9_.]*[.:][A-Za-z_][A-Za-z0-9_]*$
                      type: string
                    maxItems: 64
                    minItems: 1
                    type: array
                    description: Functions that the model may call, with type hints and a Google-style docstring.
                  factory:
                    maxLength: 253
                    pattern: ^[A-Za-z_][A-Za-z0-9_.]*[.:][A-Za-z_][A-Za-z0-9_]*$
                    type: string
                    description: "TRL's environment_factory: reset(**row), public methods as tools, and an optional get_reward()."
                  gym:
                    maxLength: 253
                    pattern: ^[A-Za-z_][A-Za-z0-9_.]*[.:][A-Za-z_][A-Za-z0-9_]*$
                    type: string
                    description: A class with reset(**row) and step(reply), which returns an observation, a reward and whether it is done.
                  agent:
                    maxLength: 253
                    pattern: ^[A-Za-z_][A-Za-z0-9_.]*[.:][A-Za-z_][A-Za-z0-9_]*$
                    type: string
                    description: A function of base_url, api_key and the row, which calls that OpenAI-compatible API and returns a reward.
                  openEnv:
                    maxLength: 2048
                    pattern: ^wss?://[^/ ]
                    type: string
                    description: The ws:// address of an OpenEnv server.
                  configMap:
                    maxLength: 253
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                    description: A ConfigMap whose keys are Python files. Unset, modules come from the image.
                  env:
                    items:
                      maxLength: 253
                      pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                      type: string
                    maxItems: 64
                    type: array
                    description: The variables with secrets that the code may read. It gets no other variable that looks like a secret.
                  maxTurns:
                    default: 8
                    description: Replies of the model in an episode. grpo.maxNewTokens is for one of them.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  maxTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Tokens of a conversation, with its prompt and observations. By default 4096 more than maxTurns replies take.
                  timeoutSeconds:
                    default: 600
                    description: An episode fails when the environment has taken this long. Waiting for the model does not count.
                    exclusiveMinimum: true
                    maximum: 86400
                    type: number
                    minimum: 0
                  concurrency:
                    default: 256
                    description: Episodes in flight.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  replicas:
                    default: 0
                    description: Pods for the code, which have no GPU, no volume and no token. At 0 it runs in the first trainer pod.
                    maximum: 1000
                    minimum: 0
                    type: integer
                  template:
                    type: object
                    description: A partial pod template, merged into those pods. The container is named environment.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-validations:
                - message: set exactly one of tools, factory, gym, agent, openEnv
                  rule: '(has(self.tools) ? 1 : 0) + (has(self.factory) ? 1 : 0) + (has(self.gym) ? 1 : 0) + (has(self.agent) ? 1 : 0) + (has(self.openEnv) ? 1 : 0) == 1'
                - message: template is for the environment's own pods, so it needs replicas above 0
                  rule: '!has(self.template) || self.replicas > 0'
              errorPolicy:
                description: What happens when a reward call or an episode fails.
                properties:
                  retries:
                    default: 2
                    description: How often a failed reward call or episode is tried again, with the replies that were already sampled.
                    maximum: 100
                    minimum: 0
                    type: integer
                  reward:
                    default: 0
                    description: The reward of a reply on which your code fails at every try, unless its group has a lower one.
                    maximum: 1000000000.0
                    minimum: -1000000000.0
                    type: number
                  maxRate:
                    default: 0.1
                    description: The share of recent samples that an outage may cost. Above it, the attempt saves a checkpoint and ends.
                    maximum: 1
                    minimum: 0
                    type: number
                type: object
                default:
                  retries: 2
                  reward: 0
                  maxRate: 0.1
              optimizer:
                description: AdamW and its learning-rate schedule.
                properties:
                  learningRate:
                    default: 1.0e-06
                    description: The peak learning rate.
                    minimum: 0
                    type: number
                  weightDecay:
                    default: 0
                    description: Decoupled weight decay, for matrices only.
                    minimum: 0
                    type: number
                  warmupSteps:
                    default: 0
                    description: The rate rises linearly over this many steps.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  schedule:
                    default: constant
                    description: How the rate falls toward 0 at maxSteps.
                    enum:
                    - constant
                    - linear
                    - cosine
                    type: string
                    maxLength: 8
                  maxGradNorm:
                    default: 1
                    description: Gradients are clipped to this norm. 0 turns clipping off.
                    minimum: 0
                    type: number
                type: object
                default:
                  learningRate: 1.0e-06
                  weightDecay: 0
                  warmupSteps: 0
                  schedule: constant
                  maxGradNorm: 1
              validation:
                description: When and how the validation sets are measured. The last step always is.
                properties:
                  everySteps:
                    default: 10
                    description: Steps between validations.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  atStart:
                    default: true
                    description: Validate before any training, as step 0.
                    type: boolean
                  samplesPerPrompt:
                    default: 1
                    description: 'Completions of each row: the k of pass_at_k.'
                    maximum: 1024
                    minimum: 1
                    type: integer
                  temperature:
                    maximum: 2
                    minimum: 0
                    type: number
                    description: By default 0 for one sample, else grpo.temperature.
                  maxNewTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The longest completion. By default maxNewTokens of grpo or sft.
                type: object
                x-kubernetes-validations:
                - message: 'at temperature 0 all samples are the same: raise it, or set samplesPerPrompt to 1'
                  rule: self.samplesPerPrompt == 1 || !has(self.temperature) || self.temperature > 0.0
                default:
                  everySteps: 10
                  atStart: true
                  samplesPerPrompt: 1
              stop:
                description: End the job when validation reaches a threshold, or stops improving. May be edited while the job runs.
                properties:
                  metric:
                    maxLength: 47
                    pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                    type: string
                    description: The validation metric to watch, such as accuracy, or reward_NAME for one term.
                  threshold:
                    type: number
                    description: The value to reach. Reaching it exactly counts.
                  dataset:
                    maxLength: 40
                    pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                    type: string
                    description: The validation set to watch. By default the first.
                  direction:
                    enum:
                    - AtLeast
                    - AtMost
                    type: string
                    description: By default AtMost for loss, truncation_rate and teacher_kl, else AtLeast.
                    maxLength: 7
                  consecutive:
                    default: 1
                    description: This many validations in a row must pass.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  confidence:
                    exclusiveMaximum: true
                    minimum: 0.5
                    type: number
                    description: The metric's one-sided bound at this level, such as 0.95, must reach the threshold, and not just its value.
                    maximum: 1
                  patience:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: End with NoImprovement after this many validations in a row without a new best. It needs no threshold.
                  minDelta:
                    default: 0
                    description: For patience, a new best must beat the last by more than this.
                    minimum: 0
                    type: number
                  required:
                    default: false
                    description: A job that ends below the threshold is Failed, with ThresholdMissed. Its checkpoints are kept.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - message: required needs a metric and a threshold
                  rule: '!self.required || has(self.threshold)'
                - message: 'metric and threshold go together: set both or neither. With patience, metric may stand alone'
                  rule: 'has(self.threshold) ? has(self.metric) : !has(self.metric) || has(self.patience)'
                - message: confidence needs a metric and a threshold
                  rule: '!has(self.confidence) || has(self.threshold)'
                - message: minDelta needs patience
                  rule: self.minDelta == 0.0 || has(self.patience)
                - message: 'this metric runs from 0 to 1, and so must the threshold: write 0.75 for 75%'
                  rule: "!has(self.metric) || !has(self.threshold) || !(self.metric in ['accuracy', 'pass_at_k', 'truncation_rate', 'token_accuracy']) || (self.threshold >= 0.0 && self.threshold <= 1.0)"
                - message: this metric is never negative, so the threshold cannot be
                  rule: "!has(self.metric) || !has(self.threshold) || !(self.metric in ['loss', 'mean_tokens']) || self.threshold >= 0.0"
                - message: 'no number of rows can prove that a share is perfect: ease the threshold, or remove confidence'
                  rule: "!has(self.confidence) || !has(self.metric) || !has(self.threshold) || !(self.metric in ['accuracy', 'pass_at_k', 'truncation_rate', 'token_accuracy']) || self.threshold != ((has(self.direction) ? self.direction == 'AtMost' : self.metric in ['loss', 'truncation_rate', 'teacher_kl']) ? 0.0 : 1.0)"
              budget:
                description: The most that may be spent. May be edited while the job runs.
                properties:
                  gpuHours:
                    description: Over all roles and attempts. The job saves and ends within it, with BudgetExhausted.
                    exclusiveMinimum: true
                    maximum: 1000000000.0
                    type: number
                    minimum: 0
                required:
                - gpuHours
                type: object
              checkpoint:
                description: When checkpoints are written, and which are kept. The last step is always saved.
                properties:
                  everySteps:
                    default: 50
                    description: Steps between checkpoints.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  keepLast:
                    default: 2
                    description: How many of the newest are kept.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  keepBest:
                    default: 1
                    description: How many of the best validated steps are saved and kept as well.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                type: object
                default:
                  everySteps: 50
                  keepLast: 2
                  keepBest: 1
              resumeFrom:
                description: Go on from another run, with its optimizer state and its place in the data. That run is not changed.
                properties:
                  job:
                    maxLength: 253
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                    description: An RLJob of this namespace. This job waits until it has finished or is suspended.
                  path:
                    maxLength: 2048
                    minLength: 1
                    type: string
                    description: A run folder, or one of its checkpoints, relative to the root of this job's claim.
                type: object
                x-kubernetes-validations:
                - message: set exactly one of job, path
                  rule: '(has(self.job) ? 1 : 0) + (has(self.path) ? 1 : 0) == 1'
              export:
                description: Where the best model goes, with a model card, before the job is Complete. No GPU is held meanwhile.
                properties:
                  uri:
                    description: A folder, s3://BUCKET/FOLDER or hf://OWNER/NAME. In a cluster, a relative folder is on the job's claim.
                    maxLength: 2048
                    minLength: 1
                    type: string
                  dtype:
                    default: bfloat16
                    description: The precision of the shipped weights, for rljob fetch too. bfloat16 is rounded stochastically.
                    enum:
                    - bfloat16
                    - float32
                    type: string
                    maxLength: 8
                  template:
                    type: object
                    description: A partial pod template. The container is named export, and has the trainer's variables, volumes and account.
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - uri
                type: object
                x-kubernetes-validations:
                - message: uri must be a folder, s3://BUCKET/FOLDER or hf://OWNER/NAME
                  rule: "!self.uri.contains('://') || self.uri.matches('^(s3://[^/ @]+(/.*)?|hf://[^/ @]+/[^/ @]+/?)$')"
              logging:
                description: What is logged beside metrics.jsonl and Prometheus.
                properties:
                  samples:
                    default: 0
                    description: Completions written to samples.jsonl each step.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  wandb:
                    description: Also log to Weights & Biases. Give WANDB_API_KEY through trainer.template.
                    properties:
                      project:
                        default: rljob
                        description: The project.
                        maxLength: 2048
                        minLength: 1
                        type: string
                      entity:
                        maxLength: 2048
                        minLength: 1
                        type: string
                        description: The team or user.
                    type: object
                  tensorboard:
                    default: false
                    description: Also write TensorBoard events, in the run folder.
                    type: boolean
                type: object
                default:
                  samples: 0
                  tensorboard: false
              maxSteps:
                default: 1000
                description: The job ends here if the stop rule has not ended it. 0 only validates. May be edited while the job runs.
                maximum: 2147483647
                minimum: 0
                type: integer
              seed:
                default: 0
                description: Seeds the order of the data, new weights, and sampling by the embedded engine.
                maximum: 2147483647
                minimum: 0
                type: integer
              trainer:
                description: The trainer pods.
                properties:
                  replicas:
                    default: 1
                    description: Pods.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  gpus:
                    default: 1
                    description: GPUs, and so ranks, in each pod. 0 is one rank on the CPU.
                    maximum: 72
                    minimum: 0
                    type: integer
                  microBatchTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Tokens in a forward pass: it sets memory, not results. By default the most that fits a GPU; 512 on the CPU.'
                  activationCheckpointing:
                    default: false
                    description: Always recompute activations in the backward pass. When false, it comes on where memory needs it.
                    type: boolean
                  compile:
                    default: auto
                    description: Compile the layers and the output head with torch.compile. auto does so on GPUs.
                    enum:
                    - auto
                    - always
                    - never
                    type: string
                    maxLength: 6
                  stepTimeoutSeconds:
                    default: 3600
                    description: An attempt fails when a step, a validation, a checkpoint or a stage of the start takes longer.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  template:
                    type: object
                    description: A partial pod template, merged into the pod. The container is named trainer.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                default:
                  replicas: 1
                  gpus: 1
                  activationCheckpointing: false
                  compile: auto
                  stepTimeoutSeconds: 3600
              generation:
                description: The inference engine that samples the rollouts. A job without rewards or a teacher has no use for it.
                properties:
                  engine:
                    default: vllm
                    description: vllm runs as servers of its own; transformers runs inside the trainer.
                    enum:
                    - vllm
                    - transformers
                    type: string
                    maxLength: 12
                  replicas:
                    default: 1
                    description: vLLM pods, or with autoscale those to start from. May be edited while the job runs, as by kubectl scale.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  autoscale:
                    description: Add vLLM pods while the trainer waits for rollouts, and remove them while the buffer is full.
                    properties:
                      minReplicas:
                        default: 1
                        description: The fewest.
                        maximum: 1000
                        minimum: 1
                        type: integer
                      maxReplicas:
                        description: The most. Kueue is asked for the quota of this many.
                        maximum: 1000
                        minimum: 1
                        type: integer
                    required:
                    - maxReplicas
                    type: object
                    x-kubernetes-validations:
                    - message: minReplicas cannot be above maxReplicas
                      rule: self.minReplicas <= self.maxReplicas
                  gpus:
                    default: 1
                    description: GPUs of each vLLM server, used with tensor parallelism. 0 is the CPU, which needs an image with a CPU build.
                    maximum: 72
                    minimum: 0
                    type: integer
                  colocate:
                    default: false
                    description: Run vLLM in the trainer's pods, on their GPUs, asleep while they train. replicas and template go unused.
                    type: boolean
                  weightTransfer:
                    default: volume
                    description: 'How new weights reach vLLM pods: as files on the volume, or broadcast from GPU to GPU.'
                    enum:
                    - volume
                    - nccl
                    type: string
                    maxLength: 6
                  args:
                    default: []
                    description: More arguments for vllm serve.
                    items:
                      maxLength: 2048
                      minLength: 1
                      type: string
                    maxItems: 128
                    type: array
                  template:
                    type: object
                    description: A partial pod template, merged into the pod. The container is named generation.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                default:
                  engine: vllm
                  replicas: 1
                  gpus: 1
                  colocate: false
                  weightTransfer: volume
                  args: []
              storage:
                description: The volume for checkpoints. It outlives the job, unless deleteWithJob is set.
                properties:
                  claimName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                    description: An existing claim. Unset, the operator makes one.
                  size:
                    maxLength: 20
                    pattern: ^[1-9][0-9]*(\.[0-9]+)?[MGTP]i?$
                    type: string
                    description: The size of a new claim. By default 200Gi.
                  storageClassName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                    description: The class of a new claim.
                  accessMode:
                    enum:
                    - ReadWriteOnce
                    - ReadWriteMany
                    type: string
                    description: Of a new claim. ReadWriteOnce puts all pods on one node, and is the default for one pod of each kind.
                    maxLength: 13
                  deleteWithJob:
                    default: false
                    description: A new claim is deleted with the RLJob, checkpoints and all.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - message: claimName names an existing claim, so it takes neither size nor storageClassName
                  rule: '!has(self.claimName) || (!has(self.size) && !has(self.storageClassName))'
                - message: claimName names an existing claim, so it takes neither accessMode nor deleteWithJob
                  rule: '!has(self.claimName) || (!has(self.accessMode) && !self.deleteWithJob)'
                default:
                  deleteWithJob: false
              suspend:
                default: false
                description: Save a checkpoint and free every pod until this is false again.
                type: boolean
              suspendAtStep:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: Validate, save and free every pod at this step, until this is raised or removed.
              backoffLimit:
                default: 6
                description: How many failed attempts are retried. Evictions and preemptions do not count.
                maximum: 2147483647
                minimum: 0
                type: integer
              activeDeadlineSeconds:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: The job fails this long after it started or was last resumed.
              ttlSecondsAfterFinished:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: The RLJob is deleted this long after it finished. Its checkpoints stay, unless storage.deleteWithJob is set.
            required:
            - model
            - data
            type: object
            x-kubernetes-validations:
            - message: set exactly one of grpo, rewardModel, sft, dpo
              rule: '(has(self.grpo) ? 1 : 0) + (has(self.rewardModel) ? 1 : 0) + (has(self.sft) ? 1 : 0) + (has(self.dpo) ? 1 : 0) == 1'
            - message: environment needs grpo
              rule: '!has(self.environment) || (has(self.grpo))'
            - message: 'rewards: grpo needs at least one, and rewardModel or dpo takes none. A teacher counts as one. So does an environment, unless it has only tools'
              rule: 'size(self.rewards) > 0 ? !(has(self.rewardModel) || has(self.dpo)) : !(has(self.grpo)) || (has(self.environment) && !has(self.environment.tools)) || (has(self.grpo) && has(self.grpo.teacher))'
            - message: no reward may be named environment, which is the name of the environment's own
              rule: "!has(self.environment) || self.rewards.all(r, !has(r.name) || r.name != 'environment')"
            - message: a reward's datasets must be names from data.mixture, validation or test, or train for data.train
              rule: self.rewards.all(r, !has(r.datasets) || r.datasets.all(name, (has(self.data.train) && name == 'train') || self.data.validation.exists(s, s.name == name) || self.data.test.exists(s, s.name == name) || (has(self.data.mixture) && self.data.mixture.exists(s, s.name == name))))
            - message: "each set needs a reward: add its name to a reward's datasets"
              rule: size(self.rewards) == 0 || (has(self.environment) && !has(self.environment.tools)) || (self.data.validation.all(s, self.rewards.exists(r, (!has(r.datasets) || s.name in r.datasets))) && self.data.test.all(s, self.rewards.exists(r, (!has(r.datasets) || s.name in r.datasets))) && (!has(self.data.mixture) || self.data.mixture.all(s, self.rewards.exists(r, (!has(r.datasets) || s.name in r.datasets)))) && (!has(self.data.train) || self.rewards.exists(r, (!has(r.datasets) || 'train' in r.datasets))))
            - message: data needs train or mixture, unless maxSteps is 0
              rule: self.maxSteps == 0 || has(self.data.train) || has(self.data.mixture)
            - message: 'a job with maxSteps: 0 only validates, so it needs a set in data.validation'
              rule: self.maxSteps > 0 || size(self.data.validation) > 0
            - message: 'a job with maxSteps: 0 saves no model, so it has none to export'
              rule: self.maxSteps > 0 || !has(self.export)
            - message: 'stop needs a validation set to measure: add one to data.validation'
              rule: '!has(self.stop) || (!has(self.stop.metric) && !has(self.stop.patience)) || size(self.data.validation) > 0'
            - message: stop.dataset must name one of data.validation
              messageExpression: "'stop.dataset must name one of data.validation: ' + self.data.validation[0].name + (size(self.data.validation) > 1 ? ', ' + self.data.validation[1].name : '') + (size(self.data.validation) > 2 ? ', ' + self.data.validation[2].name : '') + (size(self.data.validation) > 3 ? ', ' + self.data.validation[3].name : '') + (size(self.data.validation) > 4 ? ', ' + self.data.validation[4].name : '') + (size(self.data.validation) > 5 ? ', ' + self.data.validation[5].name : '') + (size(self.data.validation) > 6 ? ', ' + self.data.validation[6].name : '') + (size(self.data.validation) > 7 ? ', ' + self.data.validation[7].name : '')"
              rule: '!has(self.stop) || !has(self.stop.dataset) || self.data.validation.exists(v, v.name == self.stop.dataset)'
            - message: 'stop.metric: a GRPO job reports only accuracy, reward, pass_at_k, mean_tokens, truncation_rate and reward_NAME. With a teacher there is also teacher_kl'
              rule: "!has(self.stop) || !has(self.stop.metric) || size(self.data.validation) == 0 || !(has(self.grpo) && ((has(self.environment) && !has(self.environment.tools)) || self.rewards.exists(r, (!has(r.datasets) || (has(self.stop.dataset) ? self.stop.dataset : self.data.validation[0].name) in r.datasets) && (has(r.correct) ? r.correct : has(r.math) || has(r.exactMatch) || has(r.regex))))) || self.stop.metric in ['accuracy', 'reward', 'pass_at_k', 'mean_tokens', 'truncation_rate'] || self.stop.metric.startsWith('reward_') || ((has(self.grpo) && has(self.grpo.teacher)) && self.stop.metric == 'teacher_kl')"
            - message: 'stop.metric: a GRPO job reports only reward, mean_tokens, truncation_rate and reward_NAME, unless a reward of that set says what is correct: give one correct: true. With a teacher there is also teacher_kl'
              rule: "!has(self.stop) || !has(self.stop.metric) || size(self.data.validation) == 0 || !(has(self.grpo) && !((has(self.environment) && !has(self.environment.tools)) || self.rewards.exists(r, (!has(r.datasets) || (has(self.stop.dataset) ? self.stop.dataset : self.data.validation[0].name) in r.datasets) && (has(r.correct) ? r.correct : has(r.math) || has(r.exactMatch) || has(r.regex))))) || self.stop.metric in ['reward', 'mean_tokens', 'truncation_rate'] || self.stop.metric.startsWith('reward_') || ((has(self.grpo) && has(self.grpo.teacher)) && self.stop.metric == 'teacher_kl')"
            - message: 'stop.metric: a reward-model job reports only accuracy, loss, rewards_chosen_mean, rewards_rejected_mean'
              rule: "!has(self.stop) || !has(self.stop.metric) || size(self.data.validation) == 0 || !(has(self.rewardModel)) || self.stop.metric in ['accuracy', 'loss', 'rewards_chosen_mean', 'rewards_rejected_mean']"
            - message: 'stop.metric: an SFT job reports only accuracy, loss, token_accuracy, reward, pass_at_k, mean_tokens, truncation_rate and reward_NAME'
              rule: "!has(self.stop) || !has(self.stop.metric) || size(self.data.validation) == 0 || !(has(self.sft) && size(self.rewards) > 0 && ((has(self.environment) && !has(self.environment.tools)) || self.rewards.exists(r, (!has(r.datasets) || (has(self.stop.dataset) ? self.stop.dataset : self.data.validation[0].name) in r.datasets) && (has(r.correct) ? r.correct : has(r.math) || has(r.exactMatch) || has(r.regex))))) || self.stop.metric in ['accuracy', 'loss', 'token_accuracy', 'reward', 'pass_at_k', 'mean_tokens', 'truncation_rate'] || self.stop.metric.startsWith('reward_') || ((has(self.grpo) && has(self.grpo.teacher)) && self.stop.metric == 'teacher_kl')"
            - message: 'stop.metric: an SFT job reports only loss, token_accuracy, reward, mean_tokens, truncation_rate and reward_NAME, unless a reward of that set says what is correct: give one correct: true'
              rule: "!has(self.stop) || !has(self.stop.metric) || size(self.data.validation) == 0 || !(has(self.sft) && size(self.rewards) > 0 && !((has(self.environment) && !has(self.environment.tools)) || self.rewards.exists(r, (!has(r.datasets) || (has(self.stop.dataset) ? self.stop.dataset : self.data.validation[0].name) in r.datasets) && (has(r.correct) ? r.correct : has(r.math) || has(r.exactMatch) || has(r.regex))))) || self.stop.metric in ['loss', 'token_accuracy', 'reward', 'mean_tokens', 'truncation_rate'] || self.stop.metric.startsWith('reward_') || ((has(self.grpo) && has(self.grpo.teacher)) && self.stop.metric == 'teacher_kl')"
            - message: 'stop.metric: an SFT job reports only loss, token_accuracy, unless it has rewards'
              rule: "!has(self.stop) || !has(self.stop.metric) || size(self.data.validation) == 0 || !(has(self.sft) && size(self.rewards) == 0) || self.stop.metric in ['loss', 'token_accuracy']"
            - message: 'stop.metric: a DPO job reports only accuracy, loss, margin'
              rule: "!has(self.stop) || !has(self.stop.metric) || size(self.data.validation) == 0 || !(has(self.dpo)) || self.stop.metric in ['accuracy', 'loss', 'margin']"
            - message: 'stop.metric: in reward_NAME, NAME must be the name of exactly one reward, which applies to that set'
              rule: "!has(self.stop) || !has(self.stop.metric) || size(self.data.validation) == 0 || !self.stop.metric.startsWith('reward_') || ((has(self.environment) && !has(self.environment.tools)) && self.stop.metric == 'reward_environment') || (self.rewards.exists_one(r, self.stop.metric == 'reward_' + (has(r.name) ? r.name : has(r.math) ? 'math' : has(r.exactMatch) ? 'exactMatch' : has(r.regex) ? 'regex' : has(r.model) ? 'model' : has(r.python) ? 'python' : has(r.judge) ? 'judge' : has(r.http) ? 'http' : '')) && self.rewards.exists(r, self.stop.metric == 'reward_' + (has(r.name) ? r.name : has(r.math) ? 'math' : has(r.exactMatch) ? 'exactMatch' : has(r.regex) ? 'regex' : has(r.model) ? 'model' : has(r.python) ? 'python' : has(r.judge) ? 'judge' : has(r.http) ? 'http' : '') && (!has(r.datasets) || (has(self.stop.dataset) ? self.stop.dataset : self.data.validation[0].name) in r.datasets)))"
            - message: stop.consecutive is more than the validations that maxSteps and validation.everySteps allow
              rule: '!has(self.stop) || !has(self.stop.metric) || self.stop.consecutive == 1 || self.stop.consecutive <= (self.validation.atStart ? 1 : 0) + (self.maxSteps + self.validation.everySteps - 1) / self.validation.everySteps'
            - message: 'generation.weightTransfer: nccl needs the vllm engine, GPUs on both sides, and no LoRA'
              rule: self.generation.weightTransfer != 'nccl' || (self.generation.engine == 'vllm' && self.generation.gpus > 0 && self.trainer.gpus > 0 && !has(self.model.lora))
            - message: 'generation.colocate needs the vllm engine, and takes no weightTransfer: the GPUs are shared'
              rule: "!self.generation.colocate || (self.generation.engine == 'vllm' && self.generation.weightTransfer != 'nccl')"
            - message: 'generation.colocate: trainer.gpus must be a multiple of generation.gpus, the GPUs of one vLLM server'
              rule: '!self.generation.colocate || self.generation.gpus == 0 || self.trainer.gpus % self.generation.gpus == 0'
            - message: 'generation.autoscale needs vLLM in pods of its own, and an asynchronous job: set grpo.maxStaleness'
              rule: "!has(self.generation.autoscale) || (self.generation.engine == 'vllm' && !self.generation.colocate && has(self.grpo) && self.grpo.maxStaleness > 0)"
            - rule: has(self.model) == has(oldSelf.model) && (!has(self.model) || self.model == oldSelf.model)
              message: 'model cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, checkpoint, logging, errorPolicy can'
            - rule: has(self.data) == has(oldSelf.data) && (!has(self.data) || self.data == oldSelf.data)
              message: 'data cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, checkpoint, logging, errorPolicy can'
            - rule: has(self.grpo) == has(oldSelf.grpo) && (!has(self.grpo) || self.grpo == oldSelf.grpo)
              message: 'grpo cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, checkpoint, logging, errorPolicy can'
            - rule: has(self.rewardModel) == has(oldSelf.rewardModel) && (!has(self.rewardModel) || self.rewardModel == oldSelf.rewardModel)
              message: 'rewardModel cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, checkpoint, logging, errorPolicy can'
            - rule: has(self.sft) == has(oldSelf.sft) && (!has(self.sft) || self.sft == oldSelf.sft)
              message: 'sft cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, checkpoint, logging, errorPolicy can'
            - rule: has(self.dpo) == has(oldSelf.dpo) && (!has(self.dpo) || self.dpo == oldSelf.dpo)
              message: 'dpo cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, checkpoint, logging, errorPolicy can'
            - rule: has(self.rewards) == has(oldSelf.rewards) && (!has(self.rewards) || self.rewards == oldSelf.rewards)
              message: 'rewards cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, checkpoint, logging, errorPolicy can'
            - rule: has(self.environment) == has(oldSelf.environment) && (!has(self.environment) || self.environment == oldSelf.environment)
              message: 'environment cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, checkpoint, logging, errorPolicy can'
            - rule: has(self.optimizer) == has(oldSelf.optimizer) && (!has(self.optimizer) || self.optimizer == oldSelf.optimizer)
              message: 'optimizer cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, checkpoint, logging, errorPolicy can'
            - rule: has(self.validation) == has(oldSelf.validation) && (!has(self.validation) || self.validation == oldSelf.validation)
              message: 'validation cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, checkpoint, logging, errorPolicy can'
            - rule: has(self.resumeFrom) == has(oldSelf.resumeFrom) && (!has(self.resumeFrom) || self.resumeFrom == oldSelf.resumeFrom)
              message: 'resumeFrom cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, checkpoint, logging, errorPolicy can'
            - rule: has(self.seed) == has(oldSelf.seed) && (!has(self.seed) || self.seed == oldSelf.seed)
              message: 'seed cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, checkpoint, logging, errorPolicy can'
            - rule: has(self.storage) == has(oldSelf.storage) && (!has(self.storage) || self.storage == oldSelf.storage)
              message: 'storage cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, checkpoint, logging, errorPolicy can'
          status:
            description: What the job is doing, and what it has reached.
            properties:
              step:
                type: integer
                description: The last finished step.
              validation:
                description: The latest validation.
                properties:
                  step:
                    description: The step that was measured.
                    type: integer
                  value:
                    type: number
                    description: The value of the stop metric.
                  bound:
                    type: number
                    description: With stop.confidence, the bound on it that must reach the threshold.
                  metrics:
                    description: Each validation set's metrics.
                    type: object
                    additionalProperties:
                      type: object
                      additionalProperties:
                        type: number
                required:
                - step
                - metrics
                type: object
              test:
                type: object
                description: Each test set's metrics, for the model that ships.
                additionalProperties:
                  type: object
                  additionalProperties:
                    type: number
              best:
                description: 'The model that ships: the step that passed the threshold, or else the best saved step. That may be step 0.'
                properties:
                  step:
                    description: The step.
                    type: integer
                  value:
                    description: Its value.
                    type: number
                  checkpoint:
                    description: Its folder, relative to the run folder.
                    type: string
                  startValue:
                    type: number
                    description: The stop metric at step 0, if it was measured.
                  rows:
                    exclusiveMaximum: true
                    minimum: 0
                    type: integer
                    description: The distinct rows that its value was measured on.
                    maximum: 2147483648
                required:
                - step
                - value
                - checkpoint
                type: object
              checkpoint:
                type: string
                description: The newest checkpoint, relative to the run folder.
              metrics:
                type: object
                description: The last step's train, rollout and performance metrics, once an attempt has ended.
                additionalProperties:
                  type: object
                  additionalProperties:
                    type: number
              warnings:
                items:
                  type: string
                type: array
                description: What the trainer wants known, such as rows that it skipped.
              plan:
                description: How the trainer has sized itself for its model and GPUs, as `rljob plan` does.
                properties:
                  peakGiB:
                    description: The most memory that a rank expects to use.
                    type: number
                  microBatchTokens:
                    description: Tokens in a forward pass, at the start of the attempt.
                    type: integer
                  activationCheckpointing:
                    description: Whether activations are recomputed, at the start of the attempt.
                    type: boolean
                  hostMemoryGiB:
                    description: The host memory of a trainer pod. The pods of later attempts request it.
                    maximum: 1048576
                    minimum: 0
                    type: integer
                required:
                - peakGiB
                - microBatchTokens
                - activationCheckpointing
                - hostMemoryGiB
                type: object
              decidedBy:
                type: object
                description: For each validation set, the rewards that decide its accuracy.
                additionalProperties:
                  items:
                    type: string
                  type: array
              activity:
                description: How the attempt has spent its time since it began to train. Each figure only grows.
                properties:
                  steps:
                    default: 0
                    description: Steps that it has made.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  tokens:
                    default: 0
                    description: Tokens that it has trained on.
                    maximum: 1000000000000000.0
                    minimum: 0
                    type: number
                  seconds:
                    default: 0
                    description: All of its time.
                    maximum: 1000000000000000.0
                    minimum: 0
                    type: number
                  validatingSeconds:
                    default: 0
                    description: The time of its validations.
                    maximum: 1000000000000000.0
                    minimum: 0
                    type: number
                  waitingSeconds:
                    default: 0
                    description: The time that the trainer waited for rollouts.
                    maximum: 1000000000000000.0
                    minimum: 0
                    type: number
                  generatingSeconds:
                    default: 0
                    description: The time that some rollout was under way. For the rest, the buffer was full.
                    maximum: 1000000000000000.0
                    minimum: 0
                    type: number
                type: object
              phase:
                enum:
                - Pending
                - Starting
                - Running
                - Suspended
                - Complete
                - Failed
                type: string
                description: Pending, Starting, Running, Suspended, Complete or Failed.
                maxLength: 9
              conditions:
                items:
                  description: One fact about the job.
                  properties:
                    type:
                      description: Running, Suspended, Complete, Failed, Stalled or SharedStorage.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                      maxLength: 5
                    reason:
                      description: The cause, in one word.
                      type: string
                    message:
                      description: The cause, in a sentence.
                      type: string
                    lastTransitionTime:
                      description: When status last changed.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                  type: object
                type: array
                description: Standard conditions.
              completionTime:
                type: string
                description: When it became Complete or Failed.
              observedGeneration:
                type: integer
                description: The metadata.generation that this status answers.
              attempts:
                type: integer
                description: How many times the job's pods have been started.
              failures:
                type: integer
                description: The attempts that count against backoffLimit.
              releases:
                type: integer
                description: The attempts since the last step that gave their pods back for lack of room. Each doubles the wait.
              lastFailure:
                type: string
                description: Why the last attempt ended early.
              retryTime:
                type: string
                description: 'Set between attempts: the next one starts no earlier.'
              image:
                type: string
                description: The image of this attempt. An upgrade of the operator leaves it alone.
              modelParameters:
                type: integer
                description: The model's size, where the trainer's memory request depends on it. 0 if it could not be read.
              startedWith:
                description: What the newest attempt keeps, whatever is edited.
                properties:
                  spec:
                    description: The fields whose edits count from the next attempt, where they are not at their defaults.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  adopted:
                    default: false
                    description: An older operator started the attempt, so its trainer is sent no field that it may not know.
                    type: boolean
                required:
                - spec
                type: object
              runFolder:
                description: A folder on a volume.
                properties:
                  claimName:
                    description: The volume's claim.
                    type: string
                  path:
                    description: The folder, relative to the volume's root.
                    type: string
                required:
                - claimName
                - path
                type: object
              claimUid:
                type: string
                description: Of the claim that holds the run folder. Another claim of the same name is not mistaken for it.
              reader:
                description: For the small pod through which `rljob fetch`, `logs` and `report` read the volume.
                properties:
                  image:
                    description: Its image.
                    type: string
                  imagePullSecrets:
                    default: []
                    description: The Secrets to pull it with.
                    items:
                      type: string
                    type: array
                required:
                - image
                type: object
              resumedFrom:
                description: The run folder of resumeFrom.job.
                properties:
                  claimName:
                    description: The volume's claim.
                    type: string
                  path:
                    description: The folder, relative to the volume's root.
                    type: string
                required:
                - claimName
                - path
                type: object
              rewardModels:
                type: object
                description: The model that each fromJob reward uses.
                additionalProperties:
                  description: A folder on a volume.
                  properties:
                    claimName:
                      description: The volume's claim.
                      type: string
                    path:
                      description: The folder, relative to the volume's root.
                      type: string
                  required:
                  - claimName
                  - path
                  type: object
              policyRuns:
                type: object
                description: The run folders of model.fromJob and of the teacher's fromJob.
                additionalProperties:
                  description: A folder on a volume.
                  properties:
                    claimName:
                      description: The volume's claim.
                      type: string
                    path:
                      description: The folder, relative to the volume's root.
                      type: string
                  required:
                  - claimName
                  - path
                  type: object
              ending:
                description: How training ended. It is set when an export begins, and becomes the condition Complete once that is done.
                properties:
                  reason:
                    description: The cause, in one word.
                    type: string
                  message:
                    description: The cause, in a sentence.
                    type: string
                required:
                - reason
                - message
                type: object
              delivery:
                description: The newest Job that was made to export the model.
                properties:
                  number:
                    description: The number at the end of the Job's name.
                    type: integer
                  settings:
                    description: A digest of the export and of trainer.template, as they were when the Job was made.
                    type: string
                  isRepeat:
                    default: false
                    description: The Job before this one had the same settings, but its pod reported another place.
                    type: boolean
                required:
                - number
                - settings
                type: object
              exportedTo:
                type: string
                description: Where the model has been delivered, as the export's pod has reported it.
              startTime:
                type: string
                description: When the job started or was last resumed.
              suspendedAtStep:
                type: integer
                description: The step at which the last attempt ended for suspendAtStep.
              gpuSeconds:
                type: integer
                description: Each pod's GPUs times the seconds from its placement on a node to its end, over all roles and attempts.
              gpuHours:
                type: number
                description: The same in hours.
              idleShare:
                type: number
                description: The share of gpuSeconds in which a pod was starting, ending, or waiting for the others.
              gpuAccount:
                description: How far gpuSeconds has been counted, so that any operator can go on from there.
                properties:
                  time:
                    description: Up to this time.
                    type: string
                  pods:
                    default: []
                    description: Those that existed then.
                    items:
                      description: A pod whose GPUs are in gpuSeconds.
                      properties:
                        name:
                          description: Its name.
                          type: string
                        uid:
                          description: Its uid.
                          type: string
                        gpus:
                          description: 'The GPUs that it holds: 0 once it has ended.'
                          type: integer
                        deletionTime:
                          type: string
                          description: Once it is being deleted, the end of its grace period.
                      required:
                      - name
                      - uid
                      - gpus
                      type: object
                    type: array
                  busySeconds:
                    default: 0
                    description: The part of gpuSeconds that was not idle.
                    type: number
                required:
                - time
                type: object
              knownBudget:
                description: The budget as the operator last saw it. The operator tells from this that the budget has been raised.
                properties:
                  gpuHours:
                    type: number
                    description: The value of budget.gpuHours. It is unset once the budget has been removed.
                  raisedTime:
                    type: string
                    description: When the budget was last raised or removed. It is set while the trainer may still go by the lower budget.
                type: object
              generationReplicas:
                type: integer
                description: The vLLM pods that exist, for the scale subresource.
              autoscale:
                description: What generation.autoscale has decided, and what it remembers.
                properties:
                  replicas:
                    description: The vLLM pods that the job is to have.
                    type: integer
                  askedFor:
                    description: The generation.replicas that it started from. An edit of that starts it anew.
                    type: integer
                  windowStart:
                    description: How the attempt has spent its time since it began to train. Each figure only grows.
                    properties:
                      steps:
                        default: 0
                        description: Steps that it has made.
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                      tokens:
                        default: 0
                        description: Tokens that it has trained on.
                        maximum: 1000000000000000.0
                        minimum: 0
                        type: number
                      seconds:
                        default: 0
                        description: All of its time.
                        maximum: 1000000000000000.0
                        minimum: 0
                        type: number
                      validatingSeconds:
                        default: 0
                        description: The time of its validations.
                        maximum: 1000000000000000.0
                        minimum: 0
                        type: number
                      waitingSeconds:
                        default: 0
                        description: The time that the trainer waited for rollouts.
                        maximum: 1000000000000000.0
                        minimum: 0
                        type: number
                      generatingSeconds:
                        default: 0
                        description: The time that some rollout was under way. For the rest, the buffer was full.
                        maximum: 1000000000000000.0
                        minimum: 0
                        type: number
                    type: object
                  isSettled:
                    default: false
                    description: All replicas were ready at the start of this window.
                    type: boolean
                  spareWindows:
                    default: 0
                    description: Windows in a row in which fewer replicas would have done.
                    type: integer
                  enough:
                    default: 0
                    description: The replicas that would have done in all of those.
                    type: integer
                  growth:
                    description: Where the replicas stood before they began to be added.
                    properties:
                      replicas:
                        description: How many there were.
                        type: integer
                      tokensPerSecond:
                        description: What they gave.
                        type: number
                    required:
                    - replicas
                    - tokensPerSecond
                    type: object
                  futileAtTokens:
                    type: number
                    description: More replicas did not help when a step had this many tokens.
                required:
                - replicas
                - askedFor
                type: object
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: metadata.name also names Services and pods, so it must start with a letter and have at most 40 lower-case letters, digits and hyphens
          rule: self.metadata.name.matches('^[a-z]([a-z0-9-]{0,38}[a-z0-9])?$')
        - message: resumeFrom.job names this job itself. For an earlier job of the same name, use resumeFrom.path
          rule: '!has(self.spec.resumeFrom) || !has(self.spec.resumeFrom.job) || self.spec.resumeFrom.job != self.metadata.name'
        - message: model.fromJob names this job itself, which would wait for ever
          rule: '!has(self.spec.model.fromJob) || self.spec.model.fromJob != self.metadata.name'
