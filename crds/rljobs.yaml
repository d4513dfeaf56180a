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
    - name: Min-Steps-Left
      type: integer
      jsonPath: .status.forecast.stepsLow
      priority: 1
    - name: Max-Steps-Left
      type: integer
      jsonPath: .status.forecast.stepsHigh
      priority: 1
    - name: Min-GPU-Hours-Left
      type: number
      jsonPath: .status.forecast.gpuHoursLow
      priority: 1
    - name: Max-GPU-Hours-Left
      type: number
      jsonPath: .status.forecast.gpuHoursHigh
      priority: 1
    schema:
      openAPIV3Schema:
        description: An RLJob post-trains a language model until its validation score reaches a threshold.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: "The spec says which model to train, on which data, and when to stop.\n\nSet exactly one of grpo, sft, dpo and rewardModel."
            properties:
              model:
                description: Training starts from this pretrained model. Set exactly one of name and fromJob.
                properties:
                  name:
                    description: "This is the model's name on the Hugging Face Hub, a folder, or an s3:// folder.\n\nA folder may hold a LoRA adapter."
                    maxLength: 2048
                    minLength: 1
                    type: string
                  fromJob:
                    maxLength: 253
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                    description: This names an RLJob in the same namespace. This job waits for that job, and then starts from its best model.
                  revision:
                    maxLength: 2048
                    minLength: 1
                    type: string
                    description: The model is loaded from this branch, tag or commit on the Hub.
                  dtype:
                    default: auto
                    description: "The model computes in this precision. auto chooses the one that is fast on the hardware.\n\nTrained weights stay in float32."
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
                    description: This Jinja chat template replaces the tokenizer's own.
                  chatTemplateKwargs:
                    type: object
                    description: 'These variables are passed to the chat template, such as enable_thinking: false.'
                    x-kubernetes-preserve-unknown-fields: true
                  trustRemoteCode:
                    default: false
                    description: If true, the job may run the Python code in this model's repository.
                    type: boolean
                  lora:
                    description: With lora, the job trains low-rank adapters and leaves the model's own weights frozen.
                    properties:
                      rank:
                        default: 16
                        description: Each adapter has this rank.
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
                        description: "The linear layers with these names, such as q_proj, get adapters.\n\nThe name all-linear stands for all linear layers of the language model but the output head, and the name experts\nfor the experts of a mixture of experts. By default, both get adapters."
                    type: object
                  trainVision:
                    default: false
                    description: If true, the vision tower is trained too. By default it stays frozen.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - message: trainVision trains the tower's own weights, so it cannot be combined with lora
                  rule: '!self.trainVision || !has(self.lora)'
                - message: set exactly one of name, fromJob
                  rule: has(self.name) != has(self.fromJob)
              data:
                description: These settings name the training, validation and test data, and say how a row becomes a prompt.
                properties:
                  train:
                    description: "This data set is read from files such as JSONL, JSON, CSV, TSV or Parquet.\n\nSet exactly one of uri, configMap and seeds."
                    properties:
                      uri:
                        maxLength: 2048
                        minLength: 1
                        type: string
                        description: This is the data's path or glob, or its https://, s3:// or hf:// address.
                      configMap:
                        description: The data is a file in a ConfigMap of the job's namespace.
                        properties:
                          name:
                            description: This is the name of the ConfigMap.
                            maxLength: 253
                            pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                            type: string
                          key:
                            description: This key holds the data. It is read as a file name, such as train.csv.
                            maxLength: 253
                            pattern: ^\.?[A-Za-z0-9_-][A-Za-z0-9_.-]*$
                            type: string
                        required:
                        - name
                        - key
                        type: object
                      seeds:
                        description: With seeds, the rows have only a column named seed. Use it for an environment that makes up its own tasks.
                        properties:
                          first:
                            default: 0
                            description: This is the first seed. Start a validation set after the seeds that are trained on.
                            maximum: 2147483647
                            minimum: 0
                            type: integer
                          count:
                            description: The set has this many rows.
                            maximum: 1000000
                            minimum: 1
                            type: integer
                        required:
                        - count
                        type: object
                      columns:
                        description: These settings say which columns of the file to read. Columns with common names are found without them.
                        properties:
                          prompt:
                            maxLength: 2048
                            minLength: 1
                            type: string
                            description: This column holds the prompts, as text or as messages.
                          answer:
                            maxLength: 2048
                            minLength: 1
                            type: string
                            description: This column holds the correct answers. If a value is a list, each of its answers is correct.
                          system:
                            maxLength: 2048
                            minLength: 1
                            type: string
                            description: This column holds each row's own system prompt. If this is unset, only SFT looks for such a column.
                          tools:
                            maxLength: 2048
                            minLength: 1
                            type: string
                            description: "This column holds tool schemas for the chat template.\n\nIf this is unset, every algorithm but GRPO reads a column named tools."
                          completion:
                            maxLength: 2048
                            minLength: 1
                            type: string
                            description: This column holds the replies that SFT trains on, as text or as messages.
                          chosen:
                            maxLength: 2048
                            minLength: 1
                            type: string
                            description: This column holds the preferred reply of each pair.
                          rejected:
                            maxLength: 2048
                            minLength: 1
                            type: string
                            description: This column holds the rejected reply of each pair.
                          images:
                            maxLength: 2048
                            minLength: 1
                            type: string
                            description: "This column holds each row's image or list of images: paths, addresses, data URLs, or the bytes of files.\n\nIf this is unset, a column named image or images is read."
                        type: object
                        default: {}
                      limit:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: Only this many rows are read.
                      systemPrompt:
                        maxLength: 65536
                        minLength: 1
                        type: string
                        description: This system prompt replaces data.systemPrompt for this set.
                      promptTemplate:
                        maxLength: 65536
                        minLength: 1
                        type: string
                        description: This template replaces data.promptTemplate for this set.
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of uri, configMap, seeds
                      rule: '(has(self.uri) ? 1 : 0) + (has(self.configMap) ? 1 : 0) + (has(self.seeds) ? 1 : 0) == 1'
                  mixture:
                    items:
                      description: This data set is one of several training sets.
                      properties:
                        uri:
                          maxLength: 2048
                          minLength: 1
                          type: string
                          description: This is the data's path or glob, or its https://, s3:// or hf:// address.
                        configMap:
                          description: The data is a file in a ConfigMap of the job's namespace.
                          properties:
                            name:
                              description: This is the name of the ConfigMap.
                              maxLength: 253
                              pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              type: string
                            key:
                              description: This key holds the data. It is read as a file name, such as train.csv.
                              maxLength: 253
                              pattern: ^\.?[A-Za-z0-9_-][A-Za-z0-9_.-]*$
                              type: string
                          required:
                          - name
                          - key
                          type: object
                        seeds:
                          description: With seeds, the rows have only a column named seed. Use it for an environment that makes up its own tasks.
                          properties:
                            first:
                              description: This is the first seed. Start a validation set after the seeds that are trained on.
                              maximum: 2147483647
                              minimum: 0
                              type: integer
                            count:
                              description: The set has this many rows.
                              maximum: 1000000
                              minimum: 1
                              type: integer
                          required:
                          - count
                          type: object
                        columns:
                          description: These settings say which columns of the file to read. Columns with common names are found without them.
                          properties:
                            prompt:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds the prompts, as text or as messages.
                            answer:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds the correct answers. If a value is a list, each of its answers is correct.
                            system:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds each row's own system prompt. If this is unset, only SFT looks for such a column.
                            tools:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: "This column holds tool schemas for the chat template.\n\nIf this is unset, every algorithm but GRPO reads a column named tools."
                            completion:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds the replies that SFT trains on, as text or as messages.
                            chosen:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds the preferred reply of each pair.
                            rejected:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds the rejected reply of each pair.
                            images:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: "This column holds each row's image or list of images: paths, addresses, data URLs, or the bytes of files.\n\nIf this is unset, a column named image or images is read."
                          type: object
                        limit:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: Only this many rows are read.
                        systemPrompt:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: This system prompt replaces data.systemPrompt for this set.
                        promptTemplate:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: This template replaces data.promptTemplate for this set.
                        name:
                          description: Metrics and a reward's datasets refer to the set by this name. A validation set may have the same name.
                          maxLength: 40
                          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                          type: string
                        weight:
                          description: "The set's share of the prompts is this weight divided by the sum of all weights, whatever the sizes of the sets.\n     The default is 1."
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
                    description: The job trains on a mixture of these sets. Use this in place of train.
                  validation:
                    default: []
                    description: These sets are measured during training, and are never trained on.
                    items:
                      description: This data set is used for validation or testing.
                      properties:
                        uri:
                          maxLength: 2048
                          minLength: 1
                          type: string
                          description: This is the data's path or glob, or its https://, s3:// or hf:// address.
                        configMap:
                          description: The data is a file in a ConfigMap of the job's namespace.
                          properties:
                            name:
                              description: This is the name of the ConfigMap.
                              maxLength: 253
                              pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              type: string
                            key:
                              description: This key holds the data. It is read as a file name, such as train.csv.
                              maxLength: 253
                              pattern: ^\.?[A-Za-z0-9_-][A-Za-z0-9_.-]*$
                              type: string
                          required:
                          - name
                          - key
                          type: object
                        seeds:
                          description: With seeds, the rows have only a column named seed. Use it for an environment that makes up its own tasks.
                          properties:
                            first:
                              description: This is the first seed. Start a validation set after the seeds that are trained on.
                              maximum: 2147483647
                              minimum: 0
                              type: integer
                            count:
                              description: The set has this many rows.
                              maximum: 1000000
                              minimum: 1
                              type: integer
                          required:
                          - count
                          type: object
                        columns:
                          description: These settings say which columns of the file to read. Columns with common names are found without them.
                          properties:
                            prompt:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds the prompts, as text or as messages.
                            answer:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds the correct answers. If a value is a list, each of its answers is correct.
                            system:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds each row's own system prompt. If this is unset, only SFT looks for such a column.
                            tools:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: "This column holds tool schemas for the chat template.\n\nIf this is unset, every algorithm but GRPO reads a column named tools."
                            completion:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds the replies that SFT trains on, as text or as messages.
                            chosen:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds the preferred reply of each pair.
                            rejected:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds the rejected reply of each pair.
                            images:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: "This column holds each row's image or list of images: paths, addresses, data URLs, or the bytes of files.\n\nIf this is unset, a column named image or images is read."
                          type: object
                        limit:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: Only this many rows are read.
                        systemPrompt:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: This system prompt replaces data.systemPrompt for this set.
                        promptTemplate:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: This template replaces data.promptTemplate for this set.
                        name:
                          description: Metrics and stop.dataset refer to the set by this name.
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
                    description: These sets are measured once at the end, on the model that ships. Their scores decide nothing.
                    items:
                      description: This data set is used for validation or testing.
                      properties:
                        uri:
                          maxLength: 2048
                          minLength: 1
                          type: string
                          description: This is the data's path or glob, or its https://, s3:// or hf:// address.
                        configMap:
                          description: The data is a file in a ConfigMap of the job's namespace.
                          properties:
                            name:
                              description: This is the name of the ConfigMap.
                              maxLength: 253
                              pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              type: string
                            key:
                              description: This key holds the data. It is read as a file name, such as train.csv.
                              maxLength: 253
                              pattern: ^\.?[A-Za-z0-9_-][A-Za-z0-9_.-]*$
                              type: string
                          required:
                          - name
                          - key
                          type: object
                        seeds:
                          description: With seeds, the rows have only a column named seed. Use it for an environment that makes up its own tasks.
                          properties:
                            first:
                              description: This is the first seed. Start a validation set after the seeds that are trained on.
                              maximum: 2147483647
                              minimum: 0
                              type: integer
                            count:
                              description: The set has this many rows.
                              maximum: 1000000
                              minimum: 1
                              type: integer
                          required:
                          - count
                          type: object
                        columns:
                          description: These settings say which columns of the file to read. Columns with common names are found without them.
                          properties:
                            prompt:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds the prompts, as text or as messages.
                            answer:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds the correct answers. If a value is a list, each of its answers is correct.
                            system:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds each row's own system prompt. If this is unset, only SFT looks for such a column.
                            tools:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: "This column holds tool schemas for the chat template.\n\nIf this is unset, every algorithm but GRPO reads a column named tools."
                            completion:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds the replies that SFT trains on, as text or as messages.
                            chosen:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds the preferred reply of each pair.
                            rejected:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: This column holds the rejected reply of each pair.
                            images:
                              maxLength: 2048
                              minLength: 1
                              type: string
                              description: "This column holds each row's image or list of images: paths, addresses, data URLs, or the bytes of files.\n\nIf this is unset, a column named image or images is read."
                          type: object
                        limit:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: Only this many rows are read.
                        systemPrompt:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: This system prompt replaces data.systemPrompt for this set.
                        promptTemplate:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: This template replaces data.promptTemplate for this set.
                        name:
                          description: Metrics and stop.dataset refer to the set by this name.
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
                    description: This system message is added to every prompt that has none.
                  promptTemplate:
                    maxLength: 65536
                    minLength: 1
                    type: string
                    description: "This template makes the user message. {column} is replaced by the row's value in that column, and nothing else is\nevaluated."
                  maxPromptTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: "Prompts with more tokens than this are skipped and counted.\n\nIf this is unset, a prompt that is too long for the model is an error."
                  maxImagePixels:
                    minimum: 4096
                    type: integer
                    description: The model sees each image at up to about this many pixels. By default, the model's own processor decides.
                  shuffle:
                    default: true
                    description: If true, each epoch goes through the training rows in a new order.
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
                default:
                  validation: []
                  test: []
                  shuffle: true
              grpo:
                description: With grpo, the job trains the model by reinforcement learning, with Group Relative Policy Optimization.
                properties:
                  promptsPerStep:
                    default: 32
                    description: Each step uses this many data rows.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  generationsPerPrompt:
                    default: 8
                    description: "This many completions are sampled for each row.\n\nThey are compared with each other, so there must be at least two."
                    maximum: 1024
                    minimum: 2
                    type: integer
                  maxNewTokens:
                    default: 512
                    description: A completion has at most this many tokens.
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
                    description: A completion also ends with the token that completes one of these strings. The string stays in the completion.
                  temperature:
                    default: 1
                    description: Completions are sampled at this temperature.
                    maximum: 2
                    minimum: 0.01
                    type: number
                  topP:
                    default: 1
                    description: Sampling uses only the likeliest tokens whose probabilities add up to this value.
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
                    description: Generation may run this many steps ahead of training. At 0, the job is synchronous.
                    maximum: 64
                    minimum: 0
                    type: integer
                  promptSelection:
                    default: uniform
                    description: "uniform takes every row once in each epoch. adaptive prefers the rows whose groups are likely to have unequal\nrewards, since only such groups teach anything."
                    enum:
                    - uniform
                    - adaptive
                    type: string
                    maxLength: 8
                  dynamicSampling:
                    description: With dynamic sampling, a group whose rewards are all equal is replaced, since it gives no gradient.
                    properties:
                      maxRounds:
                        default: 8
                        description: A step samples at most this many times promptsPerStep groups, and then trains on the groups that it has.
                        maximum: 1000
                        minimum: 2
                        type: integer
                    type: object
                  overlong:
                    description: These settings handle completions that come near maxNewTokens, or are cut off there.
                    properties:
                      bufferTokens:
                        default: 0
                        description: The penalty grows linearly over this many tokens before maxNewTokens.
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                      penalty:
                        default: 1
                        description: This is subtracted from the reward of a completion that reaches maxNewTokens, if bufferTokens is above 0.
                        minimum: 0
                        type: number
                      filter:
                        default: false
                        description: If true, completions that were cut off are left out of the loss.
                        type: boolean
                    type: object
                    default:
                      bufferTokens: 0
                      penalty: 1
                      filter: false
                  advantage:
                    description: These settings say how rewards become advantages. A group is the set of completions of one prompt.
                    properties:
                      leaveOneOut:
                        default: false
                        description: "If true, a completion's baseline is the mean reward of the other completions in its group, and not of the whole\ngroup."
                        type: boolean
                      normalize:
                        default: true
                        description: If true, advantages are divided by the standard deviation of the group's rewards.
                        type: boolean
                      perReward:
                        default: false
                        description: If true, each reward term is normalized within its group before the terms are weighted and summed, as in GDPO.
                        type: boolean
                    type: object
                    x-kubernetes-validations:
                    - message: 'perReward normalizes each reward term, so it cannot go with normalize: false'
                      rule: '!self.perReward || self.normalize'
                    default:
                      leaveOneOut: false
                      normalize: true
                      perReward: false
                  loss:
                    description: These settings configure the policy loss.
                    properties:
                      objective:
                        default: ppo
                        description: "ppo clips the update. cispo clips only the importance weight of each token. dppo leaves out a token whose\nprobability has moved too far from the engine's. sapo replaces clipping by a smooth gate."
                        enum:
                        - ppo
                        - cispo
                        - dppo
                        - sapo
                        type: string
                        maxLength: 5
                      ratioLevel:
                        default: token
                        description: token gives each token its own probability ratio. sequence gives a whole completion one ratio, as GSPO does.
                        enum:
                        - token
                        - sequence
                        type: string
                        maxLength: 8
                      clipLow:
                        default: 0.2
                        description: The probability ratio is clipped below at 1 - clipLow. With dppo, a probability may fall by this much.
                        maximum: 1
                        minimum: 0
                        type: number
                      clipHigh:
                        default: 0.2
                        description: The probability ratio is clipped above at 1 + clipHigh. With dppo, a probability may rise by this much.
                        minimum: 0
                        type: number
                      dualClip:
                        exclusiveMinimum: true
                        type: number
                        description: The loss of a token with a negative advantage is at most this multiple of the advantage's size.
                        minimum: 1
                      importanceSampling:
                        enum:
                        - none
                        - full
                        - truncate
                        - mask
                        type: string
                        description: "This chooses how the loss corrects for the difference between the engine's and the trainer's distributions.\n\nWith dppo, the default is full. With any other objective, it is truncate if maxStaleness is above 0, and otherwise\nnone."
                        maxLength: 8
                      importanceMin:
                        minimum: 0
                        type: number
                        description: 'With importanceSampling: mask, a token whose importance weight is below this is left out. The default is 0.5.'
                      importanceMax:
                        exclusiveMinimum: true
                        type: number
                        description: This is the largest importance weight that truncate and mask allow. The default is 2.
                        minimum: 0
                      klCoefficient:
                        default: 0
                        description: This weighs the KL penalty against the starting model. At 0, no reference model is loaded.
                        minimum: 0
                        type: number
                      klEstimator:
                        default: k3
                        description: The KL penalty uses this estimator of the KL divergence.
                        enum:
                        - k1
                        - k2
                        - k3
                        type: string
                        maxLength: 2
                      entropyCoefficient:
                        default: 0
                        description: The mean entropy of the policy, times this weight, is subtracted from the loss. It keeps the model exploring.
                        minimum: 0
                        type: number
                      normalize:
                        default: token
                        description: With token, every token weighs the same in the loss. With sequence, every completion does.
                        enum:
                        - token
                        - sequence
                        type: string
                        maxLength: 8
                    type: object
                    x-kubernetes-validations:
                    - message: 'only the objective ppo takes dualClip or ratioLevel: sequence'
                      rule: self.objective == 'ppo' || (!has(self.dualClip) && self.ratioLevel == 'token')
                    - message: with dppo, clipHigh limits the rise of a probability, so it must be at most 1
                      rule: self.objective != 'dppo' || self.clipHigh <= 1.0
                    - message: sapo does not clip, so it takes neither clipLow nor clipHigh
                      rule: self.objective != 'sapo' || (self.clipLow == 0.2 && self.clipHigh == 0.2)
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
                      entropyCoefficient: 0
                      normalize: token
                  routerReplay:
                    default: true
                    description: If true, a mixture of experts is trained through the experts that the engine chose, where it reports them.
                    type: boolean
                  teacher:
                    description: "With a teacher, the job does on-policy distillation from a model with the same vocabulary.\n\nWith the transformers engine, the teacher has no pods of its own."
                    properties:
                      name:
                        maxLength: 2048
                        minLength: 1
                        type: string
                        description: This is the model's name on the Hugging Face Hub, a folder, or an s3:// folder.
                      fromJob:
                        maxLength: 253
                        pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                        type: string
                        description: "This names an RLJob in the same namespace that trains the model.\n\nThis job waits for that job, and then uses its best checkpoint."
                      revision:
                        maxLength: 2048
                        minLength: 1
                        type: string
                        description: The model is loaded from this branch, tag or commit on the Hub.
                      trustRemoteCode:
                        default: false
                        description: If true, the job may run the Python code in this model's repository.
                        type: boolean
                      weight:
                        default: 1
                        description: Each token's advantage gains this weight times the teacher's log-probability minus the sampling model's.
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      replicas:
                        default: 1
                        description: This many vLLM pods serve the teacher.
                        maximum: 1000
                        minimum: 1
                        type: integer
                      gpus:
                        default: 1
                        description: Each teacher pod uses this many GPUs, with tensor parallelism. At 0 it runs on the CPU.
                        maximum: 72
                        minimum: 0
                        type: integer
                      args:
                        default: []
                        description: These arguments are added to the teacher's vllm serve command.
                        items:
                          maxLength: 2048
                          minLength: 1
                          type: string
                        maxItems: 128
                        type: array
                      template:
                        type: object
                        description: This partial pod template is merged into the teacher's pods. The container is named teacher.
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
                - message: advantage.perReward rescales a whole step's advantages, so it cannot go with a teacher
                  rule: '!self.advantage.perReward || !has(self.teacher)'
              rewardModel:
                description: With rewardModel, the job trains a Bradley-Terry reward model on preference pairs.
                properties:
                  pairsPerStep:
                    default: 32
                    description: Each step uses this many preference pairs.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxTokens:
                    default: 2048
                    description: "A conversation with more tokens than this is cut and counted.\n\nIf the two sides of a pair become equal, the pair is skipped and counted."
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                type: object
              sft:
                description: "With sft, the job does supervised fine-tuning on the assistant's turns.\n\nIf the job has rewards, validation also generates answers."
                properties:
                  samplesPerStep:
                    default: 32
                    description: Each step uses this many data rows.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxTokens:
                    default: 4096
                    description: "A conversation with more tokens than this is cut and counted.\n\nIf no token to train on remains, the conversation is skipped and counted."
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxNewTokens:
                    default: 512
                    description: An answer that validation generates has at most this many tokens.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                type: object
              dpo:
                description: With dpo, the job does Direct Preference Optimization. The starting model is the reference model.
                properties:
                  pairsPerStep:
                    default: 32
                    description: Each step uses this many preference pairs.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxTokens:
                    default: 2048
                    description: "A conversation with more tokens than this is cut and counted.\n\nIf the two sides of a pair become equal, the pair is skipped and counted."
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  beta:
                    default: 0.1
                    description: A higher beta keeps the model closer to the starting model.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  loss:
                    default: sigmoid
                    description: sigmoid is the standard DPO loss. ipo pulls the mean margin per token to 1 / (2 beta), and no further.
                    enum:
                    - sigmoid
                    - ipo
                    type: string
                    maxLength: 7
                  sftWeight:
                    default: 0
                    description: The SFT loss of the chosen replies is added to the loss, with this weight.
                    minimum: 0
                    type: number
                type: object
              rewards:
                default: []
                description: A completion's reward is the weighted sum of these terms.
                items:
                  description: A Reward is one term of the summed reward.
                  properties:
                    name:
                      maxLength: 40
                      pattern: ^[A-Za-z][A-Za-z0-9_-]*$
                      type: string
                      description: Metrics refer to the term by this name, as in reward_NAME. The default is the term's kind, such as math.
                    weight:
                      description: The term's score is multiplied by this weight in the sum. The default is 1.
                      type: number
                    correct:
                      type: boolean
                      description: "If true, this term decides accuracy: a sample is correct when all such terms score 1 or more.\n\nIf false, this term never decides accuracy."
                    extract:
                      maxLength: 2048
                      minLength: 1
                      type: string
                      description: "The term grades only the first group of this regular expression's last match.\n\nWithout a match, the term scores 0."
                    datasets:
                      items:
                        maxLength: 40
                        pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                        type: string
                      maxItems: 24
                      minItems: 1
                      type: array
                      description: "The term applies only to the data sets with these names, and by default to all sets. data.train is named train.\n    "
                    math:
                      description: This reward is 1 if the completion's last answer is mathematically equal to the row's answer.
                      properties:
                        timeoutSeconds:
                          description: A completion that takes longer than this to check scores 0, and is counted. The default is 5.
                          exclusiveMinimum: true
                          maximum: 3600
                          type: number
                          minimum: 0
                      type: object
                    exactMatch:
                      description: "This reward is 1 if the completion equals the answer, ignoring letter case, spaces, quotes and sentence\npunctuation."
                      properties: {}
                      type: object
                    regex:
                      description: This reward is 1 if the pattern is found in the completion.
                      properties:
                        pattern:
                          description: This is a Python regular expression, in which a dot also matches a line break.
                          maxLength: 2048
                          minLength: 1
                          type: string
                      required:
                      - pattern
                      type: object
                    model:
                      description: This reward is the score of a reward model, which is a sequence classifier with one output.
                      properties:
                        name:
                          maxLength: 2048
                          minLength: 1
                          type: string
                          description: This is the model's name on the Hugging Face Hub, a folder, or an s3:// folder.
                        fromJob:
                          maxLength: 253
                          pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          type: string
                          description: "This names an RLJob in the same namespace that trains the model.\n\nThis job waits for that job, and then uses its best checkpoint."
                        revision:
                          maxLength: 2048
                          minLength: 1
                          type: string
                          description: The model is loaded from this branch, tag or commit on the Hub.
                        trustRemoteCode:
                          description: If true, the job may run the Python code in this model's repository.
                          type: boolean
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of name, fromJob
                        rule: '(has(self.name) ? 1 : 0) + (has(self.fromJob) ? 1 : 0) == 1'
                    python:
                      description: This reward comes from a Python function with TRL's or verl's reward signature. The function may be async.
                      properties:
                        function:
                          description: The function is named as module:function or module.function.
                          maxLength: 253
                          pattern: ^[A-Za-z_][A-Za-z0-9_.]*[.:][A-Za-z_][A-Za-z0-9_]*$
                          type: string
                        configMap:
                          maxLength: 253
                          pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          type: string
                          description: The keys of this ConfigMap are the function's Python files. If it is unset, the module comes from the image.
                        kwargs:
                          type: object
                          description: These keyword arguments are passed to every call.
                          x-kubernetes-preserve-unknown-fields: true
                        env:
                          items:
                            maxLength: 253
                            pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                            type: string
                          maxItems: 64
                          type: array
                          description: "The function may read the secrets in these environment variables.\n\nOther variables that look like secrets are hidden from it."
                        timeoutSeconds:
                          description: "A call, which scores one group of completions, fails if it takes longer than this. errorPolicy says what happens\nthen. The default is 120."
                          exclusiveMinimum: true
                          maximum: 86400
                          type: number
                          minimum: 0
                        concurrency:
                          maximum: 4096
                          minimum: 1
                          type: integer
                          description: "At most this many calls run at the same time.\n\nBy default, an async function gets 64 in one process, and any other gets up to 8, each in its own process."
                      required:
                      - function
                      type: object
                    judge:
                      description: This reward is the score that another language model gives each completion, divided by maxScore.
                      properties:
                        apiKeyEnv:
                          maxLength: 253
                          pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                          type: string
                          description: "This environment variable holds a bearer token for the server.\n\nSet the variable from a Secret, in trainer.template."
                        concurrency:
                          description: At most this many calls run at the same time. The default is 64.
                          maximum: 4096
                          minimum: 1
                          type: integer
                        timeoutSeconds:
                          description: A request fails if it takes longer than this. A call also waits at most this long for a busy server. The default is 120.
                          exclusiveMinimum: true
                          maximum: 86400
                          type: number
                          minimum: 0
                        url:
                          description: This is the base URL of an OpenAI-compatible API, such as https://example.com/v1.
                          maxLength: 2048
                          pattern: ^https?://[^/ ]
                          type: string
                        model:
                          description: This is the judge model's name in that API.
                          maxLength: 2048
                          minLength: 1
                          type: string
                        prompt:
                          description: The judge is sent this prompt. {completion}, {prompt}, {answer} and any {column} are replaced by their values.
                          maxLength: 65536
                          minLength: 1
                          type: string
                        maxScore:
                          description: This is the highest score on the scale that the prompt asks for. The default is 1.
                          exclusiveMinimum: true
                          type: number
                          minimum: 0
                        parameters:
                          type: object
                          description: These fields, such as max_tokens, are added to each request. temperature is 0 unless it is set here.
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
                      description: This reward comes from an HTTP server, which scores one group of completions in each request.
                      properties:
                        apiKeyEnv:
                          maxLength: 253
                          pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                          type: string
                          description: "This environment variable holds a bearer token for the server.\n\nSet the variable from a Secret, in trainer.template."
                        concurrency:
                          description: At most this many calls run at the same time. The default is 64.
                          maximum: 4096
                          minimum: 1
                          type: integer
                        timeoutSeconds:
                          description: A request fails if it takes longer than this. A call also waits at most this long for a busy server. The default is 120.
                          exclusiveMinimum: true
                          maximum: 86400
                          type: number
                          minimum: 0
                        url:
                          description: "This URL gets a POST whose JSON body has the keyword arguments of a Python reward function.\n\nThe server answers with a list of scores."
                          maxLength: 2048
                          pattern: ^https?://[^/ ]
                          type: string
                      required:
                      - url
                      type: object
                    code:
                      description: This reward is 1 if the completion's last Python block passes all of the row's tests. It runs in a sandbox.
                      properties:
                        tests:
                          description: 'This column holds the tests: assertions, or pairs of an input and the expected output. The default is tests.'
                          maxLength: 2048
                          minLength: 1
                          type: string
                        timeoutSeconds:
                          description: All tests of one completion may together take this long. The default is 10.
                          exclusiveMinimum: true
                          maximum: 3600
                          type: number
                          minimum: 0
                        partial:
                          description: If true, the score is the share of the tests that pass.
                          type: boolean
                      type: object
                  type: object
                  x-kubernetes-validations:
                  - message: set exactly one of math, exactMatch, regex, model, python, judge, http, code
                    rule: '(has(self.math) ? 1 : 0) + (has(self.exactMatch) ? 1 : 0) + (has(self.regex) ? 1 : 0) + (has(self.model) ? 1 : 0) + (has(self.python) ? 1 : 0) + (has(self.judge) ? 1 : 0) + (has(self.http) ? 1 : 0) + (has(self.code) ? 1 : 0) == 1'
                maxItems: 16
                type: array
              environment:
                description: "The environment is the code that the model interacts with over several turns.\n\nSet exactly one of tools, factory, gym, agent, openEnv, harbor, mcp and verifiers.\n\nPython objects are named as module:name."
                properties:
                  tools:
                    items:
                      maxLength: 253
                      pattern: ^[A-Za-z_][A-Za-z0-9_.]*[.:][A-Za-z_][A-Za-z0-9_]*$
                      type: string
                    maxItems: 64
                    minItems: 1
                    type: array
                    description: The model may call these Python functions. Each needs type hints and a Google-style docstring.
                  factory:
                    maxLength: 253
                    pattern: ^[A-Za-z_][A-Za-z0-9_.]*[.:][A-Za-z_][A-Za-z0-9_]*$
                    type: string
                    description: "This names a class like TRL's environment_factory, with reset(**row) and an optional get_reward().\n\nIts public methods are the tools."
                  gym:
                    maxLength: 253
                    pattern: ^[A-Za-z_][A-Za-z0-9_.]*[.:][A-Za-z_][A-Za-z0-9_]*$
                    type: string
                    description: "This names a class with reset(**row) and step(reply). step returns an observation, a reward and whether the\nepisode is done."
                  agent:
                    maxLength: 253
                    pattern: ^[A-Za-z_][A-Za-z0-9_.]*[.:][A-Za-z_][A-Za-z0-9_]*$
                    type: string
                    description: "This names a function that takes base_url, api_key and the row.\n\nIt calls the model through that API, which speaks OpenAI's and Anthropic's formats, and returns a reward."
                  openEnv:
                    maxLength: 2048
                    pattern: ^wss?://[^/ ]
                    type: string
                    description: This is the ws:// address of an OpenEnv server.
                  harbor:
                    maxLength: 2048
                    minLength: 1
                    type: string
                    description: This is a folder of Harbor tasks, or its s3://, gs:// or hf:// address. The model gets a shell in a sandbox.
                  mcp:
                    items:
                      maxLength: 2048
                      pattern: ^https?://[^/ ]
                      type: string
                    maxItems: 16
                    minItems: 1
                    type: array
                    description: The model may call the tools of the MCP servers at these addresses.
                  verifiers:
                    maxLength: 2048
                    minLength: 1
                    type: string
                    description: This is the name of an installed environment of the verifiers package.
                  kwargs:
                    type: object
                    description: These settings are passed to the taskset of the verifiers environment.
                    x-kubernetes-preserve-unknown-fields: true
                  configMap:
                    maxLength: 253
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                    description: The keys of this ConfigMap are the environment's Python files. If it is unset, modules come from the image.
                  env:
                    items:
                      maxLength: 253
                      pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                      type: string
                    maxItems: 64
                    type: array
                    description: "The code may read the secrets in these environment variables.\n\nOther variables that look like secrets are hidden from it."
                  maxTurns:
                    default: 8
                    description: An episode has at most this many replies of the model. grpo.maxNewTokens limits each reply.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  maxTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: "A conversation has at most this many tokens, including its prompt and observations.\n\nThe default is room for maxTurns replies, plus 4096."
                  timeoutSeconds:
                    default: 600
                    description: An episode fails once the environment has taken this long. Time spent waiting for the model does not count.
                    exclusiveMinimum: true
                    maximum: 86400
                    type: number
                    minimum: 0
                  concurrency:
                    default: 256
                    description: At most this many episodes run at the same time.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  replicas:
                    default: 0
                    description: "The code runs in this many pods of its own, which have no GPU, no volume and no access token of the job.\n\nAt 0, the code runs in the first trainer pod."
                    maximum: 1000
                    minimum: 0
                    type: integer
                  template:
                    type: object
                    description: This partial pod template is merged into the environment's pods. The container is named environment.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-validations:
                - message: set exactly one of tools, factory, gym, agent, openEnv, harbor, mcp, verifiers
                  rule: '(has(self.tools) ? 1 : 0) + (has(self.factory) ? 1 : 0) + (has(self.gym) ? 1 : 0) + (has(self.agent) ? 1 : 0) + (has(self.openEnv) ? 1 : 0) + (has(self.harbor) ? 1 : 0) + (has(self.mcp) ? 1 : 0) + (has(self.verifiers) ? 1 : 0) == 1'
                - message: template is for the environment's own pods, so it needs replicas above 0
                  rule: '!has(self.template) || self.replicas > 0'
                - message: kwargs is only for verifiers
                  rule: '!has(self.kwargs) || has(self.verifiers)'
                - message: harbor takes no replicas, because its code already runs in sandbox pods
                  rule: '!has(self.harbor) || self.replicas == 0'
              environments:
                items:
                  description: This is one of a job's several environments. Set exactly one of its kinds, as in environment.
                  properties:
                    tools:
                      items:
                        maxLength: 253
                        pattern: ^[A-Za-z_][A-Za-z0-9_.]*[.:][A-Za-z_][A-Za-z0-9_]*$
                        type: string
                      maxItems: 64
                      minItems: 1
                      type: array
                      description: The model may call these Python functions. Each needs type hints and a Google-style docstring.
                    factory:
                      maxLength: 253
                      pattern: ^[A-Za-z_][A-Za-z0-9_.]*[.:][A-Za-z_][A-Za-z0-9_]*$
                      type: string
                      description: "This names a class like TRL's environment_factory, with reset(**row) and an optional get_reward().\n\nIts public methods are the tools."
                    gym:
                      maxLength: 253
                      pattern: ^[A-Za-z_][A-Za-z0-9_.]*[.:][A-Za-z_][A-Za-z0-9_]*$
                      type: string
                      description: "This names a class with reset(**row) and step(reply). step returns an observation, a reward and whether the\nepisode is done."
                    agent:
                      maxLength: 253
                      pattern: ^[A-Za-z_][A-Za-z0-9_.]*[.:][A-Za-z_][A-Za-z0-9_]*$
                      type: string
                      description: "This names a function that takes base_url, api_key and the row.\n\nIt calls the model through that API, which speaks OpenAI's and Anthropic's formats, and returns a reward."
                    openEnv:
                      maxLength: 2048
                      pattern: ^wss?://[^/ ]
                      type: string
                      description: This is the ws:// address of an OpenEnv server.
                    harbor:
                      maxLength: 2048
                      minLength: 1
                      type: string
                      description: This is a folder of Harbor tasks, or its s3://, gs:// or hf:// address. The model gets a shell in a sandbox.
                    mcp:
                      items:
                        maxLength: 2048
                        pattern: ^https?://[^/ ]
                        type: string
                      maxItems: 16
                      minItems: 1
                      type: array
                      description: The model may call the tools of the MCP servers at these addresses.
                    verifiers:
                      maxLength: 2048
                      minLength: 1
                      type: string
                      description: This is the name of an installed environment of the verifiers package.
                    kwargs:
                      type: object
                      description: These settings are passed to the taskset of the verifiers environment.
                      x-kubernetes-preserve-unknown-fields: true
                    configMap:
                      maxLength: 253
                      pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                      type: string
                      description: The keys of this ConfigMap are the environment's Python files. If it is unset, modules come from the image.
                    env:
                      items:
                        maxLength: 253
                        pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                        type: string
                      maxItems: 64
                      type: array
                      description: "The code may read the secrets in these environment variables.\n\nOther variables that look like secrets are hidden from it."
                    maxTurns:
                      description: An episode has at most this many replies of the model. grpo.maxNewTokens limits each reply. The default is 8.
                      maximum: 4096
                      minimum: 1
                      type: integer
                    maxTokens:
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                      description: "A conversation has at most this many tokens, including its prompt and observations.\n\nThe default is room for maxTurns replies, plus 4096."
                    timeoutSeconds:
                      description: An episode fails once the environment has taken this long. Time spent waiting for the model does not count. The default is 600.
                      exclusiveMinimum: true
                      maximum: 86400
                      type: number
                      minimum: 0
                    concurrency:
                      description: At most this many episodes run at the same time. The default is 256.
                      maximum: 4096
                      minimum: 1
                      type: integer
                    replicas:
                      description: "The code runs in this many pods of its own, which have no GPU, no volume and no access token of the job.\n\nAt 0, the code runs in the first trainer pod."
                      maximum: 1000
                      minimum: 0
                      type: integer
                    template:
                      type: object
                      description: This partial pod template is merged into the environment's pods. The container is named environment.
                      x-kubernetes-preserve-unknown-fields: true
                    name:
                      description: Messages refer to the environment by this name.
                      maxLength: 40
                      pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                      type: string
                    datasets:
                      description: The rows of these training, validation and test sets are played in this environment.
                      items:
                        maxLength: 40
                        pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                        type: string
                      maxItems: 24
                      minItems: 1
                      type: array
                  required:
                  - name
                  - datasets
                  type: object
                  x-kubernetes-validations:
                  - message: set exactly one of tools, factory, gym, agent, openEnv, harbor, mcp, verifiers
                    rule: '(has(self.tools) ? 1 : 0) + (has(self.factory) ? 1 : 0) + (has(self.gym) ? 1 : 0) + (has(self.agent) ? 1 : 0) + (has(self.openEnv) ? 1 : 0) + (has(self.harbor) ? 1 : 0) + (has(self.mcp) ? 1 : 0) + (has(self.verifiers) ? 1 : 0) == 1'
                  - message: template is for the environment's own pods, so it needs replicas above 0
                    rule: '!has(self.template) || self.replicas > 0'
                  - message: kwargs is only for verifiers
                    rule: '!has(self.kwargs) || has(self.verifiers)'
                  - message: harbor takes no replicas, because its code already runs in sandbox pods
                    rule: '!has(self.harbor) || self.replicas == 0'
                maxItems: 8
                minItems: 1
                type: array
                description: "Use this in place of environment to play each data set in an environment of its own.\n\nA set that no environment lists gets a single reply."
              sandbox:
                description: A sandbox is where the model's code runs. On a cluster it is a pod, and elsewhere a bubblewrap process.
                properties:
                  image:
                    maxLength: 512
                    pattern: ^[A-Za-z0-9][A-Za-z0-9_.:/@-]*$
                    type: string
                    description: Sandbox pods run this image. The default is the operator's image, which has Python and a shell.
                  template:
                    type: object
                    description: This partial pod template is merged into the sandbox pods. The container is named sandbox.
                    x-kubernetes-preserve-unknown-fields: true
                  cpus:
                    default: 1
                    description: A sandbox may use this many CPU cores.
                    maximum: 1024
                    minimum: 0.1
                    type: number
                  memory:
                    default: 1Gi
                    description: A sandbox's processes are killed if together they use more memory than this.
                    maxLength: 20
                    pattern: ^[1-9][0-9]{0,5}(\.[0-9]+)?[MG]i?$
                    type: string
                  network:
                    default: none
                    description: With none, a sandbox can reach nothing but itself.
                    enum:
                    - none
                    - open
                    type: string
                    maxLength: 4
                  concurrency:
                    default: 32
                    description: At most this many sandboxes exist at the same time. On a cluster, those that are not in use are kept warm.
                    maximum: 1024
                    minimum: 1
                    type: integer
                type: object
              packages:
                items:
                  maxLength: 2048
                  pattern: ^[A-Za-z0-9./~][^\n]*$
                  type: string
                maxItems: 256
                minItems: 1
                type: array
                description: pip installs these requirements for the code of rewards and environments, apart from rljob's own packages.
              errorPolicy:
                description: These settings say what happens when a reward call or an episode fails.
                properties:
                  retries:
                    default: 2
                    description: A failed reward call or episode is retried this many times, with the replies that were already sampled.
                    maximum: 100
                    minimum: 0
                    type: integer
                  reward:
                    default: 0
                    description: A reply on which your code fails at every try gets this reward, or its group's lowest reward if that is lower.
                    maximum: 1000000000.0
                    minimum: -1000000000.0
                    type: number
                  maxRate:
                    default: 0.1
                    description: An outage may cost at most this share of recent samples. Above that, the attempt saves a checkpoint and ends.
                    maximum: 1
                    minimum: 0
                    type: number
                type: object
                default:
                  retries: 2
                  reward: 0
                  maxRate: 0.1
              optimizer:
                description: "These settings configure the AdamW optimizer and its learning-rate schedule.\n\nAn edit takes effect in the next attempt, which keeps the optimizer's saved moments."
                properties:
                  learningRate:
                    default: 1.0e-06
                    description: This is the peak learning rate.
                    minimum: 0
                    type: number
                  weightDecay:
                    default: 0
                    description: This decoupled weight decay applies only to weight matrices.
                    minimum: 0
                    type: number
                  warmupSteps:
                    default: 0
                    description: The learning rate rises linearly over this many steps.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  schedule:
                    default: constant
                    description: With linear or cosine, the learning rate falls toward 0 at maxSteps.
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
                  routerBalance:
                    default: 0
                    description: "This is the weight of the load-balancing loss of a mixture of experts.\n\nAbove 0, each update takes one more forward pass."
                    minimum: 0
                    type: number
                type: object
                default:
                  learningRate: 1.0e-06
                  weightDecay: 0
                  warmupSteps: 0
                  schedule: constant
                  maxGradNorm: 1
                  routerBalance: 0
              validation:
                description: These settings say when and how the validation sets are measured. The last step is always validated.
                properties:
                  everySteps:
                    default: 10
                    description: The job validates at every multiple of this step count. An edit takes effect in the next attempt.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  atStart:
                    default: true
                    description: If true, the job validates the starting model before any training, as step 0.
                    type: boolean
                  samplesPerPrompt:
                    default: 1
                    description: Validation samples this many completions for each row. This is the k of pass_at_k.
                    maximum: 1024
                    minimum: 1
                    type: integer
                  temperature:
                    maximum: 2
                    minimum: 0
                    type: number
                    description: "Validation samples at this temperature.\n\nThe default is 0 for one sample per prompt, and otherwise grpo.temperature."
                  maxNewTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: A validation completion has at most this many tokens. The default is maxNewTokens of grpo or sft.
                  endEarly:
                    default: false
                    description: If true, a validation of a GRPO job ends as soon as it can neither pass the stop rule nor be among the best.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - message: 'at temperature 0 all samples are the same: raise it, or set samplesPerPrompt to 1'
                  rule: self.samplesPerPrompt == 1 || !has(self.temperature) || self.temperature > 0.0
                - rule: has(self.atStart) == has(oldSelf.atStart) && (!has(self.atStart) || self.atStart == oldSelf.atStart)
                  message: 'atStart cannot be edited: only everySteps can'
                - rule: has(self.samplesPerPrompt) == has(oldSelf.samplesPerPrompt) && (!has(self.samplesPerPrompt) || self.samplesPerPrompt == oldSelf.samplesPerPrompt)
                  message: 'samplesPerPrompt cannot be edited: only everySteps can'
                - rule: has(self.temperature) == has(oldSelf.temperature) && (!has(self.temperature) || self.temperature == oldSelf.temperature)
                  message: 'temperature cannot be edited: only everySteps can'
                - rule: has(self.maxNewTokens) == has(oldSelf.maxNewTokens) && (!has(self.maxNewTokens) || self.maxNewTokens == oldSelf.maxNewTokens)
                  message: 'maxNewTokens cannot be edited: only everySteps can'
                - rule: has(self.endEarly) == has(oldSelf.endEarly) && (!has(self.endEarly) || self.endEarly == oldSelf.endEarly)
                  message: 'endEarly cannot be edited: only everySteps can'
                default:
                  everySteps: 10
                  atStart: true
                  samplesPerPrompt: 1
                  endEarly: false
              stop:
                description: "The stop rule ends the job when validation reaches a threshold, or stops improving.\n\nIt may be edited while the job runs."
                properties:
                  metric:
                    maxLength: 47
                    pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                    type: string
                    description: The rule watches this validation metric, such as accuracy, or reward_NAME for one reward term.
                  threshold:
                    type: number
                    description: The metric must reach this value. Reaching it exactly counts.
                  dataset:
                    maxLength: 40
                    pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                    type: string
                    description: The rule watches this validation set. The default is the first set.
                  direction:
                    enum:
                    - AtLeast
                    - AtMost
                    type: string
                    description: "This says on which side of the threshold the metric passes.\n\nThe default is AtMost for loss, truncation_rate and teacher_kl, and otherwise AtLeast."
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
                    description: "If this is set, such as to 0.95, the metric's one-sided confidence bound at this level must reach the threshold,\nand not just its value."
                    maximum: 1
                  patience:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: "The job ends with NoImprovement after this many validations in a row without a new best value.\n\nThis needs no threshold."
                  minDelta:
                    default: 0
                    description: For patience, a new best value must beat the previous best by more than this.
                    minimum: 0
                    type: number
                  required:
                    default: false
                    description: "If true, a job that ends without reaching the threshold is Failed, with ThresholdMissed.\n\nIts checkpoints are kept."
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
                description: The budget limits the GPU time that may be spent. It may be edited while the job runs.
                properties:
                  gpuHours:
                    description: "All pods of all attempts may use this many GPU-hours together.\n\nThe job saves and ends with BudgetExhausted before it exceeds them."
                    exclusiveMinimum: true
                    maximum: 1000000000.0
                    type: number
                    minimum: 0
                required:
                - gpuHours
                type: object
              checkpoint:
                description: These settings say when checkpoints are written, and which are kept. The last step is always saved.
                properties:
                  everySteps:
                    default: 50
                    description: The job saves a checkpoint at every multiple of this step count.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  everyMinutes:
                    default: 20
                    description: The job also saves a checkpoint before this many minutes of training would be at risk.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  keepLast:
                    default: 2
                    description: This many of the newest checkpoints are kept.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  keepBest:
                    default: 1
                    description: The checkpoints of this many best validated steps are also saved and kept.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                type: object
                default:
                  everySteps: 50
                  everyMinutes: 20
                  keepLast: 2
                  keepBest: 1
              resumeFrom:
                description: "With resumeFrom, the job continues another run, with that run's optimizer state and position in the data.\n\nThe other run is not changed."
                properties:
                  job:
                    maxLength: 253
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                    description: This names an RLJob in the same namespace. This job waits until that job has finished or is suspended.
                  path:
                    maxLength: 2048
                    minLength: 1
                    type: string
                    description: "This is a run folder or one of its checkpoints, as an s3:// or gs:// address or as a path.\n\nA path is relative to storage.uri, or to the root of this job's PersistentVolumeClaim."
                type: object
                x-kubernetes-validations:
                - message: set exactly one of job, path
                  rule: '(has(self.job) ? 1 : 0) + (has(self.path) ? 1 : 0) == 1'
              export:
                description: "With export, the best model and a model card are copied to a destination before the job is Complete.\n\nThe job holds no GPU meanwhile."
                properties:
                  uri:
                    description: "The destination is a folder, s3://BUCKET/FOLDER or hf://OWNER/NAME.\n\nIn a cluster, a relative folder is on the job's PersistentVolumeClaim."
                    maxLength: 2048
                    minLength: 1
                    type: string
                  dtype:
                    default: bfloat16
                    description: "The exported weights, and those that rljob fetch downloads, have this precision. bfloat16 is rounded\nstochastically."
                    enum:
                    - bfloat16
                    - float32
                    type: string
                    maxLength: 8
                  template:
                    type: object
                    description: "This partial pod template is merged into the export pod.\n\nThe container is named export, and inherits the trainer's variables, volumes, service account, tolerations, labels\nand annotations."
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - uri
                type: object
                x-kubernetes-validations:
                - message: uri must be a folder, s3://BUCKET/FOLDER or hf://OWNER/NAME
                  rule: "!self.uri.contains('://') || self.uri.matches('^(s3://[^/ @]+(/.*)?|hf://[^/ @]+/[^/ @]+/?)$')"
              logging:
                description: These settings say what is logged in addition to metrics.jsonl and the Prometheus metrics.
                properties:
                  samples:
                    default: 0
                    description: Each step writes this many completions to samples.jsonl.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  wandb:
                    description: With wandb, metrics are also logged to Weights & Biases. Set WANDB_API_KEY in trainer.template.
                    properties:
                      project:
                        default: rljob
                        description: The run is logged to this project.
                        maxLength: 2048
                        minLength: 1
                        type: string
                      entity:
                        maxLength: 2048
                        minLength: 1
                        type: string
                        description: The project belongs to this team or user.
                    type: object
                  tensorboard:
                    default: false
                    description: If true, TensorBoard events are also written to the run folder.
                    type: boolean
                type: object
                default:
                  samples: 0
                  tensorboard: false
              maxSteps:
                default: 1000
                description: "The job ends at this step, unless the stop rule ends it earlier.\n\nAt 0, the job only validates. It may be edited while the job runs."
                maximum: 2147483647
                minimum: 0
                type: integer
              seed:
                default: 0
                description: This seed fixes the order of the data, newly initialized weights, and sampling by the transformers engine.
                maximum: 2147483647
                minimum: 0
                type: integer
              trainer:
                description: These settings configure the trainer pods, which compute gradients and update the model.
                properties:
                  replicas:
                    default: 1
                    description: The job runs this many trainer pods.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  gpus:
                    default: 1
                    description: Each trainer pod has this many GPUs, with one process (rank) for each. At 0, a pod runs one rank on the CPU.
                    maximum: 72
                    minimum: 0
                    type: integer
                  microBatchTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: "A forward pass has at most this many tokens.\n\nThis affects memory use, and not the results. The default is the most that fits a GPU, or 512 on the CPU."
                  activationCheckpointing:
                    default: false
                    description: "If true, activations are always recomputed in the backward pass.\n\nIf false, they are recomputed only when memory is short."
                    type: boolean
                  expertParallel:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: "This many ranks share the experts of a mixture of experts, and send each token to the rank that has its expert.\n\nThe number must divide the experts and the trainer's ranks. By default, the plan chooses."
                  contextParallel:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: "This many ranks share the tokens of each micro-batch, so that a sequence need not fit on one GPU.\n\nThe number must divide the attention heads and the trainer's ranks. By default, the plan chooses."
                  compile:
                    default: auto
                    description: This says whether to compile the layers and the output head with torch.compile. auto compiles them on GPUs.
                    enum:
                    - auto
                    - always
                    - never
                    type: string
                    maxLength: 6
                  stepTimeoutSeconds:
                    default: 3600
                    description: An attempt fails if a step, a validation, a checkpoint or one stage of its startup takes longer than this.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  template:
                    type: object
                    description: This partial pod template is merged into the trainer pods. The container is named trainer.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                default:
                  replicas: 1
                  gpus: 1
                  activationCheckpointing: false
                  compile: auto
                  stepTimeoutSeconds: 3600
              generation:
                description: "These settings configure the inference engine that samples the rollouts.\n\nA job that generates no text, such as DPO, ignores them."
                properties:
                  engine:
                    default: vllm
                    description: The vllm engine runs as separate servers. The transformers engine runs inside the trainer.
                    enum:
                    - vllm
                    - transformers
                    type: string
                    maxLength: 12
                  replicas:
                    default: 1
                    description: "The job runs this many vLLM pods, or starts with this many under autoscale.\n\nIt may be edited while the job runs, such as with kubectl scale."
                    maximum: 1000
                    minimum: 1
                    type: integer
                  autoscale:
                    description: "With autoscale, vLLM pods are added while the trainer waits for rollouts, and removed while they have time to\nspare."
                    properties:
                      minReplicas:
                        default: 1
                        description: The job keeps at least this many vLLM pods.
                        maximum: 1000
                        minimum: 1
                        type: integer
                      maxReplicas:
                        description: The job has at most this many vLLM pods. Kueue is asked for the quota of all of them.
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
                    description: "Each vLLM server uses this many GPUs, with tensor parallelism.\n\nAt 0 it runs on the CPU, which needs an image with vLLM's CPU build."
                    maximum: 72
                    minimum: 0
                    type: integer
                  colocate:
                    default: false
                    description: "If true, vLLM runs on the GPUs of the trainer pods, and sleeps while they train. replicas and template are then\nignored."
                    type: boolean
                  weightTransfer:
                    enum:
                    - volume
                    - delta
                    - nccl
                    type: string
                    description: "New weights reach the vLLM pods as files on the volume, as only the values that changed (delta), or by an NCCL\nbroadcast from GPU to GPU.\n\nIf this is unset, the job chooses."
                    maxLength: 6
                  args:
                    default: []
                    description: These arguments are added to the vllm serve command.
                    items:
                      maxLength: 2048
                      minLength: 1
                      type: string
                    maxItems: 128
                    type: array
                  template:
                    type: object
                    description: This partial pod template is merged into the vLLM pods. The container is named generation.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                default:
                  engine: vllm
                  replicas: 1
                  gpus: 1
                  colocate: false
                  args: []
              storage:
                description: "These settings say where the checkpoints are kept: on a PersistentVolumeClaim, or in a bucket.\n\nThe claim outlives the job, unless deleteWithJob is set."
                properties:
                  uri:
                    maxLength: 512
                    type: string
                    description: "The run folder is made inside this s3:// or gs:// folder, and the job has no PersistentVolumeClaim.\n\nGive the trainer the credentials in trainer.template."
                  claimName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                    description: The job uses this existing PersistentVolumeClaim. If this is unset, the operator creates a claim.
                  size:
                    maxLength: 20
                    pattern: ^[1-9][0-9]*(\.[0-9]+)?[MGTP]i?$
                    type: string
                    description: A claim that the operator creates has this size. The default is 200Gi.
                  storageClassName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    type: string
                    description: A claim that the operator creates has this StorageClass.
                  accessMode:
                    enum:
                    - ReadWriteOnce
                    - ReadWriteMany
                    type: string
                    description: "A claim that the operator creates has this access mode.\n\nReadWriteOnce puts all pods on one node. It is the default if the job has at most one pod of each kind."
                    maxLength: 13
                  deleteWithJob:
                    default: false
                    description: If true, a claim that the operator creates is deleted with the RLJob, including all checkpoints.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - message: uri must be s3://BUCKET/FOLDER or gs://BUCKET/FOLDER, in lower case up to the folder, whose names may have letters, digits and . _ - = +
                  rule: "!has(self.uri) || self.uri.matches('^(s3|gs)://[a-z0-9][a-z0-9._-]*(/[A-Za-z0-9_=+-][A-Za-z0-9._=+-]*)*/?$')"
                - message: uri keeps the run in a bucket, so it takes none of the settings of a claim
                  rule: '!has(self.uri) || !(has(self.claimName) || has(self.size) || has(self.storageClassName) || has(self.accessMode) || self.deleteWithJob)'
                - message: claimName names an existing claim, so it takes neither size nor storageClassName
                  rule: '!has(self.claimName) || (!has(self.size) && !has(self.storageClassName))'
                - message: claimName names an existing claim, so it takes neither accessMode nor deleteWithJob
                  rule: '!has(self.claimName) || (!has(self.accessMode) && !self.deleteWithJob)'
                default:
                  deleteWithJob: false
              suspend:
                default: false
                description: If true, the job saves a checkpoint and deletes its pods. It resumes when this is false again.
                type: boolean
              suspendAtStep:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: "At this step the job validates, saves a checkpoint and deletes its pods.\n\nIt resumes when this is raised or removed."
              backoffLimit:
                default: 6
                description: The job retries this many failed attempts. Evictions and preemptions do not count.
                maximum: 2147483647
                minimum: 0
                type: integer
              activeDeadlineSeconds:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: The job fails if it has not finished this many seconds after it started or was last resumed.
              ttlSecondsAfterFinished:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: "The RLJob is deleted this many seconds after it finished.\n\nIts checkpoints stay, unless storage.deleteWithJob is set."
            required:
            - model
            type: object
            x-kubernetes-validations:
            - message: set exactly one of grpo, rewardModel, sft, dpo
              rule: '(has(self.grpo) ? 1 : 0) + (has(self.rewardModel) ? 1 : 0) + (has(self.sft) ? 1 : 0) + (has(self.dpo) ? 1 : 0) == 1'
            - message: environment needs grpo
              rule: '!(has(self.environment) || has(self.environments)) || (has(self.grpo))'
            - message: 'rewards: grpo needs at least one, and rewardModel or dpo takes none. A teacher counts as one. So does an environment, unless it has only tools'
              rule: 'size(self.rewards) > 0 ? !(has(self.rewardModel) || has(self.dpo)) : !(has(self.grpo)) || (has(self.environment) ? !has(self.environment.tools) && !has(self.environment.mcp) : has(self.environments) && self.environments.exists(e, !has(e.tools) && !has(e.mcp))) || (has(self.grpo) && has(self.grpo.teacher))'
            - message: no reward may be named environment, which is the name of the environment's own
              rule: "!(has(self.environment) || has(self.environments)) || self.rewards.all(r, !has(r.name) || r.name != 'environment')"
            - message: set environment or environments, not both
              rule: '!has(self.environment) || !has(self.environments)'
            - message: each environment needs its own name
              rule: '!has(self.environments) || self.environments.all(a, self.environments.exists_one(b, a.name == b.name))'
            - message: a set can be in the datasets of only one environment
              rule: '!has(self.environments) || self.environments.all(a, a.datasets.all(name, self.environments.exists_one(b, name in b.datasets)))'
            - message: environments with replicas share their pods, so only one of them may have a template
              rule: '!has(self.environments) || size(self.environments.filter(e, has(e.template))) <= 1'
            - message: a reward's datasets must be names from data.mixture, validation or test, or train for data.train
              rule: self.rewards.all(r, !has(r.datasets) || r.datasets.all(name, (has(self.data.train) && name == 'train') || self.data.validation.exists(s, s.name == name) || self.data.test.exists(s, s.name == name) || (has(self.data.mixture) && self.data.mixture.exists(s, s.name == name))))
            - message: an environment's datasets must be names from data.mixture, validation or test, or train for data.train
              rule: "!has(self.environments) || self.environments.all(e, e.datasets.all(name, (has(self.data.train) && name == 'train') || self.data.validation.exists(s, s.name == name) || self.data.test.exists(s, s.name == name) || (has(self.data.mixture) && self.data.mixture.exists(s, s.name == name))))"
            - message: "each set needs a reward: add its name to a reward's datasets"
              rule: "(size(self.rewards) == 0 && (!has(self.environments) || (has(self.grpo) && has(self.grpo.teacher)))) || (self.data.validation.all(s, ((has(self.environment) ? !has(self.environment.tools) && !has(self.environment.mcp) : has(self.environments) && self.environments.exists(e, !has(e.tools) && !has(e.mcp) && s.name in e.datasets)) || self.rewards.exists(r, (!has(r.datasets) || s.name in r.datasets)))) && self.data.test.all(s, ((has(self.environment) ? !has(self.environment.tools) && !has(self.environment.mcp) : has(self.environments) && self.environments.exists(e, !has(e.tools) && !has(e.mcp) && s.name in e.datasets)) || self.rewards.exists(r, (!has(r.datasets) || s.name in r.datasets)))) && (!has(self.data.mixture) || self.data.mixture.all(s, ((has(self.environment) ? !has(self.environment.tools) && !has(self.environment.mcp) : has(self.environments) && self.environments.exists(e, !has(e.tools) && !has(e.mcp) && s.name in e.datasets)) || self.rewards.exists(r, (!has(r.datasets) || s.name in r.datasets))))) && (!has(self.data.train) || ((has(self.environment) ? !has(self.environment.tools) && !has(self.environment.mcp) : has(self.environments) && self.environments.exists(e, !has(e.tools) && !has(e.mcp) && 'train' in e.datasets)) || self.rewards.exists(r, (!has(r.datasets) || 'train' in r.datasets)))))"
            - message: data needs train or mixture, unless maxSteps is 0
              rule: self.maxSteps == 0 || has(self.data.train) || has(self.data.mixture) || (has(self.environment) && has(self.environment.harbor))
            - message: 'a job with maxSteps: 0 only validates, so it needs a set in data.validation'
              rule: self.maxSteps > 0 || size(self.data.validation) > 0
            - message: 'a job with maxSteps: 0 saves no model, so it has none to export'
              rule: self.maxSteps > 0 || !has(self.export)
            - message: 'stop needs a validation set to measure: add one to data.validation'
              rule: '!has(self.stop) || (!has(self.stop.metric) && !has(self.stop.patience)) || size(self.data.validation) > 0'
            - message: stop.dataset must name one of data.validation
              messageExpression: "'stop.dataset must name one of data.validation: ' + self.data.validation[0].name + (size(self.data.validation) > 1 ? ', ' + self.data.validation[1].name : '') + (size(self.data.validation) > 2 ? ', ' + self.data.validation[2].name : '') + (size(self.data.validation) > 3 ? ', ' + self.data.validation[3].name : '') + (size(self.data.validation) > 4 ? ', ' + self.data.validation[4].name : '') + (size(self.data.validation) > 5 ? ', ' + self.data.validation[5].name : '') + (size(self.data.validation) > 6 ? ', ' + self.data.validation[6].name : '') + (size(self.data.validation) > 7 ? ', ' + self.data.validation[7].name : '')"
              rule: '!has(self.stop) || !has(self.stop.dataset) || self.data.validation.exists(v, v.name == self.stop.dataset)'
            - message: validation.endEarly needs grpo
              rule: '!self.validation.endEarly || has(self.grpo)'
            - message: 'stop.metric: a GRPO job reports only accuracy, reward, pass_at_k, mean_tokens, truncation_rate and reward_NAME. With a teacher there is also teacher_kl'
              rule: "!has(self.stop) || !has(self.stop.metric) || size(self.data.validation) == 0 || !(has(self.grpo) && ((has(self.environment) ? !has(self.environment.tools) && !has(self.environment.mcp) : has(self.environments) && self.environments.exists(e, !has(e.tools) && !has(e.mcp) && (has(self.stop.dataset) ? self.stop.dataset : self.data.validation[0].name) in e.datasets)) || self.rewards.exists(r, (!has(r.datasets) || (has(self.stop.dataset) ? self.stop.dataset : self.data.validation[0].name) in r.datasets) && (has(r.correct) ? r.correct : has(r.math) || has(r.exactMatch) || has(r.regex) || has(r.code))))) || self.stop.metric in ['accuracy', 'reward', 'pass_at_k', 'mean_tokens', 'truncation_rate'] || self.stop.metric.startsWith('reward_') || ((has(self.grpo) && has(self.grpo.teacher)) && self.stop.metric == 'teacher_kl')"
            - message: 'stop.metric: a GRPO job reports only reward, mean_tokens, truncation_rate and reward_NAME, unless a reward of that set says what is correct: give one correct: true. With a teacher there is also teacher_kl'
              rule: "!has(self.stop) || !has(self.stop.metric) || size(self.data.validation) == 0 || !(has(self.grpo) && !((has(self.environment) ? !has(self.environment.tools) && !has(self.environment.mcp) : has(self.environments) && self.environments.exists(e, !has(e.tools) && !has(e.mcp) && (has(self.stop.dataset) ? self.stop.dataset : self.data.validation[0].name) in e.datasets)) || self.rewards.exists(r, (!has(r.datasets) || (has(self.stop.dataset) ? self.stop.dataset : self.data.validation[0].name) in r.datasets) && (has(r.correct) ? r.correct : has(r.math) || has(r.exactMatch) || has(r.regex) || has(r.code))))) || self.stop.metric in ['reward', 'mean_tokens', 'truncation_rate'] || self.stop.metric.startsWith('reward_') || ((has(self.grpo) && has(self.grpo.teacher)) && self.stop.metric == 'teacher_kl')"
            - message: 'stop.metric: a reward-model job reports only accuracy, loss, rewards_chosen_mean, rewards_rejected_mean'
              rule: "!has(self.stop) || !has(self.stop.metric) || size(self.data.validation) == 0 || !(has(self.rewardModel)) || self.stop.metric in ['accuracy', 'loss', 'rewards_chosen_mean', 'rewards_rejected_mean']"
            - message: 'stop.metric: an SFT job reports only accuracy, loss, token_accuracy, reward, pass_at_k, mean_tokens, truncation_rate and reward_NAME'
              rule: "!has(self.stop) || !has(self.stop.metric) || size(self.data.validation) == 0 || !(has(self.sft) && size(self.rewards) > 0 && ((has(self.environment) ? !has(self.environment.tools) && !has(self.environment.mcp) : has(self.environments) && self.environments.exists(e, !has(e.tools) && !has(e.mcp) && (has(self.stop.dataset) ? self.stop.dataset : self.data.validation[0].name) in e.datasets)) || self.rewards.exists(r, (!has(r.datasets) || (has(self.stop.dataset) ? self.stop.dataset : self.data.validation[0].name) in r.datasets) && (has(r.correct) ? r.correct : has(r.math) || has(r.exactMatch) || has(r.regex) || has(r.code))))) || self.stop.metric in ['accuracy', 'loss', 'token_accuracy', 'reward', 'pass_at_k', 'mean_tokens', 'truncation_rate'] || self.stop.metric.startsWith('reward_') || ((has(self.grpo) && has(self.grpo.teacher)) && self.stop.metric == 'teacher_kl')"
            - message: 'stop.metric: an SFT job reports only loss, token_accuracy, reward, mean_tokens, truncation_rate and reward_NAME, unless a reward of that set says what is correct: give one correct: true'
              rule: "!has(self.stop) || !has(self.stop.metric) || size(self.data.validation) == 0 || !(has(self.sft) && size(self.rewards) > 0 && !((has(self.environment) ? !has(self.environment.tools) && !has(self.environment.mcp) : has(self.environments) && self.environments.exists(e, !has(e.tools) && !has(e.mcp) && (has(self.stop.dataset) ? self.stop.dataset : self.data.validation[0].name) in e.datasets)) || self.rewards.exists(r, (!has(r.datasets) || (has(self.stop.dataset) ? self.stop.dataset : self.data.validation[0].name) in r.datasets) && (has(r.correct) ? r.correct : has(r.math) || has(r.exactMatch) || has(r.regex) || has(r.code))))) || self.stop.metric in ['loss', 'token_accuracy', 'reward', 'mean_tokens', 'truncation_rate'] || self.stop.metric.startsWith('reward_') || ((has(self.grpo) && has(self.grpo.teacher)) && self.stop.metric == 'teacher_kl')"
            - message: 'stop.metric: an SFT job reports only loss, token_accuracy, unless it has rewards'
              rule: "!has(self.stop) || !has(self.stop.metric) || size(self.data.validation) == 0 || !(has(self.sft) && size(self.rewards) == 0) || self.stop.metric in ['loss', 'token_accuracy']"
            - message: 'stop.metric: a DPO job reports only accuracy, loss, margin'
              rule: "!has(self.stop) || !has(self.stop.metric) || size(self.data.validation) == 0 || !(has(self.dpo)) || self.stop.metric in ['accuracy', 'loss', 'margin']"
            - message: 'stop.metric: in reward_NAME, NAME must be the name of exactly one reward, which applies to that set'
              rule: "!has(self.stop) || !has(self.stop.metric) || size(self.data.validation) == 0 || !self.stop.metric.startsWith('reward_') || ((has(self.environment) ? !has(self.environment.tools) && !has(self.environment.mcp) : has(self.environments) && self.environments.exists(e, !has(e.tools) && !has(e.mcp) && (has(self.stop.dataset) ? self.stop.dataset : self.data.validation[0].name) in e.datasets)) && self.stop.metric == 'reward_environment') || (self.rewards.exists_one(r, self.stop.metric == 'reward_' + (has(r.name) ? r.name : has(r.math) ? 'math' : has(r.exactMatch) ? 'exactMatch' : has(r.regex) ? 'regex' : has(r.model) ? 'model' : has(r.python) ? 'python' : has(r.judge) ? 'judge' : has(r.http) ? 'http' : has(r.code) ? 'code' : '')) && self.rewards.exists(r, self.stop.metric == 'reward_' + (has(r.name) ? r.name : has(r.math) ? 'math' : has(r.exactMatch) ? 'exactMatch' : has(r.regex) ? 'regex' : has(r.model) ? 'model' : has(r.python) ? 'python' : has(r.judge) ? 'judge' : has(r.http) ? 'http' : has(r.code) ? 'code' : '') && (!has(r.datasets) || (has(self.stop.dataset) ? self.stop.dataset : self.data.validation[0].name) in r.datasets)))"
            - message: stop.consecutive is more than the validations that maxSteps and validation.everySteps allow
              rule: '!has(self.stop) || !has(self.stop.metric) || self.stop.consecutive == 1 || self.stop.consecutive <= (self.validation.atStart ? 1 : 0) + (self.maxSteps + self.validation.everySteps - 1) / self.validation.everySteps'
            - message: 'generation.weightTransfer: nccl needs the vllm engine, GPUs on both sides, and no LoRA'
              rule: "!(has(self.generation.weightTransfer) && self.generation.weightTransfer == 'nccl') || (self.generation.engine == 'vllm' && self.generation.gpus > 0 && self.trainer.gpus > 0 && !has(self.model.lora))"
            - message: 'generation.colocate needs the vllm engine, and takes no weightTransfer: the GPUs are shared'
              rule: "!self.generation.colocate || (self.generation.engine == 'vllm' && !(has(self.generation.weightTransfer) && self.generation.weightTransfer == 'nccl'))"
            - message: 'generation.weightTransfer: volume needs a volume, and a job with storage.uri has none. Unset it'
              rule: "!has(self.storage.uri) || !(has(self.generation.weightTransfer) && self.generation.weightTransfer == 'volume')"
            - message: a job with storage.uri has no volume, so export.uri cannot be a relative folder
              rule: "!has(self.storage.uri) || !has(self.export) || self.export.uri.contains('://') || self.export.uri.startsWith('/')"
            - message: 'generation.colocate: trainer.gpus must be a multiple of generation.gpus, the GPUs of one vLLM server'
              rule: '!self.generation.colocate || self.generation.gpus == 0 || self.trainer.gpus % self.generation.gpus == 0'
            - message: 'generation.autoscale needs vLLM in pods of its own, and an asynchronous job: set grpo.maxStaleness'
              rule: "!has(self.generation.autoscale) || (self.generation.engine == 'vllm' && !self.generation.colocate && has(self.grpo) && self.grpo.maxStaleness > 0)"
            - rule: has(self.model) == has(oldSelf.model) && (!has(self.model) || self.model == oldSelf.model)
              message: 'model cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, optimizer, validation.everySteps, checkpoint, logging, errorPolicy can'
            - rule: has(self.data) == has(oldSelf.data) && (!has(self.data) || self.data == oldSelf.data)
              message: 'data cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, optimizer, validation.everySteps, checkpoint, logging, errorPolicy can'
            - rule: has(self.grpo) == has(oldSelf.grpo) && (!has(self.grpo) || self.grpo == oldSelf.grpo)
              message: 'grpo cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, optimizer, validation.everySteps, checkpoint, logging, errorPolicy can'
            - rule: has(self.rewardModel) == has(oldSelf.rewardModel) && (!has(self.rewardModel) || self.rewardModel == oldSelf.rewardModel)
              message: 'rewardModel cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, optimizer, validation.everySteps, checkpoint, logging, errorPolicy can'
            - rule: has(self.sft) == has(oldSelf.sft) && (!has(self.sft) || self.sft == oldSelf.sft)
              message: 'sft cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, optimizer, validation.everySteps, checkpoint, logging, errorPolicy can'
            - rule: has(self.dpo) == has(oldSelf.dpo) && (!has(self.dpo) || self.dpo == oldSelf.dpo)
              message: 'dpo cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, optimizer, validation.everySteps, checkpoint, logging, errorPolicy can'
            - rule: has(self.rewards) == has(oldSelf.rewards) && (!has(self.rewards) || self.rewards == oldSelf.rewards)
              message: 'rewards cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, optimizer, validation.everySteps, checkpoint, logging, errorPolicy can'
            - rule: has(self.environment) == has(oldSelf.environment) && (!has(self.environment) || self.environment == oldSelf.environment)
              message: 'environment cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, optimizer, validation.everySteps, checkpoint, logging, errorPolicy can'
            - rule: has(self.environments) == has(oldSelf.environments) && (!has(self.environments) || self.environments == oldSelf.environments)
              message: 'environments cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, optimizer, validation.everySteps, checkpoint, logging, errorPolicy can'
            - rule: has(self.sandbox) == has(oldSelf.sandbox) && (!has(self.sandbox) || self.sandbox == oldSelf.sandbox)
              message: 'sandbox cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, optimizer, validation.everySteps, checkpoint, logging, errorPolicy can'
            - rule: has(self.packages) == has(oldSelf.packages) && (!has(self.packages) || self.packages == oldSelf.packages)
              message: 'packages cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, optimizer, validation.everySteps, checkpoint, logging, errorPolicy can'
            - rule: has(self.resumeFrom) == has(oldSelf.resumeFrom) && (!has(self.resumeFrom) || self.resumeFrom == oldSelf.resumeFrom)
              message: 'resumeFrom cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, optimizer, validation.everySteps, checkpoint, logging, errorPolicy can'
            - rule: has(self.seed) == has(oldSelf.seed) && (!has(self.seed) || self.seed == oldSelf.seed)
              message: 'seed cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, optimizer, validation.everySteps, checkpoint, logging, errorPolicy can'
            - rule: has(self.storage) == has(oldSelf.storage) && (!has(self.storage) || self.storage == oldSelf.storage)
              message: 'storage cannot be edited: only stop, maxSteps, budget, suspend, suspendAtStep, backoffLimit, activeDeadlineSeconds, ttlSecondsAfterFinished, export, trainer, generation, optimizer, validation.everySteps, checkpoint, logging, errorPolicy can'
          status:
            description: The status says what the job is doing, and what it has reached.
            properties:
              step:
                type: integer
                description: This is the last training step that has finished.
              validation:
                description: This is the result of the latest validation.
                properties:
                  step:
                    description: The validation measured the model of this step.
                    type: integer
                  value:
                    type: number
                    description: The stop metric had this value.
                  bound:
                    type: number
                    description: With stop.confidence, this confidence bound on the stop metric is what must reach the threshold.
                  metrics:
                    description: These are the metrics of each validation set.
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
                description: These are the metrics of each test set, for the model that ships.
                additionalProperties:
                  type: object
                  additionalProperties:
                    type: number
              best:
                description: "This describes the model that ships, which is the one that is exported or fetched.\n\nIt is from the step that passed the threshold, or else from the best saved step, which may be step 0."
                properties:
                  step:
                    description: The model is from this step.
                    type: integer
                  value:
                    description: The stop metric had this value for the model.
                    type: number
                  checkpoint:
                    description: The model's checkpoint is in this folder, relative to the run folder.
                    type: string
                  startValue:
                    type: number
                    description: The stop metric had this value at step 0, if it was measured then.
                  rows:
                    exclusiveMaximum: true
                    minimum: 0
                    type: integer
                    description: The value was measured on this many distinct rows.
                    maximum: 2147483648
                required:
                - step
                - value
                - checkpoint
                type: object
              checkpoint:
                type: string
                description: The newest checkpoint is in this folder, relative to the run folder.
              metrics:
                type: object
                description: "These are the last step's train, rollout and performance metrics.\n\nWhile an attempt runs, they are only the few that `rljob watch` shows."
                additionalProperties:
                  type: object
                  additionalProperties:
                    type: number
              warnings:
                items:
                  type: string
                type: array
                description: These are the trainer's warnings, such as about rows that it skipped.
              plan:
                description: This is the memory plan that the trainer made for its model and GPUs, in the same way as `rljob plan`.
                properties:
                  peakGiB:
                    description: One rank expects to use at most this much memory.
                    type: number
                  microBatchTokens:
                    description: A forward pass had at most this many tokens at the start of the attempt.
                    type: integer
                  activationCheckpointing:
                    description: If true, activations were recomputed in the backward pass at the start of the attempt.
                    type: boolean
                  hostMemoryGiB:
                    description: A trainer pod needs this much host memory. The pods of later attempts request it.
                    maximum: 1048576
                    minimum: 0
                    type: integer
                  contextParallel:
                    default: 1
                    description: This many ranks share the tokens of each micro-batch.
                    type: integer
                  expertParallel:
                    default: 1
                    description: This many ranks share the experts of a mixture of experts.
                    type: integer
                required:
                - peakGiB
                - microBatchTokens
                - activationCheckpointing
                - hostMemoryGiB
                type: object
              decidedBy:
                type: object
                description: This lists, for each validation set, the rewards that decide its accuracy.
                additionalProperties:
                  items:
                    type: string
                  type: array
              activity:
                description: These totals say how the attempt has spent its time since it began to train. Each total only grows.
                properties:
                  steps:
                    default: 0
                    description: The attempt has made this many steps.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  tokens:
                    default: 0
                    description: The attempt has trained on this many tokens.
                    maximum: 1000000000000000.0
                    minimum: 0
                    type: number
                  seconds:
                    default: 0
                    description: This many seconds have passed in all.
                    maximum: 1000000000000000.0
                    minimum: 0
                    type: number
                  validatingSeconds:
                    default: 0
                    description: Validations took this many seconds.
                    maximum: 1000000000000000.0
                    minimum: 0
                    type: number
                  waitingSeconds:
                    default: 0
                    description: The trainer waited this many seconds for rollouts.
                    maximum: 1000000000000000.0
                    minimum: 0
                    type: number
                  generatingSeconds:
                    default: 0
                    description: At least one rollout was running for this many seconds. For the rest of the time, the rollout buffer was full.
                    maximum: 1000000000000000.0
                    minimum: 0
                    type: number
                type: object
              forecast:
                description: This is a range for what is still needed to reach the threshold. It is absent while the curve says too little.
                properties:
                  stepsLow:
                    description: The job is likely to need at least this many more steps.
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  stepsHigh:
                    description: The job is likely to need at most this many more steps.
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  gpuHoursLow:
                    minimum: 0
                    type: number
                    description: These are the GPU-hours of stepsLow, at the pace of the current attempt.
                  gpuHoursHigh:
                    minimum: 0
                    type: number
                    description: These are the GPU-hours of stepsHigh, at the pace of the current attempt.
                required:
                - stepsLow
                - stepsHigh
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
                description: The phase is Pending, Starting, Running, Suspended, Complete or Failed.
                maxLength: 9
              conditions:
                items:
                  description: A Condition states one fact about a job or a sweep.
                  properties:
                    type:
                      description: The type is Running, Suspended, Complete, Failed, Reconciling, Stalled or SharedStorage.
                      type: string
                    status:
                      description: This says whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                      maxLength: 5
                    reason:
                      description: This gives the condition's cause in one word.
                      type: string
                    message:
                      description: This gives the condition's cause in a sentence.
                      type: string
                    lastTransitionTime:
                      description: The condition's status last changed at this time.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                  type: object
                type: array
                description: These are standard Kubernetes conditions. The Running condition always gives the reason for the phase.
              completionTime:
                type: string
                description: The phase became Complete or Failed at this time.
              observedGeneration:
                type: integer
                description: This status reflects the spec of this metadata.generation.
              attempts:
                type: integer
                description: The job's pods have been started this many times. Each start is called an attempt.
              failures:
                type: integer
                description: This many attempts have failed in a way that counts against backoffLimit.
              releases:
                type: integer
                description: "Since the last training step, this many attempts have released their pods because the cluster lacked room.\n\nEach release doubles the wait before the next attempt."
              lastFailure:
                type: string
                description: This says why the last attempt ended early.
              retryTime:
                type: string
                description: The next attempt starts no earlier than this time. It is set only between attempts.
              image:
                type: string
                description: The current attempt runs this image. An upgrade of the operator does not change it.
              modelParameters:
                type: integer
                description: "The model has this many parameters.\n\nThey are counted only if the trainer's memory request depends on them. 0 means that the count failed."
              startedWith:
                description: "This records the settings that the newest attempt started with.\n\nThe attempt keeps them even if the spec is edited."
                properties:
                  spec:
                    description: "These are the spec's fields whose edits take effect in the next attempt.\n\nFields at their defaults are left out, but the section optimizer is always there."
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  adopted:
                    default: false
                    description: Only an earlier release of the operator sets this, for an attempt that it took over from the first release.
                    type: boolean
                required:
                - spec
                type: object
              workload:
                type: string
                description: This Kueue Workload holds the job's quota, or its place in the queue.
              admittedTime:
                type: string
                description: Kueue admitted the current attempt at this time.
              admittedSeconds:
                type: integer
                description: Earlier attempts were admitted for this many seconds, which count against Kueue's maximum execution time.
              topologyLevel:
                type: string
                description: Kueue is asked to keep the pods that share a ReadWriteOnce claim in one domain of this topology level.
              runFolder:
                description: The run folder holds the job's checkpoints, metrics and logs.
                properties:
                  claimName:
                    type: string
                    description: The folder is on this PersistentVolumeClaim.
                  uri:
                    type: string
                    description: The folder is under this address in a bucket.
                  path:
                    description: This is the folder's path, relative to the root of the volume or to uri.
                    type: string
                required:
                - path
                type: object
              claimUid:
                type: string
                description: "This is the uid of the PersistentVolumeClaim that holds the run folder.\n\nIt tells that claim from a later one with the same name."
              reader:
                description: This configures the small pod through which `rljob fetch`, `logs` and `report` read the volume.
                properties:
                  image:
                    description: The reader pod runs this image.
                    type: string
                  imagePullSecrets:
                    default: []
                    description: The image is pulled with these Secrets.
                    items:
                      type: string
                    type: array
                required:
                - image
                type: object
              resumedFrom:
                description: This is the run folder of the job that resumeFrom.job names.
                properties:
                  claimName:
                    type: string
                    description: The folder is on this PersistentVolumeClaim.
                  uri:
                    type: string
                    description: The folder is under this address in a bucket.
                  path:
                    description: This is the folder's path, relative to the root of the volume or to uri.
                    type: string
                required:
                - path
                type: object
              rewardModels:
                type: object
                description: These folders hold the models of the rewards that have fromJob, by the name of that job.
                additionalProperties:
                  description: A Location names a folder, on a volume or in a bucket.
                  properties:
                    claimName:
                      type: string
                      description: The folder is on this PersistentVolumeClaim.
                    uri:
                      type: string
                      description: The folder is under this address in a bucket.
                    path:
                      description: This is the folder's path, relative to the root of the volume or to uri.
                      type: string
                  required:
                  - path
                  type: object
              policyRuns:
                type: object
                description: These are the run folders of the jobs that model.fromJob and the teacher's fromJob name.
                additionalProperties:
                  description: A Location names a folder, on a volume or in a bucket.
                  properties:
                    claimName:
                      type: string
                      description: The folder is on this PersistentVolumeClaim.
                    uri:
                      type: string
                      description: The folder is under this address in a bucket.
                    path:
                      description: This is the folder's path, relative to the root of the volume or to uri.
                      type: string
                  required:
                  - path
                  type: object
              ending:
                description: "This says how training ended.\n\nIt is set when an export begins, and becomes the condition Complete when the export is done."
                properties:
                  reason:
                    description: This gives the cause of the ending in one word.
                    type: string
                  message:
                    description: This gives the cause of the ending in a sentence.
                    type: string
                required:
                - reason
                - message
                type: object
              delivery:
                description: This describes the newest Kubernetes Job that was created to export the model.
                properties:
                  number:
                    description: The Job's name ends in this number.
                    type: integer
                  settings:
                    description: This is a digest of spec.export and trainer.template, as they were when the Job was created.
                    type: string
                  isRepeat:
                    default: false
                    description: If true, the previous Job had the same settings, but its pod reported a different destination.
                    type: boolean
                required:
                - number
                - settings
                type: object
              exportedTo:
                type: string
                description: The model was exported to this destination, as the export's pod reported it.
              startTime:
                type: string
                description: The job started, or was last resumed, at this time.
              suspendedAtStep:
                type: integer
                description: The last attempt ended at this step because of suspendAtStep.
              gpuSeconds:
                type: integer
                description: "This is the job's cost over all pods and attempts.\n\nEach pod adds its GPUs times the seconds from its placement on a node to its end."
              gpuHours:
                type: number
                description: This is gpuSeconds in hours.
              idleShare:
                type: number
                description: For this share of gpuSeconds, pods were starting, ending, or waiting for other pods.
              gpuAccount:
                description: This records how far gpuSeconds has been counted, so that a restarted operator can continue the count.
                properties:
                  time:
                    description: gpuSeconds has been counted up to this time.
                    type: string
                  pods:
                    default: []
                    description: These pods with GPUs existed at the time of the count.
                    items:
                      description: A CountedPod is a pod whose GPU time is included in gpuSeconds.
                      properties:
                        name:
                          description: This is the pod's name.
                          type: string
                        uid:
                          description: This is the pod's uid.
                          type: string
                        gpus:
                          description: The pod holds this many GPUs. The number is 0 once the pod has ended.
                          type: integer
                        deletionTime:
                          type: string
                          description: The pod's grace period ends at this time. It is set once the pod is being deleted.
                      required:
                      - name
                      - uid
                      - gpus
                      type: object
                    type: array
                  busySeconds:
                    default: 0
                    description: This many of the gpuSeconds were not idle.
                    type: number
                required:
                - time
                type: object
              knownBudget:
                description: "This is the budget as the operator last saw it.\n\nThe operator uses it to notice that the budget has been raised."
                properties:
                  gpuHours:
                    type: number
                    description: This is the last seen value of budget.gpuHours. It is unset once the budget has been removed.
                  raisedTime:
                    type: string
                    description: "The budget was last raised or removed at this time.\n\nIt is set while the trainer may still go by the lower budget."
                type: object
              generationReplicas:
                type: integer
                description: This many vLLM pods exist. The scale subresource reports this number.
              autoscale:
                description: This holds the decision and the state of generation.autoscale, which decides after each window of a few steps.
                properties:
                  replicas:
                    description: The job should have this many vLLM pods now.
                    type: integer
                  askedFor:
                    description: The autoscaler started from this value of generation.replicas. An edit of that field resets the autoscaler.
                    type: integer
                  windowStart:
                    description: The attempt's activity had these totals at the start of the current window.
                    properties:
                      steps:
                        default: 0
                        description: The attempt has made this many steps.
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                      tokens:
                        default: 0
                        description: The attempt has trained on this many tokens.
                        maximum: 1000000000000000.0
                        minimum: 0
                        type: number
                      seconds:
                        default: 0
                        description: This many seconds have passed in all.
                        maximum: 1000000000000000.0
                        minimum: 0
                        type: number
                      validatingSeconds:
                        default: 0
                        description: Validations took this many seconds.
                        maximum: 1000000000000000.0
                        minimum: 0
                        type: number
                      waitingSeconds:
                        default: 0
                        description: The trainer waited this many seconds for rollouts.
                        maximum: 1000000000000000.0
                        minimum: 0
                        type: number
                      generatingSeconds:
                        default: 0
                        description: At least one rollout was running for this many seconds. For the rest of the time, the rollout buffer was full.
                        maximum: 1000000000000000.0
                        minimum: 0
                        type: number
                    type: object
                  isSettled:
                    default: false
                    description: If true, all vLLM pods were ready at the start of the current window.
                    type: boolean
                  spareWindows:
                    default: 0
                    description: Fewer vLLM pods would have been enough in this many consecutive windows.
                    type: integer
                  enough:
                    default: 0
                    description: This many vLLM pods would have been enough in all of the spareWindows.
                    type: integer
                  growth:
                    description: This records the state before replicas were added, so that the autoscaler can tell whether they helped.
                    properties:
                      replicas:
                        description: The job had this many vLLM pods before more were added.
                        type: integer
                      tokensPerSecond:
                        description: The job's throughput was this many tokens a second before pods were added.
                        type: number
                    required:
                    - replicas
                    - tokensPerSecond
                    type: object
                  futileAtTokens:
                    type: number
                    description: More vLLM pods did not help when a step had this many tokens.
                required:
                - replicas
                - askedFor
                type: object
            type: object
            default:
              observedGeneration: -1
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
