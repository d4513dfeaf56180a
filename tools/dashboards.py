"""Builds the Helm chart's Grafana dashboards."""

from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import StackingMode
from grafana_foundation_sdk.models.dashboard import DataSourceRef, DynamicConfigValue, VariableRefresh
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
JOB = '{namespace="$namespace", rljob="$rljob"}'
WINDOW = "[$window]"  # Steps can be minutes apart, which is longer than Grafana's own rate interval.


def _last(name: str, by: str = "") -> str:
    """Returns a query that draws one line for a job, whether its trainer or the operator served the value."""
    return f"max by ({by}) ({name}{JOB})"


def _rate(name: str, by: str = "") -> str:
    return f"sum by ({by}) (rate({name}{JOB}{WINDOW}))"


def _per_token(name: str) -> str:
    return f"{_rate(f'rljob_token_{name}_sum')} / {_rate(f'rljob_token_{name}_count')}"


def _panel(
    kind: Any, title: str, unit: str, reading: str, queries: dict[str, str], span: int = 8, height: int = 8
) -> Any:
    panel = kind.Panel().title(title).description(reading).unit(unit).datasource(SOURCE).span(span).height(height)
    for letter, (legend, expression) in zip("ABCDEF", queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(letter).expr(expression).legend_format(legend)
        panel.with_target(query.format(PromQueryFormat.HEATMAP) if kind is heatmap else query)
    return panel


def _lines(title: str, unit: str, reading: str, queries: dict[str, str], span: int = 8) -> Any:
    return _panel(timeseries, title, unit, reading, queries, span)


def _number(title: str, unit: str, reading: str, expression: str) -> Any:
    return _panel(stat, title, unit, reading, {title: expression}, span=4, height=4)


def _heat(title: str, name: str, reading: str) -> Any:
    buckets = f"sum by (le) (increase(rljob_{name}_bucket{JOB}{WINDOW}))"
    return _panel(heatmap, title, "short", reading, {"{{le}}": buckets}).calculate(False)


def _stacked(panel: Any) -> Any:
    return panel.stacking(common.StackingConfig().mode(StackingMode.NORMAL)).fill_opacity(60)


def _banded(panel: Any) -> Any:
    """Fills the space between the series named upper and lower."""
    edge = [DynamicConfigValue("custom.lineWidth", 0), DynamicConfigValue("custom.showPoints", "never")]
    fill = [DynamicConfigValue("custom.fillBelowTo", "lower"), DynamicConfigValue("custom.fillOpacity", 20)]
    return panel.override_by_name("upper", edge + fill).override_by_name("lower", edge)


def _board(uid: str, title: str, rows: dict[str, list[Any]], variables: list[Any]) -> str:
    board = dashboard.Dashboard(title).uid(uid).tags(["rljob"]).refresh("30s").time("now-6h", "now")
    for variable in (dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"), *variables):
        board.with_variable(variable)
    for name, panels in rows.items():
        board.with_row(dashboard.Row(name))
        for panel in panels:
            board.with_panel(panel)
    built = board.build()
    # Links name a panel by its id, and Grafana can lose panels that share an id.
    for number, each in enumerate(built.panels or [], start=1):
        each.id_val = number
    return str(JSONEncoder(sort_keys=True, indent=1).encode(built)) + "\n"


def _choice(label: str, series: str) -> Any:
    variable = dashboard.QueryVariable(label).datasource(SOURCE).query(f"label_values({series}, {label})")
    return variable.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)


def _job() -> str:
    by_set = "dataset, metric"
    threshold = _last("rljob_stop_threshold", "dataset, metric")
    watched = f"{_last('rljob_validation', by_set)} and ({threshold} or {_last('rljob_stop_value', by_set)})"
    mismatch = _last("rljob_train_token_mult_prob_error")
    validation = 'max by (dataset, metric) (rljob_validation{{namespace="$namespace", rljob="$rljob", metric{}}})'
    quality = validation.format('!~"mean_tokens|generated_tokens|rows|rows_unmeasured|.+_stderr"')
    errors = validation.format('=~".+_stderr"')
    reach = f'2 * label_replace({errors}, "metric", "$1", "metric", "(.+)_stderr")'
    hours = f"{_last('rljob_operator_gpu_seconds_total')} / 3600"
    rows = {
        "At a glance": [
            _number("Step", "none", "This is the last training step that has finished.", _last("rljob_step")),
            _number("Stop metric", "short", "This is the value of the stop metric at the last validation.", watched),
            _number("Threshold", "short", "The job stops when the stop metric reaches this value.", threshold),
            _number(
                "Time to maxSteps (estimate)",
                "s",
                "At the current pace, the job needs this long to reach maxSteps. It may reach its threshold sooner.",
                f"({_last('rljob_max_steps')} - {_last('rljob_step')}) / (max(deriv(rljob_step{JOB}{WINDOW})) > 0)",
            ),
            _number(
                "Engine mismatch",
                "none",
                "This compares the probabilities that the trainer and the inference engine give the same tokens. A"
                " value from 1 to 1.05 is healthy.",
                mismatch,
            ).decimals(4),
            _number(
                "Failed attempts",
                "none",
                "This many attempts have failed and count against backoffLimit. A healthy job has none.",
                _last("rljob_operator_attempt_failures_total"),
            ),
        ],
        "What does it cost?": [
            _lines(
                "GPU-hours",
                "short",
                "The job has used this many GPU-hours, over all pods and attempts. A job with a budget saves and ends"
                " before it exceeds the budget.",
                {"spent": hours, "budget": f"{_last('rljob_operator_budget_gpu_seconds')} / 3600"},
            ),
            _lines(
                "Forecast: steps left",
                "none",
                "The job is likely to reach its threshold after a number of further steps between these two lines."
                " The lines are missing while the validation curve says too little.",
                {"{{end}}": _last("rljob_operator_forecast_steps", "end")},
            ),
            _lines(
                "Forecast: GPU-hours left",
                "short",
                "These are the GPU-hours that the steps of the forecast take, at the job's present pace.",
                {"{{end}}": _last("rljob_operator_forecast_gpu_hours", "end")},
            ),
            _lines(
                "Sampled tokens",
                "short",
                "The last step sampled this many tokens, including those of dropped groups, and so did the last"
                " validation of each set. Compare them with the tokens that had something to teach.",
                {
                    "step": _last("rljob_rollout_generated_tokens"),
                    "with a gradient": _last("rljob_train_scored_tokens"),
                    "validation on {{dataset}}": validation.format('="generated_tokens"'),
                },
            ),
            _lines(
                "Idle share",
                "percentunit",
                "For this share of the GPU time so far, pods were starting, ending, or waiting for other pods.",
                {"idle": _last("rljob_operator_idle_share")},
            ),
            _lines(
                "vLLM replicas",
                "none",
                "The job has this many vLLM pods. With generation.autoscale, their number follows the load.",
                {"replicas": _last("rljob_operator_generation_replicas")},
            ),
        ],
        "Is it learning?": [
            _banded(
                _lines(
                    "Validation against the threshold",
                    "short",
                    "The band spans two standard errors on each side of the stop metric. The job ends when the line"
                    " named decisive meets the threshold. That line is the metric itself or, with stop.confidence, its"
                    " confidence bound.",
                    {
                        "{{dataset}} {{metric}}": watched,
                        "threshold": threshold,
                        "decisive": f"{_last('rljob_stop_bound', by_set)} or ({watched})",
                        "upper": f"({watched}) + {reach}",
                        "lower": f"({watched}) - {reach}",
                    },
                )
            ),
            _lines(
                "Reward",
                "short",
                "The lines show the mean reward of the completions that were trained on, in total and for each reward"
                " term. The total should rise.",
                {
                    "total": _last("rljob_rollout_reward_mean"),
                    "total, with dropped groups": _last("rljob_rollout_reward_mean_all"),
                    "{{reward}}": _last("rljob_rollout_reward_by_name", "reward"),
                },
            ),
            _lines(
                "Reward by training set",
                "short",
                "Each line is the mean reward on one set of data.mixture. A set whose line stays flat may be too"
                " hard, or may need more weight.",
                {"{{dataset}}": _last("rljob_rollout_reward_by_dataset", "dataset")},
            ),
            _lines(
                "All validation metrics",
                "short",
                "Each line is one metric of one validation set. If one set falls while another rises, the model may"
                " be overfitting.",
                {"{{dataset}} {{metric}}": quality},
            ),
            _lines(
                "Completions that teach nothing",
                "percentunit",
                "These shares of the completions gave no gradient, were cut off, or failed. Near 100%, the task is"
                " too easy or too hard, or maxNewTokens is too low. An outage above errorPolicy.maxRate ends the"
                " attempt.",
                {
                    "zero advantage": _last("rljob_rollout_zero_advantage_rate"),
                    "truncated": _last("rljob_rollout_truncation_rate"),
                    "left out by an outage": _last("rljob_rollout_error_rate"),
                    "failed on its own reply": _last("rljob_rollout_reply_error_rate"),
                    "retried": _last("rljob_rollout_retry_rate"),
                },
            ),
            _lines(
                "Entropy",
                "short",
                "This is the entropy of the model's next-token distribution, in nats per token. A fall to 0 means"
                " that the model has stopped exploring.",
                {"entropy": _per_token("entropy")},
            ),
            _lines(
                "Loss and gradient norm",
                "short",
                "The lines show the training loss and the norm of the gradient. A spike in the norm comes before most"
                " collapses of training.",
                {"loss": _last("rljob_train_loss"), "gradient norm": _last("rljob_train_grad_norm")},
            ),
        ],
        "Mixtures of experts": [
            _lines(
                "Expert imbalance",
                "short",
                "This is the number of tokens that the busiest expert got, divided by the mean over the experts. If it"
                " keeps rising, the routers are collapsing onto a few experts: set optimizer.routerBalance.",
                {"busiest over mean": _last("rljob_train_expert_imbalance")},
            ),
            _lines(
                "Router agreement",
                "percentunit",
                "The trainer's routers would themselves have made this share of the sampler's choices of experts."
                " Router replay trains through the sampler's choices either way.",
                {"agreement": _last("rljob_train_router_agreement")},
            ),
        ],
        "SFT, DPO and distillation": [
            _lines(
                "Token accuracy (SFT)",
                "percentunit",
                "The model would itself have chosen this share of the tokens that it trains on. If this is far above"
                " the token accuracy of validation, the model is overfitting.",
                {"training": _last("rljob_train_token_accuracy")},
            ),
            _lines(
                "Preferences (DPO)",
                "short",
                "The margin between the implicit rewards of chosen and rejected replies should grow. If the reward of"
                " chosen replies falls far below 0, raise dpo.beta or dpo.sftWeight.",
                {
                    "accuracy": _last("rljob_train_accuracy"),
                    "margin": _last("rljob_train_margin"),
                    "chosen": _last("rljob_train_rewards_chosen_mean"),
                    "rejected": _last("rljob_train_rewards_rejected_mean"),
                },
            ),
            _lines(
                "KL to the teacher",
                "short",
                "This is the KL divergence from the teacher on the student's own samples, in nats per token. It"
                " should fall.",
                {"teacher_kl": _last("rljob_train_teacher_kl")},
            ),
        ],
        "Episodes": [
            _lines(
                "Turns and tool calls",
                "short",
                "The lines show the mean number of turns and of tool calls in an episode. If the turns stay at"
                " environment.maxTurns, episodes never finish.",
                {"turns": _last("rljob_rollout_turns_mean"), "tool calls": _last("rljob_rollout_tool_calls_mean")},
            ),
            _lines(
                "Tool errors",
                "percentunit",
                "This share of the tool calls was malformed, named an unknown tool, or raised an exception. A jump"
                " that training does not explain points to an outage.",
                {"errors": _last("rljob_rollout_tool_error_rate")},
            ),
            _lines(
                "Forks",
                "percentunit",
                "In this share of the episodes, the chat template or an agent rewrote the history. Training on those"
                " episodes is still exact, but costs more.",
                {"forked": _last("rljob_rollout_fork_rate")},
            ),
        ],
        "Do the sandboxes keep up?": [
            _lines(
                "Sandboxes",
                "none",
                "This shows the sandboxes in use, and the episodes and programs that wait for one. If some always"
                " wait, raise sandbox.concurrency.",
                {"in use": _last("rljob_sandboxes_in_use"), "awaited": _last("rljob_sandboxes_awaited")},
            ),
            _heat(
                "Waits for a sandbox",
                "sandbox_wait_seconds",
                "An episode or a program has waited this many seconds for its sandbox. A warm one comes at once.",
            ),
            _lines(
                "Sandbox failures",
                "short",
                "This counts the sandboxes that failed to start, were lost, or were ended for using too much.",
                {"{{cause}}": _last("rljob_sandbox_failures_total", "cause")},
            ),
        ],
        "Is it healthy?": [
            _lines(
                "Trainer and engine mismatch",
                "none",
                "These values are 1 when the trainer and the inference engine give each token the same probability."
                " Above 1.1, the engine may have stale weights.",
                {
                    "probability error": _per_token("token_mult_prob_error"),
                    "importance weight": _per_token("sampling_importance_ratio"),
                },
            ),
            _lines(
                "Divergence from the engine",
                "short",
                "These are divergences between the trainer's and the inference engine's token probabilities, in nats"
                " per token. They should stay under 0.001.",
                {
                    "KL(engine, trainer)": _last("rljob_train_gen_kl_error"),
                    "KL(trainer, engine)": _last("rljob_train_policy_kl_error"),
                    "Jensen-Shannon": _per_token("js_divergence_error"),
                },
            ),
            _lines(
                "Probability ratio and clipping",
                "none",
                "The ratio compares a token's current probability with its probability at the start of the step. With"
                " one update per step, the ratio is 1 and nothing is clipped.",
                {
                    "ratio": _per_token("probs_ratio"),
                    "largest": _last("rljob_train_probs_ratio_max"),
                    "share clipped": _per_token("clip_fraction"),
                },
            ),
            _lines(
                "Staleness",
                "none",
                "Staleness is the number of steps between sampling a completion and training on it. It never exceeds"
                " grpo.maxStaleness.",
                {"mean": _last("rljob_rollout_staleness_mean"), "largest": _last("rljob_rollout_staleness_max")},
            ),
            _heat(
                "Rewards",
                "reward",
                "This is the distribution of the completions' rewards. It should move up over time.",
            ),
            _heat(
                "Advantages",
                "advantage",
                "This is the distribution of the completions' advantages. A single band at 0 means that there is no"
                " learning signal.",
            ),
            _heat(
                "Answer length",
                "completion_tokens",
                "This is the distribution of the completions' lengths in tokens. Many completions in the top band"
                " mean that answers are being cut off.",
            ),
            _heat(
                "Log-probability error",
                "token_logprob_error",
                "This shows how far the trainer's and the engine's log-probabilities differ for each token. A few"
                " outliers point to a fault that the mean hides.",
            ),
            _heat(
                "Sample staleness",
                "sample_staleness",
                "This is the distribution of staleness, in steps. Many samples at grpo.maxStaleness mean that"
                " generation is well ahead of training.",
            ),
        ],
        "Where does the time go?": [
            _stacked(
                _lines(
                    "Time by stage",
                    "percentunit",
                    "Each area is the share of time that the trainer spends in one stage. If the stage named generate"
                    " is large, add generation replicas or raise grpo.maxStaleness.",
                    {"{{stage}}": _rate("rljob_stage_seconds_total", "stage")},
                    12,
                )
            ),
            _lines(
                "Tokens a second",
                "short",
                "The lines show the tokens trained on per second, and the tokens that each generation worker samples"
                " per second. The workers should be about level.",
                {
                    "trained": _rate("rljob_trained_tokens_total"),
                    "{{worker}}": _rate("rljob_generated_tokens_total", "worker"),
                },
                12,
            ),
            _lines(
                "Arithmetic while training",
                "flops",
                "One rank does this many useful floating-point operations per second. An H100 peaks at 989 TFLOP/s,"
                " and 40% of the peak is good.",
                {"a rank": _last("rljob_performance_flops_per_second")},
                12,
            ),
            _lines(
                "Peak memory",
                "bytes",
                "This is the peak memory of the rank that uses the most. A sudden fall means that memory ran out, and"
                " that the trainer halved its micro-batches.",
                {"peak": _last("rljob_performance_peak_memory_bytes")},
                12,
            ),
            _lines(
                "vLLM's queue",
                "none",
                "The lines count the running and waiting requests of each vLLM pod. If requests keep waiting, add"
                " replicas. If none are running, remove replicas.",
                {
                    "running on {{pod}}": _last("vllm:num_requests_running", "pod"),
                    "waiting on {{pod}}": _last("vllm:num_requests_waiting", "pod"),
                },
                12,
            ),
            _lines(
                "vLLM's cache",
                "percentunit",
                "The lines show how full each vLLM pod's KV cache is, and the hit rate of the prefix cache. When the"
                " cache is full, vLLM preempts completions and computes them again.",
                {
                    "used on {{pod}}": _last("vllm:kv_cache_usage_perc", "pod"),
                    "prefix hits": " / ".join(_rate(f"vllm:prefix_cache_{name}_total") for name in ("hits", "queries")),
                },
                12,
            ),
        ],
    }
    window = dashboard.CustomVariable("window").label("Averaged over").values("10m,2m,30m,2h")
    jobs = _choice("rljob", 'rljob_operator_gpus{namespace="$namespace"}')
    return _board("rljob-job", "RLJob", rows, [_choice("namespace", "rljob_operator_gpus"), jobs, window])


def _fleet() -> str:
    name = "{{namespace}}/{{rljob}}"
    idle = 'rljob_operator_gpus{phase!="Running"}'
    hours = "sum by (namespace, rljob) (increase(rljob_operator_gpu_seconds_total[$__range])) / 3600"
    slowest = "histogram_quantile(0.99, sum by (le) (rate(rljob_operator_reconcile_seconds_bucket[10m])))"
    rows = {
        "Jobs and GPUs": [
            _stacked(
                _lines(
                    "Jobs by phase",
                    "none",
                    "Each area counts the RLJobs in one phase. If jobs pile up in Pending or Starting, the cluster"
                    " lacks GPUs or quota.",
                    {"{{phase}}": "sum by (phase) (rljob_operator_jobs)"},
                    12,
                )
            ),
            _panel(
                stat,
                "GPU-hours",
                "short",
                "Each job has used this many GPU-hours in the selected time range. The 12 costliest jobs are shown.",
                {name: f"topk(12, {hours})"},
                12,
            ),
            _stacked(
                _lines(
                    "GPUs held",
                    "none",
                    "Each area counts the GPUs of one job's pods that have a node and have not ended.",
                    {name: "sum by (namespace, rljob) (rljob_operator_gpus)"},
                    12,
                )
            ),
            _stacked(
                _lines(
                    "GPUs held but idle",
                    "none",
                    "These GPUs are held by jobs that are not training. Expect only short spikes, while models load.",
                    {name: f"sum by (namespace, rljob) ({idle})"},
                    12,
                )
            ),
        ],
        "The operator": [
            _lines(
                "Reconcile time",
                "s",
                "This is the 99th percentile of the time that the operator takes to reconcile an object. Several"
                " seconds point to a slow API server.",
                {"p99": slowest},
                12,
            ),
            _lines(
                "Reconcile errors",
                "ops",
                "This many reconciles fail per second. The operator's log names the job and the cause.",
                {"errors": "sum(rate(rljob_operator_reconcile_errors_total[10m]))"},
                12,
            ),
        ],
    }
    return _board("rljob-fleet", "RLJob fleet", rows, [])


def _sweep() -> str:
    def last(name: str, by: str = "") -> str:
        return f'max by ({by}) (rljob_sweep_{name}{{namespace="$namespace", rlsweep="$rlsweep"}})'

    def by_trial(name: str) -> str:
        return last(f"trial_{name}", "trial, parameters")

    legend = "{{trial}} {{parameters}}"
    rows = {
        "At a glance": [
            _number("Best", "short", "This is the stop metric of the leading trial's best model.", last("best_value")),
            _number(
                "Threshold",
                "short",
                "The first trial whose stop metric reaches this value ends the sweep.",
                last("threshold"),
            ),
            _number(
                "GPU-hours",
                "short",
                "All trials together have used this many GPU-hours.",
                f"{last('gpu_seconds')} / 3600",
            ),
            _number(
                "Budget",
                "short",
                "All trials together may use this many GPU-hours.",
                f"{last('budget_gpu_seconds')} / 3600",
            ),
            _number(
                "Idle share",
                "percentunit",
                "This share of the trials' GPU time was idle. If the share is large, raise halving.firstStep.",
                last("idle_share"),
            ),
        ],
        "The race": [
            _lines(
                "Stop metric",
                "short",
                "Each line is the stop metric at one trial's latest validation.",
                {legend: by_trial("value"), "threshold": last("threshold")},
                12,
            ),
            _lines(
                "Steps",
                "none",
                "Each line is one trial's last finished step. A line that stays flat belongs to a trial that was"
                " paused or dropped.",
                {legend: by_trial("step")},
                12,
            ),
            _stacked(
                _lines(
                    "Trials by state",
                    "none",
                    "Each area counts the trials in one state. A paused trial waits to be compared with the others,"
                    " and holds no GPU.",
                    {"{{state}}": last("trials", "state")},
                    12,
                )
            ),
            _stacked(
                _lines(
                    "GPU-hours by trial",
                    "short",
                    "Each area is the GPU-hours of one trial. Most of the hours should go to the winner.",
                    {legend: f"{by_trial('gpu_seconds')} / 3600"},
                    12,
                )
            ),
        ],
    }
    sweeps = _choice("rlsweep", 'rljob_sweep_trials{namespace="$namespace"}')
    return _board("rljob-sweep", "RLSweep", rows, [_choice("namespace", "rljob_sweep_trials"), sweeps])


def dashboards() -> dict[str, str]:
    return {"job": _job(), "fleet": _fleet(), "sweep": _sweep()}
