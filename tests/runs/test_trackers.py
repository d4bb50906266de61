from accelerate.state import AcceleratorState, PartialState

from tests.support.stub_wandb import stub_wandb
from tests.support.toy_run import toy


def test_wandb_gets_every_step_of_a_single_process_and_accelerate_is_left_as_it_was(model_dir, monkeypatch):
    for state in (PartialState, AcceleratorState):  # an earlier test may have run one of TRL's trainers
        monkeypatch.setattr(state, "_shared_state", type(state._shared_state)())
    wandb = stub_wandb(monkeypatch)
    toy(model_dir, report_to="wandb", output_dir="run", max_steps=2).train()
    assert (wandb.started["project"], wandb.started["name"]) == ("rlhf-reinforce", "run")
    assert wandb.settings["max_steps"] == 2 and wandb.finished
    assert [step for step, values in wandb.logged if "reward" in values] == [1, 2]
    assert not PartialState._shared_state
