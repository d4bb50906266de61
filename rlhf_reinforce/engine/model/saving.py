"""Writes a policy so that plain peft or transformers loads the very same function."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GenerationConfig

from ...errors import UserError
from .checksums import is_adapters
from .embeddings import embedding_weights


def save_model(model: Any, tokenizer: Any, stop_ids: list[int], folder: Path, embeddings: Mapping[str, Tensor]) -> None:
    """The generation config holds the stop ids alone, since training used no other setting of the model's."""
    if isinstance(model, PeftModel):
        _save_adapter(model, folder, embeddings)
    else:
        save_whole(model, folder)
    tokenizer.save_pretrained(folder)
    ends = {"eos_token_id": stop_ids or None, "pad_token_id": tokenizer.pad_token_id}
    GenerationConfig(bos_token_id=tokenizer.bos_token_id, **ends).save_pretrained(folder)


def save_whole(model: Any, folder: Path) -> None:
    """Without its sampling settings. transformers loads some that it then refuses to save."""
    own = model.generation_config
    model.generation_config = GenerationConfig(**{k: v for k, v in vars(own).items() if k.endswith("_token_id")})
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = own


def require_saved(model: Any) -> None:
    """Refuses a base weight that was unfrozen by hand, which an adapter's file would leave out."""
    trained = (name for name, weight in model.named_parameters() if weight.requires_grad)
    if isinstance(model, PeftModel) and (others := [name for name in trained if not is_adapters(model, name)]):
        saved = get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
        if lost := [name for name in others if name not in saved and name not in embedding_weights(model)]:
            raise UserError(
                f"`{lost[0]}` would be trained, but not saved with the adapter. Freeze it, or name its module in "
                "the adapter's `modules_to_save`."
            )


def _save_adapter(model: PeftModel, folder: Path, embeddings: Mapping[str, Tensor]) -> None:
    # peft's own choice of embeddings asks the hub, and misses those that were changed but not resized.
    model.save_pretrained(str(folder), save_embedding_layers=False)
    if (name := model.active_adapter) != "default":  # peft has put it in a folder of that name
        for file in (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME):
            shutil.copyfile(folder / name / file, folder / file)
    if embeddings:
        path = folder / SAFETENSORS_WEIGHTS_NAME
        tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}  # the file is about to be replaced
        tensors |= {key: weight.detach().cpu().contiguous() for key, weight in embeddings.items()}
        save_file(tensors, path, {"format": "pt"})
