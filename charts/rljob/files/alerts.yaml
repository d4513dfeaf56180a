groups:
  - name: rljob
    rules:
      - alert: RLJobNoProgress
        expr: |
          max by (namespace, rljob) (changes(rljob_step[30m])) == 0
            and on (namespace, rljob) rljob_operator_gpus{phase="Running"}
            and on (namespace, rljob) rljob_operator_gpus{phase="Running"} offset 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} has finished no step for 30 minutes."
      - alert: RLJobLogProbabilityMismatch
        expr: |
          sum by (namespace, rljob) (rate(rljob_token_token_mult_prob_error_sum[15m]))
            / sum by (namespace, rljob) (rate(rljob_token_token_mult_prob_error_count[15m])) > 1.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} trains on other probabilities than its engine sampled from."
      - alert: RLJobEntropyCollapse
        expr: |
          max by (namespace, rljob) (avg_over_time(rljob_train_approx_entropy[15m]))
            < 0.1 * max by (namespace, rljob) (quantile_over_time(0.9, rljob_train_approx_entropy[12h]))
            and on (namespace, rljob) rljob_operator_gpus{phase="Running"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} has lost nine tenths of its entropy."
      - alert: RLJobNoLearningSignal
        expr: |
          max by (namespace, rljob) (rljob_rollout_zero_advantage_rate) > 0.95
            and on (namespace, rljob) rljob_operator_gpus{phase="Running"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} learns from fewer than 5% of its answers."
      - alert: RLJobTruncatedAnswers
        expr: |
          max by (namespace, rljob) (rljob_rollout_truncation_rate) > 0.25
            and on (namespace, rljob) rljob_operator_gpus{phase="Running"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} has over a quarter of its answers cut off."
      - alert: RLJobRestartLoop
        expr: max by (namespace, rljob) (increase(rljob_operator_attempt_failures_total[1h])) > 2.5
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} has failed three times within an hour."
      - alert: RLJobIdleGPUs
        expr: sum by (namespace, rljob) (rljob_operator_gpus{phase!="Running"}) > 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.rljob }} has held GPUs for 30 minutes without training."
