"""Builds what a trainer works with. Whatever can be refused is checked before the model loads."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch.nn import Module
from transformers import GenerationConfig

from ..config import Config
from ..data import Prompts, load_data, load_tokenizer, stop_ids
from ..engine.model.loading import load_model, make_trainable, model_config
from ..engine.policy import Policy
from ..engine.sampling.interface import Sample
from ..engine.startup import start_policy
from ..errors import UserError
from ..rewards import RewardSet
from ..rewards.model import RewardModel
from ..runs.checkpoints import result
from ..runs.folder import check_held_out
from .processes import World


@dataclass(frozen=True)
class Parts:
    config: Config  # with what the arguments and the adapter decided
    tokenizer: Any
    prompts: Prompts
    eval_prompts: Prompts | None
    rewards: RewardSet
    eval_rewards: RewardSet
    policy: Policy
    sample: Sample
    stop_ids: list[int]

    @cached_property
    def fingerprint(self) -> str:
        return self.prompts.fingerprint()


def assemble_everywhere(config: Config, world: World, *given: Any) -> Parts:
    """A failure on one process ends all, and all start alike."""
    parts = world.locally(lambda: assemble(config, world, *given))
    if world.size > 1:
        # Paths and memory can differ between machines.
        own = {"model", "adapter", "dataset", "eval_dataset", "chat_template", "rewards", "eval_rewards", "output_dir"}
        settings = parts.config.model_dump(exclude=own | {"micro_batch_tokens", "gradient_checkpointing"})
        world.agree(settings | {"dataset": parts.fingerprint}, parts.policy.weights.values())
    return parts


def assemble(
    config: Config,
    world: World,
    model: Any,
    tokenizer: Any,
    dataset: Any,
    eval_dataset: Any,
    rewards: Any,
    eval_rewards: Any,
) -> Parts:
    config = config.naming(model=model, dataset=dataset, eval_dataset=eval_dataset)
    if config.adapter and (folder := Path(config.adapter).expanduser()).is_dir():
        config = config.replace(adapter=(folder := result(folder)))  # a run folder stands for its final/
        check_held_out(folder, config)
    if not (rewards := rewards or config.rewards):
        raise UserError("There is nothing to learn from. Set `rewards`, for instance to `math`.")

    rows, eval_rows = load_data(config, dataset, eval_dataset)
    tokenizer = load_tokenizer(config, tokenizer)
    rewards, eval_rewards = (
        specs and RewardSet(specs, tokenizer, partial(RewardModel, device=world.device))
        for specs in (rewards, eval_rewards or config.eval_rewards)
    )
    config = config.replace(rewards=rewards.specs, eval_rewards=eval_rewards.specs if eval_rewards else [])
    eval_rewards = eval_rewards or rewards
    rewards.check(rows)
    source = model if isinstance(model, Module) else config.model
    context = _context(model_config(source).get_text_config())
    prompts = Prompts(rows, tokenizer, config, _prompt_limit(config, context, "max_completion_length"))
    eval_prompts = None
    if eval_rows is not None:
        eval_rewards.check(eval_rows)
        eval_prompts = Prompts(
            eval_rows, tokenizer, config, _prompt_limit(config, context, "eval_max_completion_length")
        )
    stops = stop_ids(config, tokenizer)

    base, dtype = load_model(source, config, world.device)
    model = make_trainable(base, config, config.adapter)
    policy, sample = start_policy(model, dtype, config.gradient_checkpointing, config.micro_batch_tokens)
    stops = list(dict.fromkeys(stops + _declared_stops(policy.base.generation_config, config.adapter)))
    return Parts(
        _as_loaded(config, model), tokenizer, prompts, eval_prompts, rewards, eval_rewards, policy, sample, stops
    )


def _context(text: Any) -> int | None:
    """Past its original length, LongRoPE changes the positions of a whole batch, so the policy is not one function."""
    rope = getattr(text, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return original or getattr(text, "max_position_embeddings", None)


def _prompt_limit(config: Config, context: int | None, setting: str) -> int | None:
    length = getattr(config, setting) or config.max_completion_length
    if context is None or context < 0:
        return config.max_prompt_length
    if length >= context:
        raise UserError(f"`{setting}` is {length}, but the model holds only {context} tokens, prompt included.")
    return min(config.max_prompt_length or context, context - length)


def _declared_stops(generation: GenerationConfig, adapter: str | None) -> list[int]:
    """The model's own stop ids, and those that its adapter was trained with."""
    declared = [generation.eos_token_id]
    if adapter and Path(adapter, "generation_config.json").is_file():
        declared.append(GenerationConfig.from_pretrained(adapter).eos_token_id)
    return [token for ids in declared for token in ([ids] if isinstance(ids, int) else ids or [])]


def _as_loaded(config: Config, model: Any) -> Config:
    """An existing adapter's own shape wins."""
    lora: Any = model.active_peft_config if config.lora_r else None
    if not hasattr(lora, "lora_alpha"):
        return config
    targets = lora.target_modules if isinstance(lora.target_modules, str) else sorted(lora.target_modules)
    own = {"lora_target_modules": targets} if config.adapter else {}
    return config.replace(lora_r=lora.r, lora_alpha=lora.lora_alpha, **own)
