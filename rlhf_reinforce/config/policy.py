"""Every setting of a policy-gradient run, once."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from ..errors import suggest
from .algorithms import ALGORITHMS, GROUP_BASELINES, PRESET_SETTINGS, presets
from .settings import AsList, Location, Settings, setting

RewardSpecs = Annotated[list[str | dict[str, Any]], AsList]
Baseline = Literal["none", "moving_average", "batch", "leave_one_out", "group_mean", "greedy", "value"]


class Config(Settings):
    """One flat set of settings, under TRL's and transformers' names wherever the meaning is the same."""

    adapter: Location = setting(None, "PEFT folder to go on training; its own LoRA shape wins.")

    answer_column: str | None = setting(None, "Column, or dotted field, that rewards receive as `answer`.")
    decimal_comma: bool | None = setting(None, "Whether the gold answer `1,250` is 1.25, as in much of Europe.")
    tools_column: str | None = setting("tools", "Column of tools that the chat template shows; null shows none.")
    system_prompt: str | None = setting(None, "System message for prompts that have none.")
    max_prompt_length: int | None = setting(
        None, "Prompts with more tokens are dropped; by default, those that leave the completion no room.", ge=1
    )
    use_chat_template: bool | None = setting(None, "Force text prompts through the chat template, or past it.")
    chat_template_kwargs: dict[str, Any] = setting({}, "Arguments for the chat template, such as `enable_thinking`.")

    rewards: RewardSpecs = setting([], "Built-in names, `file.py:function`, or mappings with `use` and `weight`.")
    eval_rewards: RewardSpecs = setting([], "Rewards for evaluation; by default those of training.")
    missing_reward: Literal["mean", "zero"] = setting(
        "mean", "What counts where a reward gives `None` to a part of a group: its mean over the rest, or 0."
    )

    prompts_per_step: int = setting(8, "Prompts in a step, over all processes.", ge=1)
    num_generations: int = setting(8, "Completions per prompt.", ge=1)
    max_completion_length: int = setting(256, "Completions are cut off after this many tokens.", ge=1)
    temperature: float = setting(1.0, "Divides the logits, for the sampler and the learner alike.", gt=0)
    stop_tokens: Annotated[list[str | int], AsList] = setting([], "Tokens or ids that also end a completion.")

    algorithm: str = setting("rloo", f"Presets the fields below: {', '.join(ALGORITHMS)}.")
    baseline: Baseline | float = setting("leave_one_out", "What is subtracted from the return: a name or a constant.")
    baseline_momentum: float | None = setting(None, "Decay of the `moving_average` baseline (0.9).", ge=0, lt=1)
    normalize_advantages: Literal["none", "group", "batch"] = setting(
        "none", "Divide by the group's standard deviation, or whiten over the step's tokens."
    )
    loss_divisor: Literal["completions", "tokens", "max_length", "own_length"] = setting(
        "completions", "N, the tokens in the step, N × `max_completion_length`, or each completion's length and then N."
    )
    gamma: float = setting(1.0, "Discount per token.", ge=0, le=1)
    n_steps: int | None = setting(None, "With `baseline: value`, bootstrap after this many tokens.", ge=1)
    gae_lambda: float | None = setting(None, "With `baseline: value`, GAE's λ.", ge=0, le=1)
    critic_learning_rate: float | None = setting(None, "With `baseline: value`, the critic's rate (1e-3).", ge=0)
    beta: float = setting(0.0, "Weight of the KL to the policy that the run started from.", ge=0)
    kl: Literal["loss", "reward"] | None = setting(None, "Where the KL term goes, when `beta` is above 0.")
    entropy_coef: float = setting(0.0, "Weight of the entropy bonus.", ge=0)
    num_iterations: int = setting(1, "Passes over each step's rollouts.", ge=1)
    num_minibatches: int = setting(1, "Updates per pass, each on a share of the groups.", ge=1)
    importance_sampling_level: Literal["token", "sequence"] = setting("token", "One ratio per token or per completion.")
    epsilon: float | None = setting(None, "The ratio is clipped below at 1 − `epsilon` (0.2).", gt=0, le=1)
    epsilon_high: float | None = setting(None, "The ratio is clipped above at 1 + `epsilon_high` (`epsilon`).", gt=0)
    ratio_cap: float | None = setting(None, "In place of clipping, weigh by the detached ratio, capped here.", ge=1)
    max_sampling_rounds: int = setting(1, "Above 1, replace groups of equal rewards, in up to this many rounds.", ge=1)
    mask_truncated_completions: bool = setting(False, "Leave cut-off completions out of the loss.")
    overlong_buffer: int = setting(0, "The reward falls by 1 over this many last tokens of the length limit.", ge=0)
    sampler_correction: float | None = setting(
        2.0, "Cap on the weight that corrects for the sampler's rounding; null switches it off.", ge=1
    )

    max_eval_prompts: int | None = setting(None, "Evaluate on at most this many prompts.", ge=1)
    eval_num_generations: int = setting(1, "Completions per evaluation prompt; above 1, pass@k is reported.", ge=1)
    eval_temperature: float | None = setting(
        None, "0 is greedy: the default for one completion. For several it is `temperature`.", ge=0
    )
    eval_max_completion_length: int | None = setting(None, "By default `max_completion_length`.", ge=1)
    save_steps: int = setting(50, "Write a checkpoint this often, and after the last step.", ge=1)
    save_total_limit: int = setting(2, "Checkpoints to keep, besides the best by evaluation.", ge=1)

    @classmethod
    def implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        return super().implied(given) | presets(given)

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        if self.algorithm not in ALGORITHMS:
            yield f"`algorithm` must be one of {', '.join(ALGORITHMS)}.{suggest(self.algorithm, ALGORITHMS)}"
            return
        if copied := self._copied_algorithm():
            yield (
                f"`algorithm` is {self.algorithm}, but every preset is spelled out as {copied}'s, as in a dump of "
                f'another config. Vary a config with `config.replace(algorithm="{self.algorithm}")`.'
            )
            return
        grouped, clipped = self.baseline in GROUP_BASELINES, self.ratio_cap is None
        # A field is set exactly when the part that reads it is in use.
        for name, used, needs in [
            ("baseline_momentum", self.baseline == "moving_average", "`baseline: moving_average`"),
            ("critic_learning_rate", self.baseline == "value", "`baseline: value`"),
            ("kl", self.beta > 0, "`beta` above 0"),
            ("epsilon", clipped, "`ratio_cap: null`"),
            ("epsilon_high", clipped, "`ratio_cap: null`"),
        ]:
            if used and getattr(self, name) is None:
                yield f"`{name}` needs a value with {needs}."
            if not used and getattr(self, name) is not None:
                yield f"`{name}` has no effect without {needs}. Set that, or remove `{name}`."
        bootstraps = [name for name in ("n_steps", "gae_lambda") if getattr(self, name) is not None]
        if bootstraps and self.baseline != "value":
            yield f"`{bootstraps[0]}` bootstraps from a critic, so it needs `baseline: value`."
        if len(bootstraps) == 2:
            yield "`n_steps` and `gae_lambda` are two ways to bootstrap. Keep one."
        if grouped and self.num_generations < 2:
            yield (
                f"`baseline: {self.baseline}` ({self.algorithm}) compares the completions of a group, so "
                "`num_generations` must be at least 2. `algorithm: reinforce` works with 1."
            )
        if self.baseline == "batch" and self.prompts_per_step * self.num_generations < 2:
            yield "`baseline: batch` needs at least 2 completions in a step. Raise `prompts_per_step`."
        if self.normalize_advantages == "group" and not grouped:
            yield (
                f"`normalize_advantages: group` needs `baseline: {'` or `'.join(GROUP_BASELINES)}`, or a group of "
                "equal rewards is divided by almost 0. Set `normalize_advantages` to `none` or `batch`."
            )
        if self.max_sampling_rounds > 1 and self.num_generations < 2:
            yield "`max_sampling_rounds` replaces groups of equal rewards, so `num_generations` must be at least 2."
        if self.num_minibatches > self.prompts_per_step:
            yield f"Mini-batches hold whole groups, so `num_minibatches` can be at most {self.prompts_per_step}."
        if self.overlong_buffer > self.max_completion_length:
            yield f"`overlong_buffer` can be at most `max_completion_length` ({self.max_completion_length})."
        if self.adapter and self.lora_r == 0:
            yield "`adapter` goes on training LoRA weights, but `lora_r: 0` trains all weights. Remove one of them."
        if self.eval_temperature == 0 and self.eval_num_generations > 1:
            yield "Greedy completions are alike, so `eval_num_generations` above 1 needs `eval_temperature` above 0."

    def _copied_algorithm(self) -> str | None:
        """The other algorithm whose presets these are, if every setting was given, so that none could follow."""
        fields = type(self).model_fields
        if self.model_fields_set != fields.keys():
            return None
        others = {name: value for name, value in self if name not in PRESET_SETTINGS}
        rows = {algorithm: presets(others | {"algorithm": algorithm}) for algorithm in ALGORITHMS}
        matching = [
            algorithm
            for algorithm, row in rows.items()
            if all(getattr(self, name) == row.get(name, fields[name].default) for name in PRESET_SETTINGS)
        ]
        return matching[0] if matching and self.algorithm not in matching else None
