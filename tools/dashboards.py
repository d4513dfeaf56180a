"""The chart's Grafana dashboards."""

from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import StackingMode
from grafana_foundation_sdk.models.dashboard import DataSourceRef, DynamicConfigValue, VariableRefresh
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
JOB = '{namespace="$namespace", rljob="$rljob"}'
WINDOW = "[$window]"  # steps can be minutes apart, which is more than Grafana's own rate interval


def _last(name: str, by: str = "") -> str:
    """One line for a job, whether its trainer or the operator served the value."""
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
    return str(JSONEncoder(sort_keys=True, indent=1).encode(board.build())) + "\n"


def _choice(label: str, series: str) -> Any:
    variable = dashboard.QueryVariable(label).datasource(SOURCE).query(f"label_values({series}, {label})")
    return variable.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)


def _job() -> str:
    by_set = "dataset, metric"
    threshold = _last("rljob_stop_threshold", "dataset, metric")
    watched = f"{_last('rljob_validation', by_set)} and ({threshold} or {_last('rljob_stop_value', by_set)})"
    mismatch = _last("rljob_train_token_mult_prob_error")
    validation = 'max by (dataset, metric) (rljob_validation{{namespace="$namespace", rljob="$rljob", metric{}}})'
    quality = validation.format('!~"mean_tokens|rows|.+_stderr"')
    errors = validation.format('=~".+_stderr"')
    reach = f'2 * label_replace({errors}, "metric", "$1", "metric", "(.+)_stderr")'
    hours = f"{_last('rljob_operator_gpu_seconds_total')} / 3600"
    rows = {
        "At a glance": [
            _number("Step", "none", "The last finished step.", _last("rljob_step")),
            _number("Stop metric", "short", "Its value at the last validation.", watched),
            _number("Threshold", "short", "The job stops when the stop metric gets here.", threshold),
            _number(
                "Time to maxSteps (estimate)",
                "s",
                "The most that is left at the present pace. The threshold may come sooner.",
                f"({_last('rljob_max_steps')} - {_last('rljob_step')}) / (max(deriv(rljob_step{JOB}{WINDOW})) > 0)",
            ),
            _number("Engine mismatch", "none", "Healthy is 1 to 1.05.", mismatch).decimals(4),
            _number("Failed attempts", "none", "Healthy is 0.", _last("rljob_operator_attempt_failures_total")),
        ],
        "What does it cost?": [
            _lines(
                "GPU-hours",
                "short",
                "Of all roles and attempts. The job saves and ends before it gets to its budget, if it has one.",
                {"spent": hours, "budget": f"{_last('rljob_operator_budget_gpu_seconds')} / 3600"},
            ),
            _lines(
                "Idle share",
                "percentunit",
                "Of the cost so far: pods that were starting or ending, and one role waiting for another.",
                {"idle": _last("rljob_operator_idle_share")},
            ),
            _lines(
                "vLLM replicas",
                "none",
                "With generation.autoscale they follow the work.",
                {"replicas": _last("rljob_operator_generation_replicas")},
            ),
        ],
        "Is it learning?": [
            _banded(
                _lines(
                    "Validation against the threshold",
                    "short",
                    "The band is two standard errors. The job ends where the decisive line meets the threshold: the"
                    " value itself or, with stop.confidence, its bound.",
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
                "The mean over the groups trained on, and each term. It should rise.",
                {
                    "total": _last("rljob_rollout_reward_mean"),
                    "{{reward}}": _last("rljob_rollout_reward_by_name", "reward"),
                },
            ),
            _lines(
                "Reward by training set",
                "short",
                "The sets of a mixture. One that stays flat may be too hard, or may need more weight.",
                {"{{dataset}}": _last("rljob_rollout_reward_by_dataset", "dataset")},
            ),
            _lines(
                "All validation metrics",
                "short",
                "A set that falls while another rises shows overfitting.",
                {"{{dataset}} {{metric}}": quality},
            ),
            _lines(
                "Completions that teach nothing",
                "percentunit",
                "Near 100% the task is too easy, too hard or cut off. An outage above errorPolicy.maxRate ends"
                " the attempt.",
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
                "Nats a token. A fall to 0 means that the model has stopped exploring.",
                {"entropy": _per_token("entropy")},
            ),
            _lines(
                "Loss and gradient norm",
                "short",
                "A spike in the norm comes before most collapses.",
                {"loss": _last("rljob_train_loss"), "gradient norm": _last("rljob_train_grad_norm")},
            ),
        ],
        "SFT, DPO and distillation": [
            _lines(
                "Token accuracy (SFT)",
                "percentunit",
                "Learned tokens that the model would have chosen too. Far above validation's, it overfits.",
                {"training": _last("rljob_train_token_accuracy")},
            ),
            _lines(
                "Preferences (DPO)",
                "short",
                "The margin should grow. If chosen falls far below 0, raise dpo.beta or dpo.sftWeight.",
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
                "Nats a token, on the student's own samples. It should fall.",
                {"teacher_kl": _last("rljob_train_teacher_kl")},
            ),
        ],
        "Episodes": [
            _lines(
                "Turns and tool calls",
                "short",
                "In an episode. Turns that stay at environment.maxTurns mean that episodes never finish.",
                {"turns": _last("rljob_rollout_turns_mean"), "tool calls": _last("rljob_rollout_tool_calls_mean")},
            ),
            _lines(
                "Tool errors",
                "percentunit",
                "Calls that were malformed, named no tool or raised. A jump with no cause in training is an outage.",
                {"errors": _last("rljob_rollout_tool_error_rate")},
            ),
            _lines(
                "Forks",
                "percentunit",
                "Episodes whose history a template or an agent rewrote. They stay exact, and cost more to train.",
                {"forked": _last("rljob_rollout_fork_rate")},
            ),
        ],
        "Is it healthy?": [
            _lines(
                "Trainer and engine mismatch",
                "none",
                "1 when both give each token the same probability. Above 1.1, suspect stale weights.",
                {
                    "probability error": _per_token("token_mult_prob_error"),
                    "importance weight": _per_token("sampling_importance_ratio"),
                },
            ),
            _lines(
                "Divergence from the engine",
                "short",
                "Nats a token. It should stay under 0.001.",
                {
                    "KL(engine, trainer)": _last("rljob_train_gen_kl_error"),
                    "KL(trainer, engine)": _last("rljob_train_policy_kl_error"),
                    "Jensen-Shannon": _per_token("js_divergence_error"),
                },
            ),
            _lines(
                "Probability ratio and clipping",
                "none",
                "With one update a step the ratio is 1 and nothing is clipped.",
                {
                    "ratio": _per_token("probs_ratio"),
                    "largest": _last("rljob_train_probs_ratio_max"),
                    "share clipped": _per_token("clip_fraction"),
                },
            ),
            _lines(
                "Staleness",
                "none",
                "Steps between an answer and training on it. Never above maxStaleness.",
                {"mean": _last("rljob_rollout_staleness_mean"), "largest": _last("rljob_rollout_staleness_max")},
            ),
            _heat("Rewards", "reward", "Mass should move up."),
            _heat("Advantages", "advantage", "A single band at 0 means no signal."),
            _heat(
                "Answer length", "completion_tokens", "In tokens. Mass in the top band means that answers are cut off."
            ),
            _heat(
                "Log-probability error",
                "token_logprob_error",
                "A few tokens far out point to a fault that the mean hides.",
            ),
            _heat("Sample staleness", "sample_staleness", "Mass at the bound means that generation is well ahead."),
        ],
        "Where does the time go?": [
            _stacked(
                _lines(
                    "Time by stage",
                    "percentunit",
                    "If generate is large, add generation replicas or raise maxStaleness.",
                    {"{{stage}}": _rate("rljob_stage_seconds_total", "stage")},
                    12,
                )
            ),
            _lines(
                "Tokens a second",
                "short",
                "Workers should be level with each other.",
                {
                    "trained": _rate("rljob_trained_tokens_total"),
                    "{{worker}}": _rate("rljob_generated_tokens_total", "worker"),
                },
                12,
            ),
            _lines(
                "Arithmetic while training",
                "flops",
                "Useful operations of one rank. An H100 peaks at 989 TFLOP/s, and 40% of that is good.",
                {"a rank": _last("rljob_performance_flops_per_second")},
                12,
            ),
            _lines(
                "Peak memory",
                "bytes",
                "Of the fullest rank. A sudden fall means that memory ran out, and micro-batches were halved.",
                {"peak": _last("rljob_performance_peak_memory_bytes")},
                12,
            ),
            _lines(
                "vLLM's queue",
                "none",
                "Requests that keep waiting call for more replicas; none running, for fewer.",
                {
                    "running on {{pod}}": _last("vllm:num_requests_running", "pod"),
                    "waiting on {{pod}}": _last("vllm:num_requests_waiting", "pod"),
                },
                12,
            ),
            _lines(
                "vLLM's cache",
                "percentunit",
                "A full cache makes vLLM preempt completions and compute them again.",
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
                    "Jobs that pile up in Pending or Starting lack GPUs or quota.",
                    {"{{phase}}": "sum by (phase) (rljob_operator_jobs)"},
                    12,
                )
            ),
            _panel(
                stat,
                "GPU-hours",
                "short",
                "What each job has held in the time shown.",
                {name: f"topk(12, {hours})"},
                12,
            ),
            _stacked(
                _lines(
                    "GPUs held",
                    "none",
                    "By every pod that has a node and has not ended.",
                    {name: "sum by (namespace, rljob) (rljob_operator_gpus)"},
                    12,
                )
            ),
            _stacked(
                _lines(
                    "GPUs held but idle",
                    "none",
                    "Held by jobs that are not training. It should be short spikes while models load.",
                    {name: f"sum by (namespace, rljob) ({idle})"},
                    12,
                )
            ),
        ],
        "The operator": [
            _lines(
                "Reconcile time", "s", "The 99th percentile. Seconds point to a slow API server.", {"p99": slowest}, 12
            ),
            _lines(
                "Reconcile errors",
                "ops",
                "The operator's log names the job and the cause.",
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
            _number("Best", "short", "The stop metric of the leading trial's best model.", last("best_value")),
            _number("Threshold", "short", "The first trial to get here ends all.", last("threshold")),
            _number("GPU-hours", "short", "Of all trials.", f"{last('gpu_seconds')} / 3600"),
            _number("Budget", "short", "In GPU-hours.", f"{last('budget_gpu_seconds')} / 3600"),
            _number("Idle share", "percentunit", "If it is large, raise halving.firstStep.", last("idle_share")),
        ],
        "The race": [
            _lines(
                "Stop metric",
                "short",
                "At each trial's latest validation.",
                {legend: by_trial("value"), "threshold": last("threshold")},
                12,
            ),
            _lines("Steps", "none", "A line that stays flat has been dropped.", {legend: by_trial("step")}, 12),
            _stacked(
                _lines(
                    "Trials by state",
                    "none",
                    "Paused trials wait to be compared, and hold no GPU.",
                    {"{{state}}": last("trials", "state")},
                    12,
                )
            ),
            _stacked(
                _lines(
                    "GPU-hours by trial",
                    "short",
                    "Most should go to the winner.",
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
