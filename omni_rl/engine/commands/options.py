"""The whole options of each command. Importing this does not import torch."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from omni_rl.backend import ClusterOptions, LearnerOptions, LocalSamplerOptions, SamplerOptions
from omni_rl.clients.options import require_own_keys
from omni_rl.core.errors import did_you_mean
from omni_rl.core.options import (
    AlgoOptions,
    DataOptions,
    EnvOptions,
    Fraction,
    LoggerOptions,
    LossOptions,
    MetricOptions,
    OptimOptions,
    Options,
    RewardOptions,
)
from omni_rl.core.sequences import mapped
from omni_rl.core.types import Splits, Task
from omni_rl.data.mix import sources_of
from omni_rl.data.tables.text_files import Encoding
from omni_rl.engine.train.options import RunOptions
from omni_rl.metrics.accuracy import AccuracyOptions
from omni_rl.models.options import ModelOptions
from omni_rl.samplers.decoding import DecodingOptions

MAX_EPISODES = 1 << 17  # under way at once
_MAX_SAMPLES = 1024  # replies to one question
_LAG_IMPORTANCE_CAP = 2.0  # as in NeMo RL and verl


def _usable_metrics(metrics: dict[str, object]) -> dict[str, object]:
    if not metrics:
        raise ValueError("metric=[] leaves nothing to report. Choose one, such as accuracy")
    require_own_keys(metric=metrics)
    return metrics


# By name. The first one ranks checkpoints and replies.
ChosenMetrics = Annotated[
    dict[str, SerializeAsAny[MetricOptions | RewardOptions]],
    AfterValidator(_usable_metrics),
    Field(default_factory=lambda: {"accuracy": AccuracyOptions(plugin="accuracy")}),
]


class TrainOptions(Options):
    """For `train`, `check` and each stage of `demo`."""

    algo: SerializeAsAny[AlgoOptions]
    loss: SerializeAsAny[LossOptions]
    model: SerializeAsAny[ModelOptions]
    data: SerializeAsAny[DataOptions]
    env: SerializeAsAny[EnvOptions]
    reward: dict[str, SerializeAsAny[RewardOptions]]
    learner: SerializeAsAny[LearnerOptions]
    sampler: SerializeAsAny[SamplerOptions]
    cluster: SerializeAsAny[ClusterOptions]
    metric: ChosenMetrics
    logger: dict[str, SerializeAsAny[LoggerOptions]] = {}
    optim: OptimOptions = OptimOptions()
    run: RunOptions = RunOptions()

    free_on_resume = frozenset({"logger", "metric"})

    @property
    def ranking(self) -> dict[str, bool]:
        """What may rank checkpoints, in order of choice, and for each whether higher is better."""
        known = {}
        if self.algo.source != "pairs":  # their validation samples no replies
            known = {name: getattr(m, "higher_is_better", True) for name, m in self.metric.items()}
            known |= {f"reward/{name}": True for name in ("mean", *self.reward)}
        if self.algo.source != "rollouts":
            first = next(iter(known), "accuracy")
            known = {"loss": False} | known if first == "accuracy" else known | {"loss": False}
            known.setdefault("accuracy", True)
        if self.run.best_metric is None:
            return known
        for source, each in sources_of(self.data).items():
            known |= {f"{source}/{n}": known[n] for n in (*each.metric, "loss") if n in known}
        if (name := self.run.best_metric.removeprefix("val/")) not in known:
            raise ValueError(
                f"run.best_metric={name} is not measured in this run. Add it to metric=[...]. "
                + did_you_mean(name, known)
            )
        return {name: known[name]}

    def judgeable(self, splits: Splits) -> Splits:
        """The same rows, in which one that a chosen reward cannot judge is a bad row."""
        sources = sources_of(self.data)

        def judged(task: Task) -> Task:
            names = sources[task.source].reward if task.source in sources else self.reward
            for name in names if self.algo.source == "rollouts" else ():
                self.reward[name].check_task(task)
            return task

        def trained(task: Task) -> Task:
            self.algo.check_task(task)
            return judged(task)

        sets = {name: mapped(judged, tasks) for name, tasks in splits.validation.items()}
        return Splits(mapped(trained, splits.train), sets)

    @field_validator("loss")
    @classmethod
    def _corrects_for_lag(cls, loss: LossOptions, info: ValidationInfo) -> LossOptions:
        algo = info.data.get("algo")
        if not (algo and algo.samples_ahead) or getattr(loss, "importance_cap", None):
            return loss
        if not hasattr(loss, "importance_cap"):
            raise ValueError(
                f"algo.lag=1 trains on replies from older weights, and loss={loss.plugin} has no "
                "importance_cap to correct for that. Use algo.lag=0, or loss=clipped."
            )
        return loss.model_copy(update={"importance_cap": _LAG_IMPORTANCE_CAP})

    @model_validator(mode="after")
    def _components_fit(self) -> Self:
        algo, loss = self.algo, self.loss
        if loss.source != algo.source:
            raise ValueError(
                f"loss={loss.plugin} is for {loss.source}, but algo={algo.plugin} trains on "
                f"{algo.source}. Leave `loss` out to get {algo.default_loss}."
            )
        if not isinstance(self.sampler, LocalSamplerOptions):
            raise ValueError(f"sampler={self.sampler.plugin} is for eval only. Use sampler=torch.")
        if self.learner.needs_routes:
            if algo.source != "rollouts":
                raise ValueError(
                    f"algo={algo.plugin} samples nothing, so learner.router_replay has no experts "
                    "to replay. Use learner.router_replay=false."
                )
            self.sampler.with_routes()  # raises if it cannot report them
        if algo.samples_ahead and not self.cluster.can_overlap(self.sampler):
            raise ValueError(
                "algo.lag=1 samples while it trains, but here the sampler and the learner take "
                "turns on their devices. Use cluster=ray cluster.colocate=false, or on one device "
                "cluster=local sampler=torch."
            )
        if algo.prompts_per_step * algo.episodes_per_prompt > MAX_EPISODES:
            raise ValueError(
                f"algo.prompts_per_step={algo.prompts_per_step} times algo.group_size="
                f"{algo.episodes_per_prompt} is more than the {MAX_EPISODES:,} episodes that a "
                "step can hold in memory. Lower them."
            )
        if algo.updates_per_step > algo.prompts_per_step:
            raise ValueError(
                f"algo.updates_per_step={algo.updates_per_step} is more than "
                f"algo.prompts_per_step={algo.prompts_per_step}; each update needs a prompt."
            )
        if algo.source == "rollouts" and self.sampler.temperature == 0:
            raise ValueError(
                "sampler.temperature=0 gives a group equal replies and nothing to learn from. "
                "Use a value above 0."
            )
        truncates = isinstance(self.sampler, DecodingOptions) and self.sampler.truncates
        if algo.source == "rollouts" and truncates:
            raise ValueError(
                "sampler.top_p and sampler.top_k are not for training. The learner scores the "
                "whole distribution, so replies drawn from a part of it would bias the gradient. "
                "Lower sampler.temperature instead."
            )
        for names in [s.reward for s in sources_of(self.data).values()] or [tuple(self.reward)]:
            if names and not any(self.reward[name].weight for name in names):
                raise ValueError("Every reward's weight is 0. Give one a weight above 0.")
        require_own_keys(reward=self.reward, metric=self.metric)
        _ = self.ranking  # raises for an unknown run.best_metric
        return self


class TrainedModel(Options):
    """The part of a run's options that opens its checkpoints. Its data and rewards may be gone."""

    model: SerializeAsAny[ModelOptions]
    learner: SerializeAsAny[LearnerOptions]


class WarmStartOptions(Options):
    # GRPO needs some right replies for every label, and room to improve. The step at which a tiny
    # model gets there depends on the seed and the data.
    accuracy: Fraction = 0.58
    """SFT ends once this share of 200 training rows is right."""


class DemoOptions(TrainOptions):
    """For `demo`."""

    warm_start: WarmStartOptions = WarmStartOptions()


class DoctorRunOptions(Options):
    dir: Path = Path("runs", "doctor")
    """The folder for the report and for passing files. Every node must see it."""


class DoctorOptions(Options):
    """For `doctor`. A named model or a recipe gives its back ends and layout, but no weights."""

    model: SerializeAsAny[ModelOptions]
    learner: SerializeAsAny[LearnerOptions]
    sampler: SerializeAsAny[SamplerOptions]
    cluster: SerializeAsAny[ClusterOptions]
    run: DoctorRunOptions = DoctorRunOptions()

    @model_validator(mode="after")
    def _sampler_takes_weights(self) -> Self:
        if not isinstance(self.sampler, LocalSamplerOptions):
            raise ValueError(f"sampler={self.sampler.plugin} is for eval only. Use sampler=torch.")
        return self


class ScoreSettings(Options):
    split: str = "auto"
    """The rows: `test`, `validation`, `train`, `all`, or a named set. `auto` takes the data's own
    test or else validation set; failing that, the held-out rows if `data.validation_size` is given,
    or all. `full` is `auto` as if `data.validation_size` were not given."""
    by: tuple[str, ...] | None = None
    """Columns to break the scores down by. By default task, difficulty, sub-category and such."""

    free_on_resume = frozenset({"by"})


class EvalSettings(ScoreSettings):
    samples: Annotated[int, Field(ge=1, le=_MAX_SAMPLES)] = 1
    """Replies per question. With more than one, pass@k is reported; set a temperature too."""
    silent: bool = True
    """Ask each question again with its audio silenced."""
    limit: PositiveInt | None = None
    """Evaluate only this many rows, drawn by `data.seed`."""
    concurrency: Annotated[int, Field(ge=1, le=MAX_EPISODES)] = 64
    """Episodes under way at once."""
    trained_rows: bool = False
    """Also score the rows whose clip, recording or speaker the model was trained on."""

    free_on_resume = frozenset({"by", "concurrency", "trained_rows"})


class ScoreRunOptions(Options):
    dir: Path | None = None
    """The folder for the results. By default one under runs/."""

    free_on_resume = frozenset({"dir"})


class EvalRunOptions(ScoreRunOptions):
    seed: NonNegativeInt = 0
    """Seeds sampling."""


class EvalOptions(Options):
    """For `eval`."""

    model: SerializeAsAny[ModelOptions]
    data: SerializeAsAny[DataOptions]
    env: SerializeAsAny[EnvOptions]
    sampler: SerializeAsAny[SamplerOptions]
    cluster: SerializeAsAny[ClusterOptions]
    metric: ChosenMetrics
    eval: EvalSettings = EvalSettings()
    run: EvalRunOptions = EvalRunOptions()

    free_on_resume = frozenset({"metric"})

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        _require_varied("eval", self.eval.samples, self.sampler)
        return self


class ScoreOptions(Options):
    """For `score`."""

    data: SerializeAsAny[DataOptions]
    predictions: Path
    """A JSON, JSON Lines or CSV file whose rows have `id` and `model_output`."""
    predictions_encoding: Encoding = "utf-8"
    """Of that file, if it has no byte-order mark."""
    metric: ChosenMetrics
    eval: ScoreSettings = ScoreSettings()
    run: ScoreRunOptions = ScoreRunOptions()


class PairsSettings(Options):
    samples: Annotated[int, Field(ge=2, le=_MAX_SAMPLES)] = 8
    """Replies sampled for each question."""
    per_question: PositiveInt = 2
    """The most pairs that one question gives."""
    limit: PositiveInt | None = None
    """Ask only this many training rows, drawn by `data.seed`."""


class SamplingRunOptions(Options):
    seed: NonNegativeInt = 0
    """Seeds sampling."""


class AskingOptions(Options):
    """For the commands that ask a model, and have no run folder."""

    model: SerializeAsAny[ModelOptions]
    sampler: SerializeAsAny[SamplerOptions]
    cluster: SerializeAsAny[ClusterOptions]
    run: SamplingRunOptions = SamplingRunOptions()


class RowWritingOptions(AskingOptions):
    data: SerializeAsAny[DataOptions]
    to: Path
    """A new JSON Lines file. Clips that are not files already are written to a folder beside it."""

    free_on_resume = frozenset({"to"})

    @model_validator(mode="after")
    def _is_json_lines(self) -> Self:
        if self.to.suffix != ".jsonl":
            raise ValueError(f"to={self.to} must end in .jsonl.")
        return self


class PairsOptions(RowWritingOptions):
    """For `pairs`."""

    pairs: PairsSettings = PairsSettings()

    @model_validator(mode="after")
    def _replies_differ(self) -> Self:
        if self.sampler.temperature == 0:
            raise ValueError("sampler.temperature=0 gives equal replies and no pair. Raise it.")
        return self


class FilterSettings(Options):
    split: str = "train"
    """The rows, as in `eval.split`. Nothing is held out unless `data.validation_size` is given."""
    samples: Annotated[int, Field(ge=1, le=_MAX_SAMPLES)] = 1
    """Replies to silence for each row. For more than one, set a temperature too."""
    drop_at: Annotated[float, Field(gt=0, le=1)] = 0.5
    """A row is dropped if at least this share of its replies to silence is right, and not by
    guessing."""
    empty_labels: bool = False
    """Write the file even if no row of a label is left."""

    free_on_resume = frozenset({"drop_at", "empty_labels"})


class FilterOptions(RowWritingOptions):
    """For `filter`."""

    filter: FilterSettings = FilterSettings()

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        _require_varied("filter", self.filter.samples, self.sampler)
        return self


class InferOptions(AskingOptions):
    """For `infer`."""

    audio: tuple[Path, ...] | Path = ()
    """A clip, or a list of them."""
    prompt: str = ""
    """The text after the clips."""
    system: str | None = None
    """The system prompt."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Variables of the model's chat template, such as {enable_thinking: false}."""


def _require_varied(section: str, samples: int, sampler: SamplerOptions) -> None:
    if samples > 1 and sampler.temperature == 0:
        raise ValueError(
            f"{section}.samples={samples} would repeat one greedy reply. "
            "Add sampler.temperature=1, or another value above 0."
        )


class ExportOptions(Options):
    checkpoint: Path
    """A folder such as RUN/checkpoints/best or RUN/checkpoints/step_100."""
    to: Path
    """The folder to write: a new or empty one, or an earlier export."""
    adapter: bool = False
    """Write a LoRA run's adapter alone, for peft and vLLM, rather than merging it."""
    base: str | None = None
    """The base model, if it has moved since the run."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is float32 for a run that computed in it, and otherwise the base model's dtype."""
    tolerance: PositiveFloat | None = None
    """The largest mean gap per token between the export's log-probabilities and the learner's. By
    default it follows the dtype."""
