"""On the same rollouts, one SGD step equals that of TRL's own trainers."""

import copy

import pytest
import trl
from datasets import Dataset

from tests.support.tiny import tiny_tokenizer
from tests.support.updates import PROMPTS, flat, make_trainer, nudge, outcome, relative_error

SEQUENCE = {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}
CASES = {
    "grpo": ({"algorithm": "grpo"}, {}),
    "grpo with kl": ({"algorithm": "grpo", "beta": 0.5}, {}),
    "grpo with kl, reused": ({"algorithm": "grpo", "beta": 0.5, "num_iterations": 2}, {}),
    "dr_grpo": ({"algorithm": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "gspo, reused": ({"algorithm": "gspo", "num_iterations": 2}, SEQUENCE),
    "cispo, reused": (
        {"algorithm": "cispo", "num_iterations": 2, "ratio_cap": 1.2},
        {"loss_type": "cispo", "epsilon_high": 1.2},
    ),
    "rloo": ({"algorithm": "rloo"}, {}),
    "rloo with kl": ({"algorithm": "rloo", "beta": 0.5}, {}),
}


def peer_of(trainer, model, rollouts, options):
    """TRL's trainer for the same settings, which gets `rollouts` where it would sample."""
    config, rloo = trainer.config, trainer.config.algorithm == "rloo"
    kind, arguments = (trl.RLOOTrainer, trl.RLOOConfig) if rloo else (trl.GRPOTrainer, trl.GRPOConfig)

    class Replaying(kind):
        def _generate_single_turn(self, prompt_ids, *_):
            ids = [rollouts[tuple(prompt)].pop() for prompt in prompt_ids]
            return ids if rloo else (ids, None, None)

    shared = "beta learning_rate max_grad_norm temperature num_generations num_iterations max_completion_length"
    args = arguments(
        **{name: getattr(config, name) for name in shared.split()},
        **options,
        per_device_train_batch_size=config.prompts_per_step * config.num_generations,
        max_steps=config.num_iterations,
        optim="sgd",
        lr_scheduler_type="constant",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    return Replaying(
        model,
        reward_funcs=lambda completion_ids, **_: outcome(completion_ids),
        args=args,
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=tiny_tokenizer(chat_template=None),
    )


@pytest.mark.parametrize("case", CASES)
def test_the_update_equals_trls(case):
    settings, options = CASES[case]
    trainer, rollouts = make_trainer(max_grad_norm=0, **settings), {}
    learner, peer = trainer.learner, peer_of(trainer, copy.deepcopy(trainer.model), rollouts, options)
    for model in (trainer.model, peer.model):  # away from the reference, which both have fixed by now
        nudge(model, seed=2)
    before = flat(trainer.model)
    step = trainer.step()
    rollouts |= {tuple(group.prompt.ids): [c.ids for c in group.completions] for group in step.groups}
    peer.train()
    assert not any(rollouts.values())
    assert relative_error(flat(trainer.model) - before, flat(peer.model) - before) < 1e-4
    assert learner.config.num_iterations == 1 or step.metrics["clip_ratio/region_mean"] > 0
    assert not learner.config.beta or step.metrics["kl"] > 0.01
