"""Builds what a trainer works with. Whatever can be refused is checked before the model loads."""

from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from torch.nn import Module
from transformers import GenerationConfig

from ..config import Config
from ..data import Prompts, load_tokenizer, stop_ids
from ..engine.model.embeddings import require_embedded_tokens
from ..engine.model.loading import as_loaded, load_model, make_trainable, model_config
from ..engine.model.saving import require_saved
from ..engine.policy import Policy
from ..engine.sampling.interface import Sample
from ..engine.startup import start_policy
from ..errors import UserError
from ..rewards import RewardSet
from ..rewards.model import RewardModel
from ..runs.checkpoints import result
from ..runs.provenance import Provenance
from .lineage import Lineage
from .processes import World
from .reading import Source, prompt_data


@dataclass(frozen=True)
class Given:
    """A trainer's arguments. Those that are None come from the settings."""

    model: Any
    tokenizer: Any
    dataset: Any
    eval_dataset: Any
    rewards: Any
    eval_rewards: Any
    provenance: Provenance | None


@dataclass(frozen=True)
class Parts:
    config: Config  # with what the arguments and the adapter decided
    tokenizer: Any
    lineage: Lineage[Prompts]
    rewards: RewardSet
    eval_rewards: RewardSet
    policy: Policy
    sample: Sample
    stop_ids: list[int]

    @property
    def prompts(self) -> Prompts:
        return self.lineage.data.train

    @property
    def eval_prompts(self) -> Prompts | None:
        return self.lineage.data.evaluation


def assemble_everywhere(config: Config, world: World, given: Given) -> Parts:
    """A failure on one process ends all, and all start alike."""
    now = world.on_main(datetime.now)
    parts = world.locally(lambda: assemble(config, world, given, now))
    # Paths and memory can differ between machines.
    own = {"model", "adapter", "dataset", "eval_dataset", "chat_template", "rewards", "eval_rewards", "output_dir"}
    settings = parts.config.model_dump(exclude=own | {"micro_batch_tokens", "gradient_checkpointing"})
    parts.lineage.agree(world, settings, parts.policy.weights)
    return parts


def assemble(config: Config, world: World, given: Given, now: datetime) -> Parts:
    config = config.naming(model=given.model, dataset=given.dataset, eval_dataset=given.eval_dataset)
    if config.adapter and (folder := Path(config.adapter).expanduser()).is_dir():
        config = config.replace(adapter=result(folder))  # a run folder stands for its final/
    if not (specs := given.rewards or config.rewards):
        raise UserError("There is nothing to learn from. Set `rewards`, for instance to `math`.")

    tokenizer = load_tokenizer(config, given.tokenizer)
    source = given.model if isinstance(given.model, Module) else config.model
    reader = partial(prompt_data, tokenizer, model_config(source))
    data = Source("policy", config, given.dataset, given.eval_dataset, reader)
    lineage = Lineage(data, source, now, given.provenance)
    reward_model = partial(RewardModel, device=world.device, clock=lineage.clock)
    rewards, eval_specs = RewardSet(specs, tokenizer, reward_model), given.eval_rewards or config.eval_rewards
    eval_rewards = RewardSet(eval_specs, tokenizer, reward_model) if eval_specs else rewards
    config = config.replace(rewards=rewards.specs, eval_rewards=eval_rewards.specs if eval_specs else [])
    rewards.check(lineage.data.train.rows)
    if lineage.data.evaluation:
        eval_rewards.check(lineage.data.evaluation.rows)
    stops = stop_ids(config, tokenizer)

    base, dtype = load_model(source, config, world.device)
    model = make_trainable(base, config, config.adapter)
    lineage.attach(model, tokenizer, {"reward": rewards.checksum, "eval_reward": eval_rewards.checksum})
    require_embedded_tokens(model, tokenizer)
    require_saved(model)
    policy, sample = start_policy(model, dtype, config.gradient_checkpointing, config.micro_batch_tokens)
    stops = list(dict.fromkeys(stops + _declared_stops(policy.base.generation_config, config.adapter)))
    config = as_loaded(config, model, is_new=not config.adapter and model is not given.model)
    return Parts(config, tokenizer, lineage, rewards, eval_rewards, policy, sample, stops)


def _declared_stops(generation: GenerationConfig, adapter: str | None) -> list[int]:
    """The model's own stop ids, and those that its adapter was trained with."""
    declared = [generation.eos_token_id]
    if adapter and Path(adapter, "generation_config.json").is_file():
        declared.append(GenerationConfig.from_pretrained(adapter).eos_token_id)
    return [token for ids in declared for token in ([ids] if isinstance(ids, int) else ids or [])]
