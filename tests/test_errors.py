"""A gated repository is named as such, with its link. The hub is a mock that answers as the real one does."""

import datasets
import huggingface_hub
import pytest
from huggingface_hub.utils import _http, httpx

from rlhf_reinforce.config import Config
from rlhf_reinforce.data import load_tokenizer, read_rows
from rlhf_reinforce.engine.model.loading import load_model, make_trainable, model_config
from rlhf_reinforce.errors import UserError
from rlhf_reinforce.rewards.model import RewardModel
from tests.support.tiny import tiny_model


@pytest.fixture
def hub(monkeypatch):
    """Every repository is gated, but for those whose name has `absent` in it."""

    def answer(request):
        code = "RepoNotFound" if "absent" in request.url.path else "GatedRepo"
        return httpx.Response(401, headers={"X-Error-Code": code})

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(answer)))
    yield
    huggingface_hub.set_client_factory(_http.default_client_factory)


LOADERS = {
    "tokenizer": lambda name: load_tokenizer(Config(model=name)),
    "config": model_config,
    "model": lambda name: load_model(name, Config(), "cpu"),
    "adapter": lambda name: make_trainable(tiny_model(), Config(), name),
    "reward model": RewardModel,
    "data set": lambda name: read_rows(f"{name}:main"),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_gated_repository_is_refused_with_its_link_and_a_missing_one_is_not_called_gated(hub, kind):
    link = f"https://huggingface.co/{'datasets/' * (kind == 'data set')}org/name,"
    with pytest.raises(UserError, match=f"^`org/name` is gated.*{link} then log in with `hf auth login`"):
        LOADERS[kind]("org/name")
    with pytest.raises(UserError) as refusal:
        LOADERS[kind]("org/absent")
    assert "is gated" not in str(refusal.value)
