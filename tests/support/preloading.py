"""What the fork server of `launching` imports and warms up, so that its forks need not."""

import gc
from importlib import import_module
from tempfile import TemporaryDirectory

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from .tiny import tiny_model

for name in ["rlhf_reinforce.trainer", "torch.distributed.run", "accelerate.commands.launch", "pytest"]:
    import_module(name)

disable_progress_bar()
with TemporaryDirectory() as folder:  # the first load and the first save fill caches, which takes a second
    tiny_model().save_pretrained(folder)
    get_peft_model(AutoModelForCausalLM.from_pretrained(folder), LoraConfig()).save_pretrained(folder)
gc.freeze()
